"""One suite a file; the docstring of `benchmarks` says how to add one."""
