"""The copy that reorders and slices are made of: a box of one array goes into another.

The rest of the target is zero, so the transpose of a move is the same move the other way round.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_mkl.core import sharding
from jax_mkl.core.blocked import ChannelBlocks
from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.exact import carrier
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined, Fuses, Route, element_count

Shape = tuple[int, ...]

_FEWEST_ELEMENTS = 2**20


@dataclass(frozen=True)
class Side:
    """How an array holds the box. ``shape`` and ``begin`` follow the box's axes."""

    shape: Shape
    begin: Shape
    # For each of the array's axes, which of the box's it is. Batch axes come before them all.
    axes: Shape
    # With a block, the array has one more axis, last, for the entries of `blocked_axis` in a block.
    block: int = 1
    blocked_axis: int = -1

    @classmethod
    def plain(cls, shape: Sequence[int], axes: Sequence[int] | None = None) -> "Side":
        return cls(tuple(shape), (0,) * len(shape), tuple(axes or range(len(shape))))

    @classmethod
    def blocked(cls, blocks: ChannelBlocks, batch: Shape) -> "Side":
        whole = cls.plain((*batch, blocks.channels, *blocks.spatial))
        return replace(whole, block=blocks.block, blocked_axis=len(batch))

    @property
    def data_axes(self) -> Shape:
        return (*self.axes, *[self.blocked_axis] * (self.block > 1))

    @property
    def data_shape(self) -> Shape:
        sizes = self.in_blocks(self.shape)
        return (*(sizes[axis] for axis in self.axes), *[self.block] * (self.block > 1))

    def in_blocks(self, sizes: Shape) -> Shape:
        """``sizes`` with the blocked axis counted in blocks, rounded up."""
        return tuple(
            -(-size // self.block) if axis == self.blocked_axis else size
            for axis, size in enumerate(sizes)
        )

    def without_first_axis(self) -> "Side":
        axes = tuple(axis - 1 for axis in self.axes[1:])
        return Side(
            self.shape[1:], self.begin[1:], axes, self.block, max(self.blocked_axis - 1, -1)
        )


def move(op: Op, data: jax.Array, source: Side, target: Side) -> jax.Array:
    """Fill the whole of ``target``. Leading axes that stay as they are become batch axes."""
    while (
        source.axes[:1] == target.axes[:1] == (0,)
        and source.shape[0] == target.shape[0]
        and 0 not in (source.blocked_axis, target.blocked_axis)
    ):
        source, target = source.without_first_axis(), target.without_first_axis()
    first, splits = _batch_rank(data, source=source), sharding.spec_of(jax.typeof(data))
    # An axis that only changes places stays split, such as the batch of TNC.
    kept = {
        axis: split
        for axis, split in zip(source.axes, splits[first:], strict=False)
        if source.shape[axis] == target.shape[axis]
        and axis not in (source.blocked_axis, target.blocked_axis)
    }
    return sharding.without_gathering(
        lambda array: op(array, source=source, target=target, size=target.shape)[0],
        data,
        first,
        [*splits[:first], *map(kept.get, target.data_axes)],
    )


def _batch_rank(x: Shaped, *, source: Side, **_: Any) -> int:
    return len(x.shape) - len(source.data_axes)


def _results(x: Shaped, *, source: Side, target: Side, size: Shape) -> list[Shaped]:
    batch = x.shape[: _batch_rank(x, source=source)]
    return [jax.ShapeDtypeStruct((*batch, *target.data_shape), x.dtype)]


def _pad(x: jax.Array, first: int, margins: Sequence[tuple[int, int]]) -> jax.Array:
    """Pad the axes from ``first`` on with zeros. Negative margins crop."""
    whole = [*[(0, 0)] * first, *margins, *[(0, 0)] * (x.ndim - first - len(margins))]
    return lax.pad(x, np.zeros((), x.dtype), [(low, high, 0) for low, high in whole])


def _crop(x: jax.Array, first: int, begin: Shape, size: Shape) -> jax.Array:
    for axis, (start, count) in enumerate(zip(begin, size, strict=True), first):
        x = lax.slice_in_dim(x, start, start + count, axis=axis)
    return x


def _margins(shape: Shape, begin: Shape, size: Shape) -> list[tuple[int, int]]:
    return [(low, whole - low - n) for whole, low, n in zip(shape, begin, size, strict=True)]


def _move_whole_blocks(
    x: jax.Array, first: int, source: Side, target: Side, size: Shape
) -> jax.Array:
    count, axis = source.in_blocks(size), source.blocked_axis
    x = _crop(x, first, source.in_blocks(source.begin), count)
    if size[axis] % source.block:
        block, lane = (
            lax.broadcasted_iota(np.int32, x.shape, i) for i in (first + axis, x.ndim - 1)
        )
        x = lax.select(block * source.block + lane < size[axis], x, lax.full_like(x, 0))
    shape, begin = target.in_blocks(target.shape), target.in_blocks(target.begin)
    return _pad(x, first, _margins(shape, begin, count))


def _formula(x: jax.Array, *, source: Side, target: Side, size: Shape) -> list[jax.Array]:
    first = _batch_rank(x, source=source)

    def places(side: Side) -> list[int]:
        """Where the array's axes go for the box's to be in order, each block after its axis."""
        return [*range(first), *(first + np.argsort(side.data_axes, kind="stable")).tolist()]

    if source.block == target.block > 1 and not any(
        side.begin[side.blocked_axis] % side.block for side in (source, target)
    ):
        return [_move_whole_blocks(x, first, source, target, size)]
    x = x.transpose(places(source))
    if source.block > 1:
        x = lax.collapse(x, first + source.blocked_axis, first + source.blocked_axis + 2)
    split = list(target.in_blocks(target.shape))
    padded = [n * target.block if i == target.blocked_axis else n for i, n in enumerate(split)]
    x = _crop(x, first, source.begin, size)
    x = _pad(x, first, _margins(tuple(padded), target.begin, size))
    if target.block > 1:
        split.insert(target.blocked_axis + 1, target.block)
    return [x.reshape((*x.shape[:first], *split)).transpose(np.argsort(places(target)).tolist())]


def _objection(x: Shaped, source: Side, target: Side) -> str | None:
    if source.shape != target.shape:
        return Fuses("XLA fuses a slice into what uses it")
    plain, blocked = sorted((source, target), key=lambda side: side.block)
    channels = blocked.blocked_axis
    if plain.block > 1 or plain.axes[-1:] != (channels,) or plain.shape[channels] % blocked.block:
        return "XLA is as fast, except between channels-last and whole blocks"
    if x.dtype.itemsize != 4 or element_count(x) < _FEWEST_ELEMENTS:
        return "XLA is as fast, except on large arrays of 4-byte elements"
    return None


def _route(x: Shaped, *, source: Side, target: Side, size: Shape) -> Route | Declined:
    if any(map(jax.export.is_symbolic_dim, (*source.shape, *target.shape))):
        return Declined("an axis that is moved or cut has a symbolic size")
    attributes = {
        "size": size,
        "source_axes": source.data_axes,
        "source_begin": source.begin,
        "target_axes": target.data_axes,
        "target_begin": target.begin,
    }
    held = jax.ShapeDtypeStruct(x.shape, carrier(x.dtype))
    results = _results(held, source=source, target=target, size=size)
    call = CustomCall("jax_mkl_reorder", results, attributes, _batch_rank(x, source=source))
    return Route(
        lambda data: [call(data.astype(held.dtype))[0].astype(data.dtype)],
        call.kernel(held),
        _objection(x, source, target),
    )


def _move_op(name: str) -> Op:
    op: Op = Op(
        name=name,
        results=_results,
        formula=_formula,
        route=_route,
        batch_axes=_batch_rank,
        transpose=lambda cotangents, _, *, source, target, **params: op(
            *cotangents, source=target, target=source, **params
        ),
    )
    return op


reorder_op = _move_op("reorder")
slice_op = _move_op("slice")
