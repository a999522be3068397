"""Scripts that the build runs. Not installed."""
