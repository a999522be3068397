"""Pooling to a given output size, with PyTorch's bins."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_mkl.core.arguments import (
    Ints,
    Layout,
    accumulator,
    inexact,
    parse_layout,
    per_axis,
    real_array,
)
from jax_mkl.core.dispatch import on_blocked
from jax_mkl.core.routing import BYTES
from jax_mkl.core.window import Window
from jax_mkl.ops.pool.blocked import one_blocked
from jax_mkl.ops.pool.formulas import LARGEST_BYTE_SUM, along, rounded_quotient
from jax_mkl.ops.pool.geometry import Geometry, Reduction
from jax_mkl.ops.pool.sliding import pool


@on_blocked(one_blocked)
def adaptive_max_pool(
    x: ArrayLike, output_size: Ints, *, data_format: str = "channels_last"
) -> jax.Array:
    """The maximum of each bin.

    Of n bins over m elements, bin i covers ``[i * m / n, (i + 1) * m / n)``, rounded outwards.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.adaptive_max_pool(jnp.arange(5.0).reshape(1, 5, 1), 3).ravel().tolist()
        [1.0, 3.0, 4.0]
    """
    return _parse_and_pool("adaptive_max_pool", x, output_size, data_format, Reduction.MAX)


@on_blocked(one_blocked)
def adaptive_avg_pool(
    x: ArrayLike, output_size: Ints, *, data_format: str = "channels_last"
) -> jax.Array:
    """The mean of each of ``adaptive_max_pool``'s bins. Integers are treated as in ``avg_pool``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.adaptive_avg_pool(jnp.arange(4.0).reshape(1, 4, 1), 2).ravel().tolist()
        [0.5, 2.5]
    """
    return _parse_and_pool("adaptive_avg_pool", x, output_size, data_format, Reduction.MEAN)


def _parse_and_pool(
    op: str, x: ArrayLike, output_size: Ints, data_format: str, reduction: Reduction
) -> jax.Array:
    x = real_array(op, "x", x)
    layout = parse_layout(op, data_format, x.shape, "output_size", output_size)
    counts = per_axis(op, "output_size", output_size, layout.spatial_rank, minimum=0)
    sizes = layout.spatial_shape(x.shape)
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise ValueError(f"{op}: only batch axes can be symbolic, got spatial sizes {sizes}")
    if reduction == Reduction.MEAN and x.dtype not in BYTES:
        x = inexact(x)
    if 0 in counts:
        return jnp.zeros(layout.with_spatial(x.shape, counts), x.dtype)
    if 0 in sizes:
        raise ValueError(f"{op}: x has no elements to put in bins, with shape {x.shape}")
    if max(counts) > _MOST_BINS:
        raise ValueError(f"{op}: output_size can be at most {_MOST_BINS}, got {output_size!r}")
    return _pool_bins(x, op, layout, counts, reduction)


# The bins' edges are worked out while tracing.
_MOST_BINS = 2**24


@partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _pool_bins(
    x: jax.Array, op: str, layout: Layout, counts: tuple[int, ...], reduction: Reduction
) -> jax.Array:
    """Most bins are a sliding window. Along an axis where they are not, copy them into one."""
    averages = reduction == Reduction.MEAN
    dtype, divisors, ragged = x.dtype, np.ones((), np.int32), False
    shape, strides = [], []
    for axis, count in zip(layout.spatial_axes(x.ndim), counts, strict=True):
        edges = np.arange(count + 1) * x.shape[axis]
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        size, stride = int(max(ends - starts)), int(starts[1]) if count > 1 else 1
        if stride == 0 or np.any(ends - starts != size) or np.any(np.diff(starts) != stride):
            if jnp.issubdtype(dtype, jnp.floating):  # Copies' gradients are summed too.
                x = x.astype(accumulator(dtype))
            x, stride, ragged = _bins_side_by_side(x, axis, starts, ends, averages), size, True
        shape.append(size)
        strides.append(stride)
        divisors = divisors * along(ends - starts, axis, x.ndim)

    rank = layout.spatial_rank
    window = Window(tuple(shape), tuple(strides), (1,) * rank, ((0, 0),) * rank)
    at = Geometry(layout, window, layout.spatial_shape(x.shape))
    if not (averages and ragged) or (dtype in BYTES and math.prod(shape) > LARGEST_BYTE_SUM):
        return pool(op, x, at, reduction).astype(dtype)
    if dtype not in BYTES:
        return (pool(op, x, at, Reduction.SUM) / divisors.astype(x.dtype)).astype(dtype)
    # Each half byte's sum is exact in float32.
    high, low = (pool(op, part.astype(np.float32), at, Reduction.SUM) for part in (x >> 4, x & 15))
    sums = high.astype(np.int32) * 16 + low.astype(np.int32)
    return rounded_quotient(sums, divisors.astype(np.int32)).astype(dtype)


def _bins_side_by_side(
    x: jax.Array, axis: int, starts: np.ndarray, ends: np.ndarray, zero_fill: bool
) -> jax.Array:
    """Short bins are filled up with zeros, or else with their last element, which wins no tie."""
    wanted = starts[:, None] + np.arange(max(ends - starts))
    indices = np.minimum(wanted, ends[:, None] - 1).ravel()
    spec = jax.typeof(x).sharding
    bins = x.at[(slice(None),) * axis + (indices,)].get(
        mode="promise_in_bounds", out_sharding=spec if spec.mesh.explicit_axes else None
    )
    if not zero_fill:
        return bins
    real = along(wanted < ends[:, None], axis, x.ndim)
    return jnp.where(real, bins, 0)
