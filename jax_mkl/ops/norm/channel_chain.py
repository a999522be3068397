"""Batch and group norm as a chain of passes, with a derivative that transposes into two passes.

All that lies between the passes, collectives included, is plain ``lax`` on one number per channel.
The tangent is written as two linear ops with that small algebra between them. The first hands a
full-size term to the second, so that the transposes are one pass for the sums and one for ``dx``,
with no addition of full-size cotangents left over for XLA.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_mkl.core import compat
from jax_mkl.core.activation import Activation
from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped, like
from jax_mkl.core.derivatives import wanted
from jax_mkl.core.routing import tangent_route
from jax_mkl.ops.norm import channel_passes as passes
from jax_mkl.ops.norm.channel_passes import Channels
from jax_mkl.ops.norm.named_mean import NamedAxes

Moments = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class ChannelNorm:
    channels: Channels
    epsilon: float
    activation: Activation
    backend: Backend
    # What shares statistics: neighbouring channels, and the entries of named axes.
    group_size: int = 1
    named_axes: NamedAxes = NamedAxes()  # noqa: RUF009 (it is frozen)

    def average(self, values: jax.Array) -> jax.Array:
        """For each channel, the mean of ``values`` over all that shares its statistics."""
        values = self.named_axes.mean(values)
        if self.group_size <= 1:
            return values
        *problems, count = values.shape
        groups = values.reshape(*problems, count // self.group_size, self.group_size)
        return jnp.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(values.shape)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def normalize(
    norm: ChannelNorm,
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    residual: jax.Array | None,
    given: Moments | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives ``(y, mean, var)``. ``scale`` and ``bias`` have axes of size 1 for the problems."""
    shared: dict[str, Any] = {"channels": norm.channels, "backend": norm.backend}
    mean, var = given or passes.moments(x, **shared)
    if not given and (norm.named_axes or norm.group_size > 1):
        mean, var = passes.merge_moments(mean, var, norm.average)
    gain = scale * lax.rsqrt(var + norm.epsilon)
    bias = _broadcast_like(bias, gain)
    extra = [] if residual is None else [residual]
    (y,) = passes.affine(x, mean, gain, bias, *extra, activation=norm.activation, **shared)
    return y, mean, var


def _broadcast_like(values: jax.Array, model: jax.Array) -> jax.Array:
    # Unlike `broadcast_to`, this takes the model's sharding too.
    return values + jnp.zeros_like(model)


def _value(tangent: Any, primal: jax.Array) -> jax.Array:
    return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent


def _shows_in_output(activation: Activation, y: jax.Array) -> bool:
    """Whether ``y`` tells where a clamp was active. Rounding to a half type can reach a bound."""
    bounds = {abs(activation.low), abs(activation.high)}
    return activation.is_clamp and (y.dtype.itemsize >= 4 or bounds <= {0, math.inf})


@partial(normalize.defjvp, symbolic_zeros=True)
def _normalize_jvp(norm: ChannelNorm, primals: Any, tangents: Any) -> Any:
    x, scale, bias, residual, given = primals
    dx, dscale, dbias, dresidual, dgiven = tangents
    y, mean, var = normalize(norm, *primals)
    # The statistics of nothing are NaN, which must not reach the parameters' gradients.
    inverse_spread = jnp.ones_like(var) if 0 in x.shape else lax.rsqrt(var + norm.epsilon)
    gain = scale * inverse_spread
    point = (x, mean, gain, _broadcast_like(bias, gain))
    shared: dict[str, Any] = {"channels": norm.channels, "backend": norm.backend}
    activation = norm.activation
    # Both backward passes redo a lone clamp. Otherwise the first writes g for the second to read:
    # it is the residual's cotangent anyway, or it is dear to compute.
    keeps_g = bool(activation) and (residual is not None or not activation.is_clamp)

    if isinstance(dx, SymbolicZero):
        term, sums = jnp.zeros_like(x), [jnp.zeros_like(mean)] * 2
    else:
        clamp = Activation() if keeps_g else activation
        # An op's results vary over all that its operands do, but the statistics only as x does.
        fused = not given and compat.varying_axes(point[-1]) <= compat.varying_axes(x)
        term, *sums = _open_tangent(dx, *point, activation=clamp, with_sums=fused, **shared)
        if not given and not fused:
            sums = norm.channels.sums(dx.astype(mean.dtype), norm.channels.centre(x, mean))
    if given:
        dmean, dvar = map(_value, dgiven, given)
    else:
        count = norm.channels.count(x)
        count = count if jax.export.is_symbolic_dim(count) else float(count)  # May exceed int32.
        total, weighted = (norm.average(part) / count for part in sums)
        dmean, dvar = total, 2 * weighted
    constant = _value(dbias, bias) - gain * dmean
    slope = inverse_spread * (_value(dscale, scale) - gain * inverse_spread / 2 * dvar)
    # A slope of zero must be left out: times an infinite x it would be NaN.
    with_slope = not given or not all(isinstance(t, SymbolicZero) for t in (dscale, dgiven[1]))

    from_output = keeps_g and _shows_in_output(activation, y)
    extra = [y if from_output else residual] if keeps_g and residual is not None else []
    if residual is not None and not isinstance(dresidual, SymbolicZero):
        term += dresidual
    options: dict[str, Any] = {
        "activation": activation,
        "keeps_g": keeps_g,
        "from_output": from_output,
        "with_slope": with_slope,
    }
    (dy,) = _close_tangent(term, constant, slope, *point, *extra, **options, **shared)
    return (y, mean, var), (dy, dmean, dvar)


def _open_formula(
    dx: jax.Array,
    x: jax.Array,
    mean: jax.Array,
    gain: jax.Array,
    bias: jax.Array,
    *,
    channels: Channels,
    activation: Activation,
    with_sums: bool,
) -> list[jax.Array]:
    (term,) = passes.input_grad.formula(
        dx, x, mean, gain, bias, channels=channels, activation=activation
    )
    if not with_sums:
        return [term]
    return [term, *channels.sums(dx.astype(mean.dtype), channels.centre(x, mean))]


def _open_results(dx: Shaped, *, channels: Channels, with_sums: bool, **_: Any) -> list[Shaped]:
    return [like(dx), *[channels.statistic(dx)] * (2 * with_sums)]


def _open_transpose(
    cotangents: Sequence[Any], dx: Any, *point: Any, with_sums: bool, **params: Any
) -> list[Any]:
    dy, *correction = cotangents
    return wanted([dx, *point], passes.input_grad(dy, *point, *correction, **params))


def _close_formula(
    term: jax.Array,
    constant: jax.Array,
    slope: jax.Array,
    x: jax.Array,
    mean: jax.Array,
    *rest: jax.Array,
    channels: Channels,
    keeps_g: bool,
    with_slope: bool,
    **params: Any,
) -> list[jax.Array]:
    centred = channels.centre(x, mean)
    term = term.astype(mean.dtype)
    change = channels.spread(constant, x)
    if with_slope:
        change += channels.spread(slope, x) * centred
    change = passes.through_activation(
        term + change if keeps_g else change, centred, *rest, channels=channels, **params
    )
    return [(change if keeps_g else term + change).astype(x.dtype)]


def _close_transpose(
    cotangents: Sequence[Any], *operands: Any, with_slope: bool, **params: Any
) -> list[Any]:
    (dy,) = cotangents
    total, weighted, *g = passes.grad_sums(dy, *operands[3:], **params)
    return wanted(operands, [g[0] if g else dy, total, weighted])


# (dx, x, mean, gain, bias) -> (dx * gain, through a clamp[, sum of dx, of dx * centred])
_open_tangent = passes.channel_op(
    "norm_open_tangent",
    _open_formula,
    _open_results,
    route=tangent_route(_open_formula),
    transpose=_open_transpose,
)
# (term, constant, slope, x, mean, gain, bias[, residual or y]) -> (dy)
_close_tangent = passes.channel_op(
    "norm_close_tangent",
    _close_formula,
    passes.one_like,
    route=tangent_route(_close_formula),
    transpose=_close_transpose,
)
