"""Attention and its gradients in float64, with every score held at once."""

from typing import Any

import numpy as np

from jax_mkl.ops.attention.problem import Attention, Operands


def visible(operands: Operands, attention: Attention) -> np.ndarray:
    """For arrays that are ``(..., length, heads, size)``."""
    query, key = np.ogrid[: operands.query.shape[-3], : operands.key.shape[-3]]
    left, right = (np.inf if side is None else side for side in attention.window)
    seen = (query - left <= key) & (key <= query + right)
    for index, lengths in ((query, operands.query_lengths), (key, operands.key_lengths)):
        if lengths is not None:
            seen = seen & (index < np.reshape(lengths, (*np.shape(lengths), 1, 1, 1)))
    return seen if operands.mask is None else seen & operands.mask


def solve(operands: Operands, attention: Attention, cotangent: Any) -> list[np.ndarray]:
    """The result, and the gradients of the query, the key, the value and the bias, if it is given.

    All sequences are ``(..., length, heads, size)``.
    """
    q, k, v, dy = (np.asarray(a, np.float64).swapaxes(-3, -2) for a in (*operands[:3], cotangent))
    group = q.shape[-3] // k.shape[-3]
    k, v = np.repeat(k, group, -3), np.repeat(v, group, -3)
    bias = 0 if operands.bias is None else np.asarray(operands.bias, np.float64)
    seen, keep = visible(operands, attention), operands.keep

    def kept(array: np.ndarray) -> np.ndarray:
        return array if keep is None else np.where(keep, array * attention.keep_scale, 0)

    def by_key_head(array: np.ndarray) -> np.ndarray:
        return array.reshape(*array.shape[:-3], -1, group, *array.shape[-2:]).sum(-3)

    with np.errstate(invalid="ignore"):
        fill = attention.fill + bias if attention.bias_last else attention.fill
        scores = np.where(seen, q @ k.mT * attention.scale + bias, fill)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        dweights = kept(dy @ v.mT)
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        dproducts = np.where(seen, dscores, 0)
        sequences = [
            kept(weights) @ v,
            dproducts @ k * attention.scale,
            by_key_head(dproducts.mT @ q * attention.scale),
            by_key_head(kept(weights).mT @ dy),
        ]
    results = [array.swapaxes(-3, -2) for array in sequences]
    if operands.bias is not None:
        shared = tuple(axis for axis, size in enumerate(operands.bias.shape) if size == 1)
        results.append((dscores if attention.bias_last else dproducts).sum(shared, keepdims=True))
    return results
