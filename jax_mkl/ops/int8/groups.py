"""The form in which ``quantized_conv`` takes weights, whose groups may be thin.

    w, geometry = arranged(w, geometry)

gives that form for any plain ``int8`` weights. It is ``merged``, and then ``packed``.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.packing import BLOCK_OUTPUTS, BYTE_DEPTH, Packing
from jax_mkl.ops.conv.geometry import Geometry


def is_plain(w: Shaped, geometry: Geometry) -> bool:
    """Whether weights that are arranged are those of a depthwise layer, which stay unpacked."""
    return len(w.shape) == geometry.instance_axes + geometry.rank + 2


def _joined_count(groups: int, outputs: int) -> int:
    fitting = range(1, BLOCK_OUTPUTS // max(outputs, 1) + 1)
    return max((count for count in fitting if groups % count == 0), default=1)


def suit_bytes(groups: int, inputs: int, outputs: int) -> bool:
    """Whether thin groups with these channels are faster here than on float32's kernel for them.

    Joined groups multiply many zeros. Only whole pairs of steps and most of a block repay that.
    """
    fills_block = _joined_count(groups, outputs) * outputs > BLOCK_OUTPUTS // 2
    return inputs == outputs == 1 or (fills_block and inputs % (2 * BYTE_DEPTH) == 0)


def merged(w: jax.Array, geometry: Geometry) -> tuple[jax.Array, Geometry]:
    """The same layer as ``(*window, in, out)``, with thin groups joined until they fill a block.

    A depthwise layer, with one channel in and out for each group, keeps its groups.
    """
    if geometry.filter_first:
        w, geometry = jnp.moveaxis(w, (0, 1), (-1, -2)), replace(geometry, filter_first=False)
    *window, inputs, channels = w.shape
    groups, outputs = geometry.groups, channels // geometry.groups
    count = _joined_count(groups, outputs)
    if count == 1 or inputs == outputs == 1:
        return w, geometry
    own = jnp.eye(count, dtype=w.dtype).reshape(count, 1, 1, count, 1)
    w = own * w.reshape(*window, 1, inputs, groups // count, count, outputs)
    return w.reshape(*window, count * inputs, channels), replace(geometry, groups=groups // count)


def packed(w: jax.Array, geometry: Geometry) -> jax.Array:
    """For what ``merged`` gives."""
    if w.shape[-2:] == (1, geometry.groups):
        return w
    return Packing(w.shape, False, geometry.groups, BYTE_DEPTH).pack(w)


def arranged(w: jax.Array, geometry: Geometry) -> tuple[jax.Array, Geometry]:
    w, geometry = merged(w, geometry)
    return packed(w, geometry), geometry
