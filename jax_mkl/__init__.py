"""oneDNN kernels as JAX primitives, for convolutional networks on a CPU."""

from jax_mkl._version import __version__
from jax_mkl.core.backend import backend
from jax_mkl.core.info import info

__all__ = [
    "__version__",
    "backend",
    "info",
]
