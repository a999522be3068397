"""One filter in int8, as every shape's program reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.packing import AS_GIVEN, BYTE_DEPTH, Packing, compiled_pack
from jax_mkl.ops.conv.geometry import Geometry
from jax_mkl.ops.int8 import groups
from jax_mkl.serving.int8.rounding import rounded
from jax_mkl.serving.int8.sites import Use
from jax_mkl.serving.int8.statistics import Channels
from jax_mkl.serving.known import Known, Store

# Channels that are smaller than the largest by more than this count as being that small.
_WIDEST_SPREAD = 2**10


@dataclass(frozen=True, eq=False)
class Quantised:
    data: Known
    groups: int  # After thin ones have been joined.
    scales: np.ndarray
    tap_sums: np.ndarray | None  # None for a depthwise layer, which has no pairs either.
    # The inputs are multiplied by these, and the weights have been divided by them.
    factors: np.ndarray | None
    # For the bias: what the weights' errors take from the result, for the mean input.
    corrections: Mapping[Use, np.ndarray]


def packing_of(weights: Known, geometry: Geometry) -> Packing:
    """Its shape is ``(*window, in, out)``, with thin groups joined."""
    joined = jax.eval_shape(lambda w: groups.merged(w, geometry)[0], weights.aval)
    count = geometry.channels(weights.shape)[0] // joined.shape[-2]
    is_depthwise = joined.shape[-2:] == (1, count)
    return Packing(joined.shape, False, count, AS_GIVEN if is_depthwise else BYTE_DEPTH)


def quantise(
    store: Store, weights: Known, geometry: Geometry, seen: Mapping[Use, Channels], evens_out: bool
) -> Quantised:
    plain = np.asarray(store.array(weights), np.float32)
    plain = np.moveaxis(plain, (0, 1), (-1, -2)) if geometry.filter_first else plain
    joined, _ = groups.merged(plain, replace(geometry, filter_first=False))  # type: ignore[arg-type]
    packing = packing_of(weights, geometry)
    shape, count, is_depthwise = packing.shape, packing.groups, packing.depth == AS_GIVEN
    w = np.asarray(joined).reshape(-1, *shape[-2:])
    factors = _evening_factors(w, count, reduce(add, seen.values())) if evens_out else None
    spread = np.float32(1) if factors is None else _for_each_weight(factors, count, shape[-1])
    codes, scales = rounded(w if factors is None else w / spread, not is_depthwise, bool(seen))
    corrections = {}
    if seen:
        errors = w.sum(0) - codes.sum(0, np.float32) * scales * spread
        for use, channels in seen.items():
            means = channels.means.astype(np.float32).reshape(count, -1)
            by_group = errors.reshape(shape[-2], count, -1)
            corrections[use] = np.einsum("igo,gi->go", by_group, means).ravel()
    inverse = partial(_restored, packing, scales, factors, geometry)
    data = store.adopt(compiled_pack(packing, codes.reshape(shape)), weights, inverse)
    tap_sums = None if is_depthwise else codes.sum(1, np.int32)
    return Quantised(data, count, scales, tap_sums, factors, corrections)


def _for_each_weight(by_channel: np.ndarray, count: int, outputs: int) -> np.ndarray:
    """Numbers for the input channels of ``count`` groups, to broadcast against the weights."""
    by_group = by_channel.reshape(count, -1).T
    return by_group if count == 1 else np.repeat(by_group, outputs // count, 1)


def _evening_factors(w: np.ndarray, count: int, inputs: Channels) -> np.ndarray:
    """Shares each input channel's size equally between the activations and the weights."""
    sizes = np.abs(w).max(0)
    sizes /= np.maximum(sizes.max(0), np.finfo(np.float32).tiny)
    weights = sizes.reshape(len(sizes), count, -1).max(-1).T.ravel()
    peaks = np.maximum(-inputs.lows, inputs.highs)
    # A quiet channel is not made louder, since other data may excite it.
    peaks = np.maximum(peaks, np.median(peaks[peaks > 0]))
    weights, peaks = (
        np.maximum(each / each.max(), 1 / _WIDEST_SPREAD) if each.any() else np.ones_like(each)
        for each in (weights, peaks)
    )
    factors: np.ndarray = np.sqrt(weights / peaks)
    return factors / factors.max()


def _restored(
    packing: Packing,
    scales: np.ndarray,
    factors: np.ndarray | None,
    geometry: Geometry,
    results: Sequence[Any],
    _: Sequence[Any],
) -> jax.Array:
    w = np.asarray(packing.unpack(results[0])) * scales
    if factors is not None:
        w *= _for_each_weight(factors, packing.groups, len(scales))
    # Among the inputs of joined groups, each output reads those of its own.
    joined = geometry.groups // packing.groups
    outputs = np.arange(len(scales))
    own = outputs // (len(scales) // geometry.groups) % joined
    w = np.moveaxis(
        w.reshape(*packing.window, joined, -1, len(scales))[..., own, :, outputs], 0, -1
    )
    return jnp.asarray(np.moveaxis(w, (-1, -2), (0, 1)) if geometry.filter_first else w)
