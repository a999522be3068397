"""Inference in 8-bit integers, where a byte ``q`` stands for ``(q - zero_point) * scale``."""
