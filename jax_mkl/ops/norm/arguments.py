"""The arguments that the norms share, checked and put in one form."""

import contextlib
import math
import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.arguments import LARGEST, integer, is_sequence, real_array
from jax_mkl.core.custom_call import Shaped


def parse_epsilon(op: str, epsilon: Any) -> float:
    if isinstance(epsilon, jax.core.Tracer):
        raise TypeError(f"{op}: epsilon cannot be traced: make it static, got {epsilon!r}")
    is_scalar_array = isinstance(epsilon, jax.Array | np.ndarray | np.generic) and (
        epsilon.ndim == 0 and np.can_cast(epsilon.dtype, np.float64)
    )
    if not is_scalar_array and not isinstance(epsilon, numbers.Real):
        raise TypeError(f"{op}: epsilon must be a number, got {epsilon!r}")
    if not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"{op}: epsilon must be finite and not negative, got {epsilon!r}")
    return float(epsilon)


def parse_axes(op: str, axis: Any, shape: Sequence[int]) -> tuple[int, ...]:
    """Ascending, and counted from the end so that more leading axes leave them as they are."""
    rank = len(shape)
    entries = range(rank) if axis is None else axis if is_sequence(axis) else [axis]
    given = [integer(op, "axis", entry, -LARGEST, within=axis) for entry in entries]
    if not all(-rank <= entry < rank for entry in given):
        raise ValueError(f"{op}: axis={axis!r} is out of range for an input of shape {shape}")
    axes = sorted({entry % rank - rank for entry in given})
    if not axes or len(axes) != len(given):
        raise ValueError(f"{op}: axis must name at least one axis and none twice, got {axis!r}")
    return tuple(axes)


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
    array = real_array(op, name, value)
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or not all(size in (1, full) for size, full in sizes):
        raise ValueError(
            f"{op}: {name} must have shape {tuple(shape)}, or broadcast to it, for an input of "
            f"shape {x.shape}, got {array.shape}"
        )
    return array


def result_dtype(op: str, dtype: Any, *arrays: jax.Array | None) -> np.dtype:
    """``dtype`` if there is one, and otherwise the float type that the arrays promote to."""
    if dtype is None:
        promoted = jnp.result_type(*(array for array in arrays if array is not None))
        if jnp.issubdtype(promoted, jnp.floating):
            return np.dtype(promoted)
        return np.dtype(np.float64 if promoted.itemsize == 8 else np.float32)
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
