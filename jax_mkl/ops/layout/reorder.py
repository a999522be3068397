"""Changes of layout."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_mkl.core.arguments import real_array
from jax_mkl.core.blocked import (
    BLOCKED_LAYOUTS,
    Blocked,
    ChannelBlocks,
    PackedWeights,
    arrangement_of,
    batch_shape,
    channel_blocks,
)
from jax_mkl.core.packing import packed_weights
from jax_mkl.ops.layout.move import Side, move, reorder_op

# Batch, channels, depth, height, width, time, anything; outputs, inputs, groups, layers.
_AXIS_LETTERS = "NCDHWTXOIGL"


def reorder(x: ArrayLike | Blocked, source: str, target: str) -> Any:
    """The same elements in another layout: an array, or a ``Blocked`` if ``target`` is blocked.

    Args:
        x: In any real dtype. If it is in the layout ``target`` already, it is returned as it is.
        source: The layout of ``x``. A plain one has a letter from ``NCDHWTXOIGL`` for each axis.
            The blocked ones are ``nCw8c``, ``nChw8c`` and ``nCdhw8c``, and the same with ``16c``.
        target: A layout with the same axes. Beside a blocked layout, a plain one may leave out N.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.reorder(jnp.ones((2, 3, 8, 8)), "NCHW", "NHWC").shape
        (2, 8, 8, 3)
        >>> jax_mkl.reorder(jnp.ones((2, 3, 8, 8)), "NCHW", "nChw8c")
        Blocked(float32[2,3,8,8], nChw8c from NCHW)
    """
    old, new = _parse_layout("source", source), _parse_layout("target", target)
    if _letters(old, new) != _letters(new, old):
        raise ValueError(f"reorder: source={source!r} and target={target!r} have different axes")
    if isinstance(x, Blocked):
        data, blocks = channel_blocks("reorder", "x", x)
        if old != x.layout:
            raise ValueError(
                f"reorder: source must be the layout of {x!r}, got {source!r}: for its plain "
                "layout use to_plain(x)"
            )
        if new in BLOCKED_LAYOUTS:
            return x if new == old else _reblock(x, blocks, replace(blocks, layout=new))
        return to_plain(Blocked(data, replace(blocks, plain=_with_batch(new))))

    array = real_array("reorder", "x", x)
    if old in BLOCKED_LAYOUTS:
        raise TypeError(f"reorder: with source={source!r} x must be a Blocked, got a plain array")
    if array.ndim != len(old):
        raise ValueError(
            f"reorder: source={source!r} has {len(old)} axes, but x has shape {array.shape}"
        )
    if new in BLOCKED_LAYOUTS:
        return _block(array, new, _with_batch(old))
    if new == old:
        return array
    order = [old.index(letter) for letter in new]
    return move(reorder_op, array, Side.plain(array.shape), Side.plain(array.shape, order))


def to_plain(x: ArrayLike | Blocked) -> jax.Array:
    """A ``Blocked`` in the layout that it came from. A plain array is returned as it is.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> blocked = jax_mkl.reorder(jnp.arange(3).reshape(1, 1, 3), "NWC", "nCw8c")
        >>> jax_mkl.to_plain(blocked).tolist()
        [[[0, 1, 2]]]
    """
    if not isinstance(x, Blocked):
        array = real_array("to_plain", "x", x)
        return x if isinstance(x, np.ndarray) else array  # type: ignore[return-value]
    if isinstance(arrangement_of(x), PackedWeights):
        data, packing = packed_weights("to_plain", "x", x)
        return packing.unpack(data)
    data, blocks = channel_blocks("to_plain", "x", x)
    batch = batch_shape(x)
    source = Side.blocked(blocks, batch)
    return move(reorder_op, data, source, Side.plain(source.shape, blocks.plain_axes(len(batch))))


def block_like(op: str, name: str, value: Any, model: Blocked) -> tuple[jax.Array, int]:
    """The data, in ``model``'s layout, of what is to be broadcast against it, and its channels.

    A plain array's axes are matched with those of ``model.shape``, and a ``Blocked``'s by name.
    One channel is not padded to a block, so that it broadcasts too.
    """
    blocks = channel_blocks(op, "x", model)[1]
    if isinstance(value, Blocked):
        data, own = channel_blocks(op, name, value)
        if len(own.spatial) != len(blocks.spatial):
            raise ValueError(f"{op}: {name} must have the axes of {model!r}, got {value!r}")
        if own.channels != 1 and own.layout != blocks.layout:
            data = _reblock(value, own, replace(own, layout=blocks.layout)).data
        return data[..., :1] if own.channels == 1 else data, own.channels

    array = real_array(op, name, value)
    if array.ndim > model.ndim and not batch_shape(model) and blocks.plain[0] != "N":
        raise ValueError(
            f"{op}: {name} cannot add a batch axis to {model!r}, got shape {array.shape}: use "
            "to_plain"
        )
    array = jax.lax.expand_dims(array, range(model.ndim - array.ndim))
    batch_rank = array.ndim - len(blocks.spatial) - 1
    axes = blocks.plain_axes(batch_rank)
    channels = array.shape[axes.index(batch_rank)]
    if channels == 1:
        return array.transpose(np.argsort(axes).tolist())[..., None], 1
    return _block(array, blocks.layout, blocks.plain).data, channels


def _parse_layout(name: str, layout: Any) -> str:
    if isinstance(layout, str):
        for blocked in BLOCKED_LAYOUTS:
            if layout.lower() == blocked.lower():
                return blocked
        letters = layout.upper()
        if letters and len(set(letters) & set(_AXIS_LETTERS)) == len(letters):
            return letters
    raise ValueError(
        f"reorder: {name} must be a layout with a different letter from {_AXIS_LETTERS} for each "
        f"axis, or one of {', '.join(BLOCKED_LAYOUTS)}, got {layout!r}"
    )


def _letters(layout: str, other: str) -> set[str]:
    if layout in BLOCKED_LAYOUTS:
        return set(f"NC{BLOCKED_LAYOUTS[layout][1]}")
    return set(_with_batch(layout) if other in BLOCKED_LAYOUTS else layout)


def _with_batch(plain: str) -> str:
    return plain if "N" in plain else f"N{plain}"


def _block(array: jax.Array, layout: str, plain: str) -> Blocked:
    rank = len(plain) - 2
    batch_rank = array.ndim - rank - 1
    axes = ChannelBlocks(layout, plain, 0, (0,) * rank).plain_axes(batch_rank)
    shape = tuple(array.shape[axes.index(axis)] for axis in range(array.ndim))
    if any(map(jax.export.is_symbolic_dim, shape[batch_rank:])):
        raise ValueError(f"reorder: only batch axes can be symbolic in {layout}, got {array.shape}")
    blocks = ChannelBlocks(layout, plain, shape[batch_rank], shape[batch_rank + 1 :])
    target = Side.blocked(blocks, shape[:batch_rank])
    return Blocked(move(reorder_op, array, Side.plain(shape, axes), target), blocks)


def _reblock(x: Blocked, old: ChannelBlocks, new: ChannelBlocks) -> Blocked:
    batch = batch_shape(x)
    return Blocked(
        move(reorder_op, x.data, Side.blocked(old, batch), Side.blocked(new, batch)), new
    )
