"""For kernels that only compare or move elements, and so can take every real dtype."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_mkl.core.routing import KERNEL_FLOATS

KERNEL_DTYPES = (
    *KERNEL_FLOATS,
    np.dtype(np.float64),
    *(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def carrier(dtype: Any) -> np.dtype:
    """A dtype of the kernels that holds every value of ``dtype``, in the same order."""
    if dtype in KERNEL_DTYPES:
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int8)


def conversion_objection(dtype: Any) -> str | None:
    return None if dtype in KERNEL_DTYPES else f"{dtype} would have to be converted first"
