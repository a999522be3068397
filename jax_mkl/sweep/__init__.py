"""The differential sweep: random problems on every kernel, against NumPy. See docs/checking.md."""
