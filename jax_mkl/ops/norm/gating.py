"""The two ends of squeeze-and-excite, on the passes of the channel norms.

XLA multiplies well, and fuses the product with its neighbours. It is slow at sums over the pixels,
which the squeeze is, and the gate's gradient too. Arrays are as in ``channel_passes``, with one
problem for each example.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_mkl.core.activation import Activation
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import Declined, Fuses, Route
from jax_mkl.ops.norm import channel_passes as passes
from jax_mkl.ops.norm.channel_passes import Channels

_SUMS: dict[str, Any] = {"activation": Activation(), "keeps_g": False}
_FUSED_BY_XLA = Fuses("XLA fuses the product with its neighbours; a kernel sums its gradient")


def _zeros(x: Shaped, channels: Channels) -> jax.Array:
    statistic = channels.statistic(x)
    return jnp.zeros(statistic.shape, statistic.dtype)


def _sum_formula(x: jax.Array, *, channels: Channels) -> list[jax.Array]:
    return [x.astype(channels.statistic(x).dtype).sum(channels.reduced_axes(x))]


def _sum_route(x: Shaped, *, channels: Channels) -> Route | Declined:
    route = passes.grad_sums.route(x, x, *[channels.statistic(x)] * 3, channels=channels, **_SUMS)
    if isinstance(route, Declined):
        return route
    return replace(route, run=lambda x: route.run(x, x, *[_zeros(x, channels)] * 3)[:1])


def _gate_formula(x: jax.Array, gates: jax.Array, *, channels: Channels) -> list[jax.Array]:
    return [(x.astype(gates.dtype) * channels.spread(gates, x)).astype(x.dtype)]


def _gate_route(x: Shaped, gates: Shaped, *, channels: Channels) -> Route | Declined:
    route = passes.affine.route(x, *[gates] * 3, channels=channels, activation=Activation())
    if isinstance(route, Declined):
        return route

    def run(x: jax.Array, gates: jax.Array) -> Sequence[jax.Array]:
        zeros = _zeros(x, channels)
        return route.run(x, zeros, gates, -zeros)  # Adding -0 keeps the sign of a zero.

    return Route(run, route.kernel, _FUSED_BY_XLA)


def _gate_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    (x, gates), (dx, dgates) = primals, tangents
    terms = [
        gate(*pair, **params)[0]
        for pair in ((dx, gates), (x, dgates))
        if not any(isinstance(factor, ad.Zero) for factor in pair)
    ]
    return gate(x, gates, **params), [sum(terms[1:], terms[0])]


def _gate_transpose(cotangents: Sequence[Any], x: Any, gates: Any, **params: Any) -> list[Any]:
    (dy,) = cotangents
    if ad.is_undefined_primal(x):
        return [*gate(dy, gates, **params), None]
    zeros = [_zeros(x, params["channels"])] * 3
    return [None, passes.grad_sums(dy, x, *zeros, **_SUMS, **params)[1]]


# (x) -> (each channel's sum, in float32)
channel_sum = passes.channel_op(
    "channel_sum", _sum_formula, lambda x, channels: [channels.statistic(x)], route=_sum_route
)
# (x, gates in float32) -> (x * gates)
gate = passes.channel_op(
    "gate",
    _gate_formula,
    passes.one_like,
    route=_gate_route,
    jvp=_gate_jvp,
    transpose=_gate_transpose,
)
