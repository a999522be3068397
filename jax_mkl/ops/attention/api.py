"""Attention with the arguments of ``jax.nn.dot_product_attention``."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_mkl.core import arguments
from jax_mkl.core.arguments import LARGEST, Ints
from jax_mkl.ops.attention.primitives import attend
from jax_mkl.ops.attention.problem import Attention, Operands

_OP = "dot_product_attention"
# The score that `jax.nn` gives to a hidden key.
_HIDDEN_SCORE = -0.7 * float(jnp.finfo(jnp.float32).max)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Ints | None = None,
) -> jax.Array:
    """``softmax(query @ key.T * scale + bias) @ value`` for each head, as ``jax.nn``'s.

    Neither it nor its gradient holds a whole matrix of scores.

    Args:
        query: ``(..., queries, heads, size)``.
        key: ``(..., keys, key_heads, size)``. Each key head serves ``heads // key_heads``
            neighbouring query heads.
        value: ``(..., keys, key_heads, value_size)``.
        bias: Added to the scores. It broadcasts to ``(..., heads, queries, keys)``.
        mask: Boolean, and shaped likewise. True lets a query see a key. A query that sees no key
            gives the mean of all values.
        scale: A number, by default ``1 / sqrt(size)``.
        is_causal: Query ``i`` sees only the keys up to ``i``.
        query_seq_lengths: An integer for each example. The results past it are 0.
        key_value_seq_lengths: An integer for each example. The keys past it are hidden.
        local_window_size: ``(left, right)``, or one int for both. Query ``i`` sees only the keys
            from ``i - left`` to ``i + right``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x = jnp.ones((3, 1, 4))
        >>> values = jnp.array([2.0, 4.0, 9.0]).reshape(3, 1, 1)
        >>> jax_mkl.dot_product_attention(x, x, values, is_causal=True).ravel().round().tolist()
        [2.0, 3.0, 5.0]
    """
    query, key, value = _sequences(query, key, value)
    *batch, queries, heads, size = query.shape
    scores = (*batch, heads, queries, key.shape[-3])
    if scale is None:
        is_known = isinstance(size, int)
        scale = 1 / math.sqrt(size or 1) if is_known else 1 / jnp.sqrt(jnp.asarray(size))
    dtype = query.dtype
    if not arguments.is_real_number(scale):
        # In a half type the scaled query would be rounded, which large scores magnify.
        query, key, value = (a.astype(arguments.accumulator(dtype)) for a in (query, key, value))
        query, scale = query * _traced_scale(scale).astype(query.dtype), 1.0
    operands = Operands(
        query,
        key,
        value,
        bias=None if bias is None else arguments.inexact(_per_score("bias", bias, scores)),
        mask=None if mask is None else _mask(mask, scores),
        query_lengths=_lengths("query_seq_lengths", query_seq_lengths, tuple(batch)),
        key_lengths=_lengths("key_value_seq_lengths", key_value_seq_lengths, tuple(batch)),
    )
    window = _window(local_window_size, arguments.flag(_OP, "is_causal", is_causal))
    result = attend(operands, Attention(arguments.as_float(scale), _HIDDEN_SCORE, window=window))
    if (lengths := operands.query_lengths) is not None:
        positions = lax.broadcasted_iota(lengths.dtype, (*[1] * len(batch), queries), len(batch))
        result *= (positions < lengths[..., None])[..., None, None].astype(result.dtype)
    return result.astype(dtype)


def _sequences(*given: ArrayLike) -> list[jax.Array]:
    arrays = [
        arguments.inexact(arguments.real_array(_OP, name, array))
        for name, array in zip(Operands._fields, given, strict=False)
    ]
    query, key, value = (array.shape for array in arrays)
    shapes = f"got query {query}, key {key} and value {value}"
    if min(map(len, (query, key, value))) < 3:
        raise ValueError(f"{_OP}: each array must be (..., length, heads, size), {shapes}")
    if query[:-3] != key[:-3] or query[-1] != key[-1]:
        raise ValueError(f"{_OP}: query and key must have the same batch axes and size, {shapes}")
    if key[:-1] != value[:-1]:
        raise ValueError(f"{_OP}: key and value may differ only in their last axis, {shapes}")
    if query[-2] != key[-2] and (key[-2] == 0 or query[-2] % key[-2] != 0):
        raise ValueError(f"{_OP}: query's heads must be a multiple of key's, {shapes}")
    dtype = jnp.result_type(*arrays)
    return [array.astype(dtype) for array in arrays]


def _traced_scale(scale: ArrayLike) -> jax.Array:
    array = arguments.real_array(_OP, "scale", scale)
    if array.ndim:
        raise ValueError(f"{_OP}: scale must be one number, got shape {array.shape}")
    return array


def _per_score(name: str, given: ArrayLike, scores: tuple[Any, ...]) -> jax.Array:
    array = arguments.real_array(_OP, name, given)
    shape = (1,) * (len(scores) - array.ndim) + array.shape
    # `jax.nn` takes a batch axis of one entry here also where the query has none.
    while len(shape) > len(scores) and shape[0] == 1:
        shape = shape[1:]
    if len(shape) > len(scores) or any(
        size not in (1, full) for size, full in zip(shape, scores, strict=True)
    ):
        raise ValueError(
            f"{_OP}: {name} must broadcast to (..., heads, queries, keys) = {scores}, got shape "
            f"{array.shape}"
        )
    return array.reshape(shape)


def _mask(given: ArrayLike, scores: tuple[Any, ...]) -> jax.Array:
    mask = _per_score("mask", given, scores)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"{_OP}: mask must be boolean, got {mask.dtype}: pass what is added as bias"
        )
    return mask


def _lengths(name: str, given: Any, batch: tuple[Any, ...]) -> jax.Array | None:
    if given is None:
        return None
    lengths = arguments.parse_lengths(_OP, name, given)
    if lengths.shape not in (batch, batch or (1,)):
        raise ValueError(f"{_OP}: {name} must have the batch's shape {batch}, got {lengths.shape}")
    return lengths.reshape(batch)


def _window(size: Any, is_causal: bool) -> tuple[int | None, int | None]:
    if size is None:
        return None, 0 if is_causal else None
    sides = (
        list(arguments.static(_OP, "local_window_size", size))
        if arguments.is_sequence(size)
        else [size] * 2
    )
    if len(sides) != 2:
        raise ValueError(f"{_OP}: local_window_size must be an int or (left, right), got {size!r}")
    left, right = (
        arguments.integer(_OP, "local_window_size", side, -LARGEST, within=size) for side in sides
    )
    return left, min(right, 0) if is_causal else right
