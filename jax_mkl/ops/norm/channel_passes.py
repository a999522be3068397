"""The four passes over memory that batch and group norm are made of.

Full-size arrays are ``(*problems, *before, channels, *after)``, and statistics and coefficients are
``(*problems, channels)``. With ``centred = x - mean``, the activation's input is
``centred * gain + bias + residual``, and ``g`` is ``dy`` times the activation's derivative there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_mkl.core.activation import Activation
from jax_mkl.core.arguments import accumulator
from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped, like, nominal_shape
from jax_mkl.core.derivatives import lax_derived_op
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined, Route, Run, dtype_refusal
from jax_mkl.ops.norm import thresholds

Average = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Channels:
    """How many axes on each side of the channel axis are reduced over."""

    before: int
    after: int
    # How many of those before are batch axes, which may be split across devices.
    batch: int = 0

    def problem_rank(self, x: Shaped) -> int:
        return len(x.shape) - self.before - 1 - self.after

    def reduced_axes(self, x: Shaped) -> tuple[int, ...]:
        channel = len(x.shape) - 1 - self.after
        return (*range(self.problem_rank(x), channel), *range(channel + 1, len(x.shape)))

    def count(self, x: Shaped) -> Any:
        return math.prod(x.shape[axis] for axis in self.reduced_axes(x))

    def statistic(self, x: Shaped) -> Shaped:
        shape = (*x.shape[: self.problem_rank(x)], x.shape[-1 - self.after])
        return jax.ShapeDtypeStruct(shape, accumulator(x.dtype))

    def spread(self, coefficient: jax.Array, x: Shaped) -> jax.Array:
        return jnp.expand_dims(coefficient, self.reduced_axes(x))

    def centre(self, x: jax.Array, mean: jax.Array) -> jax.Array:
        return x.astype(mean.dtype) - self.spread(mean, x)

    def sums(self, values: jax.Array, centred: jax.Array) -> list[jax.Array]:
        axes = self.reduced_axes(values)
        return [values.sum(axes), (values * centred).sum(axes)]

    def batch_counts(self, x: Shaped, arrays: Sequence[Shaped]) -> list[int]:
        problems = self.problem_rank(x)
        return [problems + self.batch * (len(array.shape) == len(x.shape)) for array in arrays]


def merge_moments(mean: jax.Array, var: jax.Array, average: Average) -> list[jax.Array]:
    """The moments of a union of equally large parts, from the parts' own."""
    whole_mean = average(mean)
    return [whole_mean, average(var + jnp.square(mean - whole_mean))]


def through_activation(
    values: jax.Array,
    centred: jax.Array,
    gain: jax.Array,
    bias: jax.Array,
    *extra: jax.Array,
    channels: Channels,
    activation: Activation,
    from_output: bool = False,
) -> jax.Array:
    """Times the activation's derivative. ``extra`` is the residual, or the output itself."""
    if not activation:
        return values
    point = extra[0] if from_output else _scaled(centred, gain, bias, *extra, channels=channels)
    if activation.is_clamp:
        return jnp.where(activation.passes(point), values, 0)
    return values * activation.slope(point)


def _scaled(
    centred: jax.Array, gain: jax.Array, bias: jax.Array, *residual: jax.Array, channels: Channels
) -> jax.Array:
    scaled = centred * channels.spread(gain, centred) + channels.spread(bias, centred)
    return scaled + residual[0].astype(scaled.dtype) if residual else scaled


def _moments(x: jax.Array, *, channels: Channels) -> list[jax.Array]:
    axes = channels.reduced_axes(x)
    rough = x.astype(accumulator(x.dtype)).mean(axes)
    # Far from zero, the first sum's rounding can exceed the spread.
    centred = channels.centre(x, rough)
    error = jnp.nan_to_num(centred.mean(axes), posinf=0, neginf=0)
    return [rough + error, jnp.maximum(jnp.square(centred).mean(axes) - jnp.square(error), 0)]


def _affine(
    x: jax.Array, mean: jax.Array, *rest: jax.Array, channels: Channels, activation: Activation
) -> list[jax.Array]:
    return [activation(_scaled(channels.centre(x, mean), *rest, channels=channels)).astype(x.dtype)]


def _grad_sums(
    dy: jax.Array,
    x: jax.Array,
    mean: jax.Array,
    *rest: jax.Array,
    channels: Channels,
    keeps_g: bool,
    **params: Any,
) -> list[jax.Array]:
    centred = channels.centre(x, mean)
    g = through_activation(dy.astype(mean.dtype), centred, *rest, channels=channels, **params)
    return [*channels.sums(g, centred), *[g.astype(x.dtype)] * keeps_g]


def _input_grad(
    dy: jax.Array,
    x: jax.Array,
    mean: jax.Array,
    gain: jax.Array,
    bias: jax.Array,
    *rest: jax.Array,
    channels: Channels,
    activation: Activation,
    addend_start: int | None = None,
) -> list[jax.Array]:
    centred = channels.centre(x, mean)
    g = through_activation(
        dy.astype(mean.dtype), centred, gain, bias, channels=channels, activation=activation
    )
    dx = g * channels.spread(gain, x)
    if len(rest) >= 2:
        constant, slope = rest[:2]
        dx += _scaled(centred, slope, constant, channels=channels)
    if addend_start is not None:
        dx += rest[-1][..., addend_start : addend_start + x.shape[-1]].astype(dx.dtype)
    return [dx.astype(x.dtype)]


def _add_up(sums: Sequence[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    return [part.sum(axes) for part in sums]


def _merge_examples(moments: Sequence[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
    merged = merge_moments(moments[0], moments[1], lambda part: part.mean(axes, keepdims=True))
    return [moment.squeeze(axes) for moment in merged]


def _attributes(
    channels: Channels,
    activation: Activation | None = None,
    from_output: bool = False,
    addend_start: int | None = None,
    **_: Any,
) -> dict[str, Any]:
    axes = {"axes": (channels.before, channels.after)}
    if activation is None:
        return axes
    addend = {} if addend_start is None else {"addend_start": addend_start}
    return {**axes, **activation.attributes(), "from_output": from_output, **addend}


def _pass(
    name: str,
    formula: Run,
    results: Callable[..., Sequence[Shaped]],
    merge: Callable[[Sequence[jax.Array], tuple[int, ...]], list[jax.Array]] | None = None,
) -> Op:
    """``merge`` turns the first two results, taken example by example, into the batch's."""

    def call(x: Shaped, *, channels: Channels, **params: Any) -> CustomCall:
        shapes = results(x, channels=channels, **params)
        attributes = _attributes(channels, **params)
        return CustomCall(f"jax_mkl_{name}", shapes, attributes, channels.problem_rank(x))

    def route(*operands: Shaped, channels: Channels, **params: Any) -> Route | Declined:
        x = operands[0]
        if refusal := dtype_refusal(x):
            return refusal
        whole = call(x, channels=channels, **params)
        return Route(whole, whole.kernel(*operands), _objection(x, channels))

    def split(
        _: Op, __: int, x: Shaped, *, channels: Channels, backend: Backend, **params: Any
    ) -> Run | None:
        if not channels.batch:
            return None
        each = Channels(channels.before - channels.batch, channels.after)
        if backend == "auto" and _objection(x, each):
            return partial(formula, channels=channels, **params)
        batch = tuple(range(channels.problem_rank(x), each.problem_rank(x)))

        def by_example(*arrays: jax.Array) -> list[jax.Array]:
            repeated = (
                array
                if array.ndim == len(x.shape)
                else jnp.broadcast_to(jnp.expand_dims(array, batch), each.statistic(x).shape)
                for array in arrays
            )
            outputs = call(x, channels=each, **params)(*repeated)
            return [*merge(outputs[:2], batch), *outputs[2:]] if merge else outputs

        return by_example

    return channel_op(name, formula, results, route=route, split=split)


def _objection(x: Shaped, channels: Channels) -> str | None:
    shape = nominal_shape(x)
    first, channel = channels.problem_rank(x), len(shape) - 1 - channels.after
    runs, length = math.prod(shape[first:channel]), math.prod(shape[channel + 1 :])
    return thresholds.channel_objection(x, runs, length)


def channel_op(
    name: str, formula: Run, results: Callable[..., Sequence[Shaped]], **rules: Any
) -> Op:
    """An op whose first operand is full-size, and is all that ``results`` needs to see."""

    def batch_axes(x: Shaped, *rest: Shaped, channels: Channels, **params: Any) -> list[int]:
        return channels.batch_counts(x, [x, *rest, *results(x, channels=channels, **params)])

    return lax_derived_op(
        name=name,
        formula=formula,
        results=lambda x, *_, **params: results(x, **params),
        batch_axes=batch_axes,
        **rules,
    )


def one_like(x: Shaped, **_: Any) -> list[Shaped]:
    return [like(x)]


def _two_statistics(
    x: Shaped, *, channels: Channels, keeps_g: bool = False, **_: Any
) -> list[Shaped]:
    return [*[channels.statistic(x)] * 2, *[like(x)] * keeps_g]


# (x) -> (mean, biased variance)
moments = _pass("norm_moments", _moments, _two_statistics, _merge_examples)
# (x, mean, gain, bias[, residual]) -> (y)
affine = _pass("norm_affine", _affine, one_like)
# (dy, x, mean, gain, bias[, residual, or y if from_output]) -> (sum of g, of g * centred[, g])
grad_sums = _pass("norm_grad_sums", _grad_sums, _two_statistics, _add_up)
# (dy, x, mean, gain, bias[, constant, slope][, addend]) -> (g * gain + constant + slope * centred
# + addend). The addend may be longer along its last axis, and is read from `addend_start` on.
input_grad = _pass("norm_input_grad", _input_grad, one_like)
