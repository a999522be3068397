"""Minima and maxima over axes."""
