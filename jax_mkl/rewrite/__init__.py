"""Running models that were written with stock JAX on our kernels."""
