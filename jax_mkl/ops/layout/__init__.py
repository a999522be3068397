"""Reorders and slices, of plain and blocked arrays."""
