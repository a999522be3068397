"""One module or package per family of ops."""
