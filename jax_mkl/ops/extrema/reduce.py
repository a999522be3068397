"""``reduce_min`` and ``reduce_max``."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mkl.core import sharding
from jax_mkl.core.arguments import Ints, flag, parse_axes, real_array
from jax_mkl.ops.extrema.primitives import Axes, extreme_op

Axis: TypeAlias = Ints | jax.Array | None


def reduce_min(
    x: ArrayLike, axis: Axis = None, keepdims: bool = False, *, initial: ArrayLike | None = None
) -> jax.Array:
    """The least element along ``axis``, as ``jnp.min``.

    Ties share the gradient equally. A NaN gives NaN, and makes NaN of the gradient of everything
    that it was compared with.

    Args:
        x: In any real dtype.
        axis: An int, a sequence or concrete array of different ints, or None for all axes.
        keepdims: Keep the reduced axes, with size 1.
        initial: A scalar that also takes part. An empty reduction needs one.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> x = jnp.array([2.0, 1.0, 1.0])
        >>> jax_mkl.reduce_min(x).item(), jax.grad(jax_mkl.reduce_min)(x).tolist()
        (1.0, [0.0, 0.5, 0.5])
    """
    return _reduce("reduce_min", x, axis, keepdims, initial, largest=False)


def reduce_max(
    x: ArrayLike, axis: Axis = None, keepdims: bool = False, *, initial: ArrayLike | None = None
) -> jax.Array:
    """The greatest element along ``axis``. The arguments and rules are those of ``reduce_min``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.reduce_max(jnp.array([[1, 5], [7, 2]]), axis=1, initial=6).tolist()
        [6, 7]
    """
    return _reduce("reduce_max", x, axis, keepdims, initial, largest=True)


def _parse_initial(op: str, initial: Any, dtype: np.dtype) -> jax.Array:
    if isinstance(initial, int | float) and jnp.issubdtype(dtype, jnp.integer):
        if not jnp.iinfo(dtype).min <= initial <= jnp.iinfo(dtype).max:
            raise ValueError(f"{op}: initial must be a value of {dtype}, got {initial!r}")
        initial = np.array(initial, dtype)
    value = real_array(op, "initial", initial)
    if value.ndim:
        raise ValueError(f"{op}: initial must be a scalar, got shape {value.shape}")
    return value.astype(dtype)


def _extreme(x: jax.Array, axes: Axes, largest: bool) -> jax.Array:
    splits = enumerate(sharding.spec_of(jax.typeof(x)), -x.ndim)
    return sharding.without_gathering(
        lambda array: extreme_op(array, over=axes, largest=largest, counts=False)[0],
        x,
        x.ndim + axes[0],
        [None if axis in axes else split for axis, split in splits],
    )


def _reduce(op: str, x: Any, axis: Any, keepdims: Any, initial: Any, *, largest: bool) -> jax.Array:
    x = real_array(op, "x", x)
    axes = parse_axes(op, axis, x.shape)
    keepdims = flag(op, "keepdims", keepdims)
    start = None if initial is None else _parse_initial(op, initial, x.dtype)
    if any(x.shape[index] == 0 for index in axes):
        if start is None:
            raise ValueError(
                f"{op}: axis={axis!r} of an input of shape {x.shape} is empty, which needs initial"
            )
        return jnp.full_like(x.sum(axes, keepdims=keepdims), start, x.dtype)
    y = _extreme(x, axes, largest) if axes else x
    y = y if keepdims else y.squeeze(axes)
    return y if start is None else (jnp.maximum if largest else jnp.minimum)(y, start)
