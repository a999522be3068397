"""Resizing, as a product with a sparse matrix along each axis."""
