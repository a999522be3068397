"""Pooling of a ``Blocked``, whose data is channels-last with one more batch axis, the blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_mkl.core.arguments import is_sequence, parse_shape
from jax_mkl.core.blocked import Blocked, batch_shape, channel_blocks, with_data
from jax_mkl.core.dispatch import data_format_of


def _pool(function: Callable[..., Any], **arguments: Any) -> Any:
    op = function.__name__
    first, x = next(iter(arguments.items()))
    arguments[first], blocks = channel_blocks(op, first, x)
    arguments["data_format"] = data_format_of(op, x, arguments["data_format"])
    rank = len(blocks.spatial)

    for name in {"window_shape", "output_size", "spatial_shape"} & set(arguments):
        sizes = arguments[name]
        if is_sequence(sizes) and len(sizes) != rank:
            raise ValueError(f"{op}: {name} must have {rank} entries for {x!r}, got {sizes!r}")
        arguments[name] = sizes if is_sequence(sizes) else (sizes,) * rank

    for name in {"workspace", "indices"} & set(arguments):
        other = arguments[name]
        if not isinstance(other, Blocked) or (other.format, other.shape) != (x.format, x.shape):
            given = repr(other) if isinstance(other, Blocked) else f"a {type(other).__name__}"
            raise TypeError(
                f"{op}: {name} must be blocked like {x!r}, got {given}: or use to_plain on both"
            )
        arguments[name] = other.data

    if "input_shape" in arguments:
        shape, batch = parse_shape(op, "input_shape", arguments["input_shape"]), batch_shape(x)
        order = np.argsort(blocks.plain_axes(len(batch)))
        sizes = tuple(shape[axis] for axis in order) if len(shape) == x.ndim else ()
        if sizes[:-rank] != (*batch, blocks.channels):
            raise ValueError(
                f"{op}: input_shape must have the batch and channels of {x!r}, got {shape}"
            )
        arguments["input_shape"] = (*batch, *replace(blocks, spatial=sizes[-rank:]).data_shape)

    return jax.tree.map(lambda data: with_data(blocks, data), function(**arguments))


# The same handler, for the types of one result and of two.
one_blocked: Callable[..., Blocked] = _pool
two_blocked: Callable[..., tuple[Blocked, Blocked]] = _pool
