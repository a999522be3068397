"""What each pooling primitive means, in plain lax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mkl.core.activation import Activation
from jax_mkl.core.arguments import Layout, accumulator
from jax_mkl.core.compat import XLA_EXTREMA_KEEP_NAN
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.window import Window
from jax_mkl.ops.pool.geometry import Geometry, Reduction
from jax_mkl.ops.pool.trimming import Trimmed

# Up to this many values of 255 sum within 31 bits, with room for rounding.
LARGEST_BYTE_SUM = 2**22


def _reduce_window(operands: Any, initial: Any, combine: Callable[..., Any], at: Geometry) -> Any:
    ndim = jax.tree.leaves(operands)[0].ndim
    trimmed, expand = Trimmed.of(at, ndim), at.layout.with_spatial

    def reduced(arrays: Any, window: Window) -> Any:
        return lax.reduce_window(
            arrays,
            initial,
            combine,
            expand([1] * ndim, window.shape),
            expand([1] * ndim, window.strides),
            expand([(0, 0)] * ndim, window.padding),
            window_dilation=expand([1] * ndim, window.dilation),
        )

    for gather, window in trimmed.gatherings():
        operands = reduced(jax.tree.map(gather, operands, initial), window)
    return reduced(operands, trimmed.window)


def along(values: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along ``axis``."""
    return values.reshape([-1 if i == axis else 1 for i in range(ndim)])


def _flat(x: jax.Array, layout: Layout) -> tuple[jax.Array, int]:
    """``x`` with one spatial axis, and which that is."""
    axis = layout.spatial_axes(x.ndim).start
    return lax.collapse(x, axis, axis + layout.spatial_rank), axis


def _worst(dtype: Any, reduction: Reduction) -> np.ndarray:
    """What a window of padding alone gives."""
    limits: tuple[Any, Any] = (False, True)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    elif jnp.issubdtype(dtype, jnp.floating):
        has_infinity = math.isinf(np.array(np.inf).astype(dtype))
        limits = (-np.inf, np.inf) if has_infinity else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)
    return np.array(limits[reduction == Reduction.MIN], dtype)


def stock_is_exact(x: Shaped) -> bool:
    """Whether XLA's own window maximum and minimum can be trusted with ``x``."""
    small = not any(map(jax.export.is_symbolic_dim, x.shape)) and math.prod(x.shape) < 2048
    return XLA_EXTREMA_KEEP_NAN or small or not jnp.issubdtype(x.dtype, jnp.floating)


def extreme(
    x: jax.Array, *, at: Geometry, reduction: Reduction, clamp: Activation, workspace: bool
) -> list[jax.Array]:
    worst, shape = _worst(x.dtype, reduction), at.pooled(x.shape)
    if 0 in x.shape or 0 in shape:
        y, offsets = jnp.full(shape, worst), jnp.full(shape, at.no_winner)
        return [clamp(y), offsets][: 1 + workspace]

    def beats(u: jax.Array, v: jax.Array) -> jax.Array:
        return (u < v if reduction == Reduction.MIN else u > v) | ((u != u) & (v == v))

    def better(u: jax.Array, v: jax.Array) -> jax.Array:
        return lax.select(beats(u, v), u, v)

    if not workspace:
        stock = (lax.max, lax.min)[reduction]
        # Gathering makes a larger array than `x`.
        is_exact = stock_is_exact(x) and not Trimmed.of(at, x.ndim).gathers
        return [clamp(_reduce_window(x, worst, stock if is_exact else better, at))]

    def combine(a: Sequence[jax.Array], b: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        # Ties go by position, since XLA combines in any order. Padding comes last.
        keep = beats(a[0], b[0]) | (~beats(b[0], a[0]) & (a[1] < b[1]))
        return tuple(lax.select(keep, u, v) for u, v in zip(a, b, strict=True))

    axes, last = at.layout.spatial_axes(x.ndim), np.uint32(2**32 - 1)
    position = jnp.zeros(x.shape, np.uint32)
    for axis, size in zip(axes, at.input_shape, strict=True):
        position = position * np.uint32(size) + lax.broadcasted_iota(np.uint32, x.shape, axis)
    y, position = _reduce_window((x, position), (worst, last), combine, at)

    wins = (position != last) & clamp.passes(y)
    offsets, weight = jnp.zeros(shape, np.int32), 1
    for i in reversed(range(len(axes))):
        position, coordinate = jnp.divmod(position, np.uint32(at.input_shape[i]))
        distance = coordinate.astype(np.int32) - _starts(at, i, x.ndim)
        offsets += lax.div(distance, np.int32(at.window.dilation[i])) * weight
        weight *= at.window.shape[i]
    return [clamp(y), jnp.where(wins, offsets.astype(at.workspace_dtype), at.no_winner)]


def _starts(at: Geometry, i: int, ndim: int) -> jax.Array:
    """Where each window starts along spatial axis ``i``."""
    starts = lax.iota(np.int32, at.output_shape[i]) * at.window.strides[i] - at.window.padding[i][0]
    return along(starts, at.layout.spatial_axes(ndim)[i], ndim)


def winners(workspace: jax.Array, at: Geometry) -> jax.Array:
    """The row-major spatial index that each entry of a workspace points to, or -1."""
    offsets = workspace.astype(np.int32)
    real = (offsets >= 0) & (offsets < at.window.size)
    index, weight = jnp.zeros_like(offsets), 1
    for i in reversed(range(at.layout.spatial_rank)):
        size = np.int32(at.window.shape[i])
        tap, offsets = lax.rem(offsets, size), lax.div(offsets, size)
        coordinate = _starts(at, i, workspace.ndim) + tap * at.window.dilation[i]
        real &= (coordinate >= 0) & (coordinate < at.input_shape[i])
        index += coordinate * weight
        weight *= at.input_shape[i]
    return jnp.where(real, index, -1)


def _take(x: jax.Array, indices: jax.Array, layout: Layout) -> jax.Array:
    """The elements at spatial ``indices``, and 0 for those out of range."""
    if 0 in x.shape or 0 in indices.shape:
        return jnp.zeros(indices.shape, x.dtype)
    (flat, axis), (wanted, _) = _flat(x, layout), _flat(indices, layout)
    taken = jnp.take_along_axis(flat, wanted, axis, mode="clip")
    inside = (wanted >= 0) & (wanted < flat.shape[axis])
    return jnp.where(inside, taken, np.zeros((), x.dtype)).reshape(indices.shape)


def _scatter(
    values: jax.Array, indices: jax.Array, shape: Sequence[int], layout: Layout, how: str
) -> jax.Array:
    """Zeros of ``shape``, combined with ``values`` at the spatial ``indices`` that are in range."""
    zeros, axis = _flat(jnp.zeros(shape, values.dtype), layout)
    if 0 in shape or 0 in indices.shape:
        return zeros.reshape(shape)
    wanted, _ = _flat(indices, layout)

    def line(into: jax.Array, where: jax.Array, what: jax.Array) -> jax.Array:
        return getattr(into.at[where], how)(what, mode="drop", wrap_negative_indices=False)

    # Mapped axes, unlike indexed ones, stay split across devices.
    every_line = jax.vmap(line, -1, -1) if layout.channels_last else line
    for _ in range(axis):
        every_line = jax.vmap(every_line)
    return every_line(zeros, wanted, values.reshape(wanted.shape)).reshape(shape)


def gather(x: jax.Array, workspace: jax.Array, *, at: Geometry) -> list[jax.Array]:
    return [_take(x, winners(workspace, at), at.layout)]


def scatter(dy: jax.Array, workspace: jax.Array, *, at: Geometry) -> list[jax.Array]:
    if at.tiles_input:
        return [_scatter_to_tiles(dy, workspace, at)]
    wide = dy.astype(accumulator(dy.dtype))
    dx = _scatter(wide, winners(workspace, at), at.unpooled(dy.shape), at.layout, "add")
    return [dx.astype(dy.dtype)]


def _tap_axes(ndim: int, at: Geometry) -> list[int]:
    return [axis + i + 1 for i, axis in enumerate(at.layout.spatial_axes(ndim))]


def _over_tiles(y: jax.Array, at: Geometry) -> jax.Array:
    """``y`` repeated over its windows, along a new axis after each spatial one."""
    shape, taps = list(y.shape), _tap_axes(y.ndim, at)
    for axis, size in zip(taps, at.window.shape, strict=True):
        shape.insert(axis, size)
    return jnp.broadcast_to(jnp.expand_dims(y, taps), shape)


def _scatter_to_tiles(dy: jax.Array, workspace: jax.Array, at: Geometry) -> jax.Array:
    """With each input in exactly one window, a scatter is an elementwise choice, which fuses."""
    wanted = _over_tiles(workspace.astype(np.int32), at)
    offsets = jnp.zeros_like(wanted)
    for axis in _tap_axes(dy.ndim, at):
        offsets = offsets * wanted.shape[axis] + lax.broadcasted_iota(np.int32, wanted.shape, axis)
    return jnp.where(offsets == wanted, _over_tiles(dy, at), 0).reshape(at.unpooled(dy.shape))


def _last_writers(indices: jax.Array, shape: Sequence[int], layout: Layout) -> Sequence[jax.Array]:
    """A number from 1 for each entry of ``indices``, and the last number to point at each place."""
    flat, axis = _flat(indices, layout)
    numbers = lax.broadcasted_iota(np.int32, flat.shape, axis).reshape(indices.shape) + 1
    return numbers, _scatter(numbers, indices, shape, layout, "max")


def unpool(
    y: jax.Array, indices: jax.Array, *, layout: Layout, spatial_shape: tuple[int, ...]
) -> list[jax.Array]:
    _, last = _last_writers(indices, layout.with_spatial(y.shape, spatial_shape), layout)
    return [_take(y, last - 1, layout)]


def unpool_transposed(dx: jax.Array, indices: jax.Array, *, layout: Layout) -> list[jax.Array]:
    numbers, last = _last_writers(indices, dx.shape, layout)
    return [_take(dx, jnp.where(_take(last, indices, layout) == numbers, indices, -1), layout)]


def _divisors(at: Geometry, reduction: Reduction, ndim: int, dtype: Any) -> Any:
    """What each window's sum is divided by. It broadcasts, and is one number if all are equal."""
    divisors: Any = np.ones((), dtype)
    if reduction == Reduction.SUM:
        return divisors
    window = at.window
    for i, axis in enumerate(at.layout.spatial_axes(ndim)):
        low, high = window.padding[i]
        starts = np.arange(at.output_shape[i]) * window.strides[i] - low
        begin, end = 0, at.input_shape[i]
        if reduction == Reduction.MEAN_WITH_PADDING:
            begin, end = -low, end + high
        first, stop = (
            np.clip(-((starts - edge) // window.dilation[i]), 0, window.shape[i])
            for edge in (begin, end)
        )
        counts = np.maximum(stop - first, 0).astype(dtype)
        divisors = divisors * (
            counts[0] if np.all(counts == counts[0]) else along(jnp.asarray(counts), axis, ndim)
        )
    return divisors


def rounded_quotient(sums: jax.Array, divisors: Any) -> jax.Array:
    """Integer division with halves going away from zero. Over no elements it is 0."""
    divisors = jnp.maximum(divisors, 1)
    return jnp.sign(sums) * ((abs(sums) + divisors // 2) // divisors)


def mean(x: jax.Array, *, at: Geometry, reduction: Reduction, clamp: Activation) -> list[jax.Array]:
    shape, is_integer = at.pooled(x.shape), jnp.issubdtype(x.dtype, jnp.integer)
    if 0 in shape:
        return [jnp.zeros(shape, x.dtype)]
    wide = x.astype(np.int32 if is_integer else accumulator(x.dtype))
    squares = reduction == Reduction.ROOT_MEAN_SQUARE
    sums = _window_sums(wide * wide if squares else wide, at)
    divisors = _divisors(at, reduction, x.ndim, wide.dtype)
    y = rounded_quotient(sums, divisors) if is_integer else sums / divisors
    return [clamp((jnp.sqrt(y) if squares else y).astype(x.dtype))]


def _window_sums(x: jax.Array, at: Geometry) -> jax.Array:
    if 0 in x.shape:
        return jnp.zeros(at.pooled(x.shape), x.dtype)
    return _reduce_window(x, np.zeros((), x.dtype), lax.add, at)


def mean_transposed(dy: jax.Array, *, at: Geometry, reduction: Reduction) -> list[jax.Array]:
    shape = at.unpooled(dy.shape)
    if 0 in shape or 0 in dy.shape:
        return [jnp.zeros(shape, dy.dtype)]
    wide = dy.astype(accumulator(dy.dtype))
    shares = wide / _divisors(at, reduction, dy.ndim, wide.dtype)
    if at.tiles_input:
        return [_over_tiles(shares, at).reshape(shape).astype(dy.dtype)]
    # Spread the shares a stride apart; each input then sums those that its position reaches.
    trimmed = Trimmed.of(at, dy.ndim)
    window, expand = trimmed.window, at.layout.with_spatial
    gaps = [
        (extent - 1 - low, extent - 1 - high, stride - 1)
        for extent, (low, high), stride in zip(
            window.extent, window.padding, window.strides, strict=True
        )
    ]
    zero = np.zeros((), wide.dtype)
    spread = lax.pad(shares, zero, expand([(0, 0, 0)] * dy.ndim, gaps))
    dx = lax.reduce_window(
        spread,
        zero,
        lax.add,
        expand([1] * dy.ndim, window.shape),
        window_dilation=expand([1] * dy.ndim, window.dilation),
    )
    return [trimmed.scatter(dx).astype(dy.dtype)]
