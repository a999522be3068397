"""Attention in plain ``lax``."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax

from jax_mkl.core.arguments import accumulator
from jax_mkl.core.custom_call import nominal_shape
from jax_mkl.ops.attention.problem import PER_SCORE, Attention, Operands

# Longer sequences are taken in pieces with about this many scores for each head.
_MOST_SCORES = 1 << 20


def forward(operands: Operands, attention: Attention) -> list[jax.Array]:
    """The result and the workspace."""
    dtype = operands.query.dtype
    query, key, value = (
        (array if first else array.swapaxes(-3, -2)).astype(accumulator(dtype))
        for array, first in zip(operands[:3], attention.heads_first, strict=False)
    )
    operands = operands._replace(query=query, key=key, value=value)
    queries, keys = nominal_shape(query)[-2], nominal_shape(key)[-2]
    if queries > 1 and queries * keys > _MOST_SCORES and queries == query.shape[-2]:
        result, workspace = _in_pieces(operands, attention, max(_MOST_SCORES // keys, 1))
    else:
        result, workspace = _rows(operands, jnp.arange(query.shape[-2]), attention)
    result = result if attention.heads_first[3] else result.swapaxes(-3, -2)
    return [result.astype(dtype), workspace]


def _in_pieces(operands: Operands, attention: Attention, rows: int) -> list[jax.Array]:
    by_query = {
        name: jnp.moveaxis(array, -2, 0)
        for name, array in operands.given().items()
        if name in ("query", *PER_SCORE) and array.shape[-2] != 1
    }

    @partial(jax.checkpoint, prevent_cse=False)
    def one_row(item: tuple[jax.Array, dict[str, jax.Array]]) -> list[jax.Array]:
        position, arrays = item
        own = operands._replace(**{name: array[..., None, :] for name, array in arrays.items()})
        return [array[..., 0, :] for array in _rows(own, position[None], attention)]

    positions = jnp.arange(operands.query.shape[-2])
    stacked = lax.map(one_row, (positions, by_query), batch_size=rows)
    return [jnp.moveaxis(array, 0, -2) for array in stacked]


def _rows(operands: Operands, positions: jax.Array, attention: Attention) -> list[jax.Array]:
    """For the queries at ``positions``, with heads first."""
    multiply = partial(_grouped_product, precision=attention.precision)
    scores = multiply(operands.query, operands.key.swapaxes(-2, -1)) * attention.scale
    if operands.bias is not None and not attention.bias_last:
        scores += operands.bias.astype(scores.dtype)
    if conditions := _conditions(operands, positions, attention):
        scores = jnp.where(reduce(jnp.logical_and, conditions), scores, attention.fill)
    if attention.bias_last:
        scores += operands.bias.astype(scores.dtype)
    peak = lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(scores - peak)
    total = powers.sum(-1, keepdims=True)
    weights = powers / total
    if operands.keep is not None:
        weights = jnp.where(operands.keep, weights * attention.keep_scale, 0)
    workspace = jnp.concatenate([peak, 1 / total], -1).astype(jnp.float32)
    return [multiply(weights, operands.value), workspace]


def _grouped_product(left: jax.Array, right: jax.Array, precision: lax.PrecisionLike) -> jax.Array:
    """A matrix product in which a group of the left's heads shares each of the right's."""
    *batch, heads, rows, depth = left.shape
    groups = right.shape[-3]
    grouped = left.reshape(*batch, groups, heads // (groups or 1) * rows, depth)
    product = jnp.matmul(grouped, right, precision=precision)
    return product.reshape(*batch, heads, rows, right.shape[-1])


def _conditions(operands: Operands, positions: jax.Array, attention: Attention) -> list[jax.Array]:
    """A score is visible where all of these hold."""
    # With the scores' rank and the lengths' dtype, since a program may forbid any promotion.
    leading = range(operands.query.ndim - 2)
    queries = jnp.expand_dims(positions[:, None], leading).astype(jnp.int32)
    keys = jnp.expand_dims(jnp.arange(operands.key.shape[-2], dtype=jnp.int32)[None], leading)
    left, right = attention.window
    conditions = [] if operands.mask is None else [operands.mask]
    if left is not None:
        conditions.append(queries - keys <= left)
    if right is not None:
        conditions.append(keys - queries <= right)
    for index, lengths in ((queries, operands.query_lengths), (keys, operands.key_lengths)):
        if lengths is not None:
            conditions.append(index < lengths[..., None, None, None])
    return conditions
