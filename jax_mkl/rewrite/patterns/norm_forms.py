"""Which of our norms a normalised polynomial is, and how to call it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_mkl.core.activation import Activation
from jax_mkl.ops.norm.channel_norms import batch_norm, group_norm
from jax_mkl.ops.norm.row_norms import layer_norm, rms_norm
from jax_mkl.rewrite.graph import Order
from jax_mkl.rewrite.layouts import Environment, long_axes, reshaped
from jax_mkl.rewrite.patterns import polynomials as algebra
from jax_mkl.rewrite.patterns.polynomials import Normalized, Parameter, Polynomial
from jax_mkl.rewrite.patterns.reader import Reader


@dataclass(frozen=True)
class Form:
    """All axes are those of the input."""

    op: str
    normalized: Normalized
    order: Order  # The long axes, as the kernel takes them.
    problems: Order  # The first of those, along which the op is mapped.
    features: Order  # Those that its scale and bias span.
    varying: frozenset[int]  # Those along which the program's scale or bias changes.
    groups: int = 1

    @property
    def parameters(self) -> list[Parameter]:
        terms = (*self.normalized.scale, *self.normalized.bias)
        found = (atom for monomial in terms for atom, _ in monomial)
        return list(dict.fromkeys(atom for atom in found if isinstance(atom, Parameter)))

    def coefficients(self, reader: Reader, environment: Environment) -> list[jax.Array | None]:
        """The scale and the bias, or None for the op's default."""
        axes = [*(axis for axis in self.problems if axis in self.varying), *self.features]
        indices = [index for axis in axes for index in reader.axes[axis]]
        shape = [reader.x.shape[axis] for axis in axes]
        return [
            None
            if algebra.equal(polynomial, algebra.constant(default))
            else reshaped(_evaluate(polynomial, indices, reader.sizes, environment), shape)
            for polynomial, default in ((self.normalized.scale, 1), (self.normalized.bias, 0))
        ]

    def function(self, activation: Activation, dtype: Any) -> Callable[..., Any]:
        """``(x, scale, bias, residual) -> (y, mean, var)``, or ``(y,)``."""
        spread = self.normalized.spread
        options: dict[str, Any] = {"epsilon": spread.epsilon, "dtype": dtype}
        if self.op in ("layer_norm", "rms_norm"):
            options["axis"] = tuple(range(-len(self.features), 0))
            if self.op == "rms_norm":
                return lambda x, scale, *_: (rms_norm(x, scale, **options),)
            return lambda x, scale, bias, _: (layer_norm(x, scale, bias, **options),)
        is_last = self.order[-1:] == self.features
        options["data_format"] = "channels_last" if is_last else "channels_first"
        if activation:
            bounds = (activation.low, activation.high)
            options["activation"] = bounds if activation.is_clamp else activation.kind
        problems = self.problems
        if self.op == "group_norm":
            # An axis added for the op's batch would keep the norm from fusing with its layers.
            has_batch = bool(problems) and problems[-1] not in self.varying
            problems = problems[:-1] if has_batch else problems
            function = partial(_group_norm, has_batch, self.groups, options)
        else:
            names = [index.name for index in spread.over if isinstance(index, algebra.Named)]
            options["axis_name"] = tuple(sorted(names, key=repr)) or None
            has_no_batch = not is_last and self.order[len(self.problems)] in self.features
            function = partial(_batch_norm, has_no_batch, options)
        for axis in reversed(problems):
            mapped = 0 if axis in self.varying else None
            function = jax.vmap(function, (0, mapped, mapped, 0))
        return function


def _group_norm(
    has_batch: bool, groups: int, options: Any, x: jax.Array, scale: Any, bias: Any, _: Any
) -> Any:
    y = group_norm(x if has_batch else x[None], groups, scale, bias, **options)
    return (y if has_batch else y[0],)


def _batch_norm(
    has_no_batch: bool, options: Any, x: jax.Array, scale: Any, bias: Any, residual: Any
) -> Any:
    y, mean, var = batch_norm(
        x[None] if has_no_batch else x, scale, bias, residual=residual, **options
    )
    return y[0] if has_no_batch else y, mean, var


def _evaluate(
    polynomial: Polynomial, indices: Sequence[int], sizes: Sequence[Any], environment: Environment
) -> jax.Array:
    def array(parameter: Any) -> jax.Array:
        own = [index for axis in parameter.axes for index in axis]
        parts = environment.take(parameter.value, shape=[sizes[index] for index in own])
        parts = jnp.transpose(parts, [own.index(index) for index in indices if index in own])
        shape = [sizes[index] if index in own else 1 for index in indices]
        return jnp.asarray(reshaped(parts, shape), jnp.float32)

    terms = []
    for monomial, coefficient in polynomial.items():
        # Sets have no order, and the compiled program must not change from run to run.
        ordered = sorted(monomial, key=lambda item: item[0].value.number)  # type: ignore[union-attr]
        factors = [array(atom) if n == 1 else array(atom) ** n for atom, n in ordered]
        if coefficient != 1 or not factors:
            factors.append(jnp.float32(coefficient))
        terms.append(math.prod(factors[1:], start=factors[0]))
    return jnp.broadcast_to(sum(terms[1:], terms[0]), [sizes[index] for index in indices])


def classify(normalized: Normalized, reader: Reader) -> Form | None:
    """None unless one of our kernels can work on the input in the order in which it is held."""
    x, spread = reader.x, normalized.spread
    order = long_axes(x.shape, x.order)
    parameters: Any = algebra.atoms(normalized.scale) | algebra.atoms(normalized.bias)
    touched = {index for parameter in parameters for axis in parameter.axes for index in axis}
    varying = frozenset(axis for axis in order if touched & set(reader.axes[axis]))
    reduced = tuple(axis for axis in order if spread.over & set(reader.axes[axis]))
    kept = tuple(axis for axis in order if axis not in reduced)
    split = [axis for axis in reduced if not spread.over >= set(reader.axes[axis])]
    is_collective = any(isinstance(index, algebra.Named) for index in spread.over)
    is_by_rows = order == (*kept, *reduced) and not is_collective

    def by_channel(op: str, channel: int, groups: int = 1) -> Form | None:
        problems = tuple(axis for axis in kept if axis != channel)
        rest = order[len(problems) :]
        if not spread.centred or order[: len(problems)] != problems:
            return None
        places = (rest[-1], *rest[: 2 if op == "batch_norm" else 1])
        if channel not in places or varying - {channel, *problems}:
            return None
        return Form(op, normalized, order, problems, (channel,), varying, groups)

    if split:
        indices = reader.axes[split[0]]
        outer = [index for index in indices if index not in spread.over]
        if len(split) > 1 or is_collective or list(indices[: len(outer)]) != outer:
            return None
        return by_channel("group_norm", split[0], math.prod(reader.sizes[i] for i in outer))
    if not varying & set(reduced) and (varying or not is_by_rows):
        return by_channel("batch_norm", kept[-1]) if kept else None
    if not is_by_rows or not reduced or varying - set(reduced):
        return None
    if len(varying) == 1 < len(reduced) and (form := by_channel("group_norm", *varying)):
        return form
    if not spread.centred and normalized.bias:
        return None
    op = "layer_norm" if spread.centred else "rms_norm"
    return Form(op, normalized, order, (), reduced, varying)
