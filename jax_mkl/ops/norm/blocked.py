"""Batch norm of a ``Blocked``.

Each block of each example is a channels-last image. Mapping over those leading axes moves no data
and leaves one call for each pass, and the examples share their statistics as named axes do.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mkl.core import compat, sharding
from jax_mkl.core.arguments import broadcast_to, repeated
from jax_mkl.core.blocked import Blocked, batch_shape, channel_blocks, with_data
from jax_mkl.core.dispatch import data_format_of
from jax_mkl.ops.layout.reorder import block_like
from jax_mkl.ops.norm import arguments

_OP = "batch_norm"
# Below this the padding's variance of 0 overflows its derivatives, and 0 times that is NaN.
_SAFE_EPSILON = 1e-12


def batch_norm_of_blocks(
    plain: Callable[..., Any],
    x: Blocked,
    residual: Any,
    axis_name: Any,
    data_format: str,
    **options: Any,
) -> tuple[Blocked, jax.Array, jax.Array]:
    data, blocks = channel_blocks(_OP, "x", x)
    options["data_format"] = data_format_of(_OP, x, data_format)
    count, padded = blocks.channels, blocks.data_shape[0] * blocks.block

    def in_blocks(name: str) -> jax.Array | None:
        values = arguments.optional_array(_OP, name, options.pop(name), [count], x)
        if values is None:
            return None
        values = broadcast_to(values, (count,))
        filler = jnp.full_like(values, name == "var", shape=[padded - count])
        return jnp.concatenate([values, filler]).reshape(-1, blocks.block)

    vectors = [in_blocks(name) for name in ("scale", "bias", "mean", "var")]
    skips = _residual_data(residual, x)
    if arguments.parse_epsilon(_OP, options["epsilon"]) < _SAFE_EPSILON:
        data, skips = jax.tree.map(blocks.zero_padding, (data, skips))
    examples = [f"jax_mkl_batch_{axis}" for axis in range(len(batch_shape(x)))]
    names = (*examples, *arguments.parse_axis_names(_OP, axis_name))

    def of_block(block: jax.Array, skip: jax.Array | None, vectors: list[Any]) -> Any:
        return plain(block, *vectors, residual=skip, axis_name=names or None, **options)

    norm = jax.vmap(of_block)
    for name in reversed(examples):
        norm = jax.vmap(norm, (0, 0, None), (0, None, None), axis_name=name)
    # JAX cannot transpose a mean over a named axis that is explicitly sharded.
    (data,) = sharding.align([data], [len(examples)])
    whole = compat.result_like(jax.typeof(data), (padded // blocks.block, blocks.block), data.dtype)
    run = sharding.left_to_compiler(norm, [jax.typeof(data), whole, whole])
    y, mean, var = run(data, skips, vectors)
    return with_data(blocks, y), mean.ravel()[:count], var.ravel()[:count]


def _residual_data(residual: Any, x: Blocked) -> jax.Array | None:
    if residual is None:
        return None
    if not isinstance(residual, Blocked):
        residual = arguments.optional_array(_OP, "residual", residual, x.shape, x)
    data, channels = block_like(_OP, "residual", residual, x)
    sizes = zip(reversed(data.shape), reversed(x.data.shape), strict=False)
    if (
        channels not in (1, channel_blocks(_OP, "x", x)[1].channels)
        or data.ndim > x.data.ndim
        or any(size not in (1, whole) for size, whole in sizes)
    ):
        raise ValueError(f"{_OP}: residual must broadcast to {x!r}, got {residual!r}")
    # Unlike `broadcast_to`, this takes the sharding of x too.
    return repeated(lambda wide: jnp.where(jnp.ones_like(x.data, bool), wide, wide), data)
