"""The arguments that the norms share, checked and put in one form."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.arguments import (
    as_float,
    broadcastable,
    float_dtype,
    is_real_number,
    parse_axes,
    static,
)
from jax_mkl.core.custom_call import Shaped
from jax_mkl.ops.norm.rows import Rows


def parse_epsilon(op: str, epsilon: Any) -> float:
    if not is_real_number(static(op, "epsilon", epsilon)):
        raise TypeError(f"{op}: epsilon must be a number, got {epsilon!r}")
    if not 0 <= as_float(epsilon) < math.inf:
        raise ValueError(f"{op}: epsilon must be finite and not negative, got {epsilon!r}")
    return float(epsilon)


def parse_rows(op: str, axis: Any, shape: Sequence[int]) -> Rows:
    axes = parse_axes(op, axis, shape)
    if not axes:
        raise ValueError(f"{op}: axis must name at least one axis, got {axis!r}")
    return Rows(axes)


def parse_axis_names(op: str, axis_name: Any) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        for name in names:
            # An axis of symbolic size exists, but JAX cannot give that size.
            with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
                jax.lax.axis_size(name)
    except (NameError, TypeError, ValueError):
        raise ValueError(
            f"{op}: axis_name must name axes of an enclosing vmap, shard_map or pmap, "
            f"got {axis_name!r}"
        ) from None
    return names


def optional_array(
    op: str, name: str, value: Any, shape: Sequence[int], x: Shaped
) -> jax.Array | None:
    """None, or an array that broadcasts to ``shape``."""
    if value is None:
        return None
    return broadcastable(op, name, value, shape, f"an input of shape {x.shape}")


def result_dtype(op: str, dtype: Any, *arrays: jax.Array | None) -> np.dtype:
    """``dtype`` if there is one, and otherwise the float type that the arrays promote to."""
    if dtype is None:
        return float_dtype(jnp.result_type(*(array for array in arrays if array is not None)))
    try:
        is_float = jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(f"{op}: dtype must be a floating-point type, got {dtype!r}")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def working_dtype(result: np.dtype, *inputs: jax.Array | None) -> np.dtype:
    """What the full-size arrays are held in: no input is rounded before it is normalised."""
    dtypes = {result, *(a.dtype for a in inputs if a is not None and not jax.typeof(a).weak_type)}
    if len(dtypes) == 1:
        return result
    return np.dtype(np.float64 if any(dtype.itemsize == 8 for dtype in dtypes) else np.float32)


def filled(array: jax.Array | None, default: float, shape: Sequence[int], dtype: Any) -> jax.Array:
    if array is None:
        return jnp.full(shape, default, dtype)
    return jnp.broadcast_to(array.astype(dtype), shape)
