"""A box cut out of a plain or blocked array."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_mkl.core.arguments import integer, is_sequence, real_array, static
from jax_mkl.core.blocked import Blocked, batch_shape, channel_blocks
from jax_mkl.core.dispatch import on_blocked
from jax_mkl.ops.layout.move import Shape, Side, move, slice_op

Indices: TypeAlias = Sequence[int] | np.ndarray | jax.Array


def _entries(name: str, value: Any, shape: Shape, minimum: int) -> list[Any]:
    entries = static("slice", name, value)
    if not is_sequence(entries) or len(entries) != len(shape):
        raise ValueError(
            f"slice: {name} must have one entry for each axis of shape {shape}, got {value!r}"
        )
    return [
        entry
        if jax.export.is_symbolic_dim(entry)
        else integer("slice", name, entry, minimum, 2**63 - 1, within=value)
        for entry in entries
    ]


def _parse_box(shape: Shape, begin: Any, size: Any) -> tuple[Shape, Shape]:
    starts, wanted = _entries("begin", begin, shape, 0), _entries("size", size, shape, -1)
    counts = []
    for axis, (whole, start, count) in enumerate(zip(shape, starts, wanted, strict=True)):
        if start > whole or (count != -1 and start + count > whole):
            raise ValueError(
                f"slice: begin={begin!r} with size={size!r} is out of range in axis {axis} of "
                f"shape {shape}"
            )
        counts.append(whole - start if count == -1 else count)
    return tuple(starts), tuple(counts)


def _slice_blocked(_: Any, x: Blocked, begin: Indices, size: Indices) -> Blocked:
    data, blocks = channel_blocks("slice", "x", x)
    box = _parse_box(x.shape, begin, size)
    if box[1] == x.shape:
        return x
    batch = batch_shape(x)
    rank = len(batch)
    order = np.argsort(blocks.plain_axes(rank))
    starts, counts = (tuple(entries[axis] for axis in order) for entries in box)
    cut = replace(blocks, channels=counts[rank], spatial=counts[rank + 1 :])
    source = replace(Side.blocked(blocks, batch), begin=starts)
    return Blocked(move(slice_op, data, source, Side.blocked(cut, counts[:rank])), cut)


@on_blocked(_slice_blocked)
def slice(x: ArrayLike, begin: Indices, size: Indices) -> jax.Array:
    """``size[i]`` entries of each axis ``i``, from ``begin[i]`` on. A whole slice is ``x`` itself.

    Args:
        x: In any real dtype. A ``Blocked`` gives a ``Blocked``, cut along the axes of its
            ``shape``, inside a block if need be.
        begin: One static index per axis.
        size: One static count per axis, or -1 for all that is left. Out of range is an error.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.slice(jnp.arange(6).reshape(2, 3), (0, 1), (1, -1)).tolist()
        [[1, 2]]
    """
    x = real_array("slice", "x", x)
    starts, counts = _parse_box(x.shape, begin, size)
    if counts == x.shape:
        return x
    return move(slice_op, x, replace(Side.plain(x.shape), begin=starts), Side.plain(counts))
