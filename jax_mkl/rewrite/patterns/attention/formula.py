"""Reading attention backwards, from its product with the values to that of the queries and keys."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.rewrite.layouts import ELEMENTWISE
from jax_mkl.rewrite.patterns.attention import softmax
from jax_mkl.rewrite.patterns.attention.axes import Axis, Factor, Placed, finest, new_axis
from jax_mkl.rewrite.patterns.attention.masks import Conditions, choice_of, conditions_of
from jax_mkl.rewrite.patterns.attention.softmax import Exponentials

_MOST_ARRAYS = 48
_UNCHANGING = frozenset({"convert_element_type", "name"})
_ON_WEIGHTS = _UNCHANGING | {"mul", "div", "select_n"}
# The exponential of anything lower is 0 in float32.
_UNDERFLOWS = -104.0
_BIAS_AROUND_MASK = "it adds biases both before and after it replaces scores with a finite number"
_MASK_AROUND_BIAS = "it adds a bias after a mask whose constant is finite, and then masks again"
_ABSORBED = "in a row that sees no key, its logsumexp is rounded so that every weight is 1"
_TWO_FILLS = "its masks replace scores with different numbers"


class RefusedError(Exception):
    """It is attention, but not one that the op computes. The message says why."""


@dataclass(frozen=True)
class Formula:
    """``where(kept, softmax(where(visible, scores, fill)) * keep_scale, 0) @ value``.

    The scores are ``query . key * scale * gains + biases``. With ``bias_last``, the biases are
    added after the inner ``where`` instead.
    """

    query: Placed
    key: Placed
    value: Placed
    result: Placed
    products: tuple[Node, Node]
    # The factors that the two products sum over, and those of the values alone.
    features: Axis
    keys: Axis
    value_features: Axis
    rows: Axis  # All other factors of the scores.
    scale: float = 1.0
    gains: tuple[tuple[str, Placed], ...] = ()  # Arrays to "mul" or "div" by, alike for all keys.
    biases: tuple[tuple[Placed, float], ...] = ()  # Each with its coefficient.
    visible: Conditions = ()
    fill: float = -math.inf
    bias_last: bool = False
    kept: Conditions = ()
    keep_scale: float = 1.0

    @property
    def query_rows(self) -> set[Factor]:
        """The rows that share their keys and values: the queries, and the heads of a group."""
        return {*finest(self.rows)} - {*self.key.factors, *self.value.factors}


@dataclass(frozen=True)
class _Step:
    """An elementwise op, and which of its operands has the scores or the weights."""

    result: Placed
    index: int

    @property
    def name(self) -> str:
        return self.result.node.name

    @property
    def other(self) -> Placed:
        """Of a ``select_n``, the other case."""
        return self.result.operands[(3 if self.name == "select_n" else 1) - self.index]

    @property
    def constant(self) -> float | None:
        choice = choice_of(self.other)
        return choice.constant if choice else None

    @property
    def is_scaling(self) -> bool:
        return self.name == "mul" or (self.name == "div" and self.index == 0)

    @property
    def is_masking(self) -> bool:
        inputs = self.result.node.inputs
        return self.name == "select_n" and len(inputs) == 3 and inputs[0].dtype == np.bool_

    @property
    def conditions(self) -> Conditions:
        """Where a ``select_n`` passes it on."""
        return conditions_of(self.result.operands[0], self.index == 2)

    def factor(self, number: float | None) -> float | None:
        """What a scaling by this number multiplies by, if that is finite and not 0."""
        if not number or not math.isfinite(number):
            return None
        return number if self.name == "mul" else 1 / number


def formula_of(product: Node) -> Formula | None:
    """The attention that ends in this ``dot_general``, if one does."""
    for index in (0, 1):
        if 0 in product.inputs[index].shape or 0 in product.output.shape:
            return None
        weights, value, result, keys, value_features = _last_product(product, index)
        if not keys or not (found := _softmax_before(weights, result.past_views(), keys)):
            continue
        exponentials, on_weights, result = found
        if not (first := _first_product(exponentials.scores, keys, value)):
            continue
        scores, query, key, features, on_scores = first
        (key, of_key), value, (query, of_query) = _unscaled(key), value.source(), _unscaled(query)
        rows = tuple(factor for factor in weights.factors if factor not in finest(keys))
        formula = Formula(
            *(query, key, value, result, (scores.node, product)),
            *(features, keys, value_features, rows),
            scale=of_query * of_key,
        )
        for step in on_scores:
            formula = _after_on_scores(formula, step)
        for step in on_weights:
            formula = _after_on_weights(formula, step)
        if not (exponentials.is_shifted or formula.bias_last) and formula.fill < _UNDERFLOWS:
            formula = replace(formula, fill=-math.inf)
        if exponentials.absorbs_the_sum and (formula.biases or formula.fill != -math.inf):
            raise RefusedError(_ABSORBED)
        return formula
    return None


def _trails(end: Placed, through: Container[str]) -> Iterator[tuple[Placed, tuple[_Step, ...]]]:
    """The arrays of its size that ``end`` is computed from, the nearest first, with the steps."""
    queue: list[tuple[Placed, tuple[_Step, ...]]] = [(end, ())]
    for viewed, steps in islice(queue, _MOST_ARRAYS):
        here = softmax.opened(viewed)
        if here.value.is_float and len(here.factors) == len(end.factors):
            yield here, steps
            if here.made_by in through:
                operands = enumerate(here.operands)
                queue += [(operand, (_Step(here, index), *steps)) for index, operand in operands]


def _free_axes(product: Node, index: int) -> list[int]:
    contracted, batch = product.params["dimension_numbers"]
    bound = (*contracted[index], *batch[index])
    return [axis for axis in range(len(product.inputs[index].shape)) if axis not in bound]


def _factors_of(result: Placed) -> tuple[list[Placed], Axis, list[Axis]]:
    """The operands of a ``dot_general``, what it sums over, and what each of them alone has."""
    node = result.node
    contracted, batch = node.params["dimension_numbers"]
    summed = [new_axis(node.inputs[0].shape[axis]) for axis in contracted[0]]
    rest = iter(result.axes[len(batch[0]) :])
    operands, own = [], []
    for index, value in enumerate(node.inputs):
        free = {axis: next(rest) for axis in _free_axes(node, index)}
        axes = dict(zip(batch[index], result.axes, strict=False)) | free
        axes |= zip(contracted[index], summed, strict=True)
        operands.append(Placed(value, tuple(axes[axis] for axis in range(len(axes)))))
        own.append(finest(*free.values()))
    return operands, finest(*summed), own


def _last_product(product: Node, index: int) -> tuple[Placed, Placed, Placed, Axis, Axis]:
    result = Placed(product.output, tuple(map(new_axis, product.output.shape)))
    operands, summed, own = _factors_of(result)
    keys = tuple(factor for factor in operands[index].factors if factor in summed)
    return operands[index], operands[1 - index], result, keys, own[1 - index]


def _softmax_before(
    weights: Placed, result: Placed, keys: Axis
) -> tuple[Exponentials, tuple[_Step, ...], Placed] | None:
    """With the steps after it and the result, which is a later one if that is what is divided."""
    for here, steps in _trails(weights, _ON_WEIGHTS):
        if exponentials := softmax.softmax_of(here, keys):
            return exponentials, steps, result
        user = result.value.sole_user
        if here.made_by == "exp" and user and user.name == "div":
            quotient = result.beside(user.output)
            is_divided = user.inputs[0] is result.value and user.output.shape == result.value.shape
            if is_divided and softmax.is_sum_of(quotient.operands[1], here, keys):
                return softmax.unshifted(here.operands[0], keys), steps, quotient.past_views()
    return None


def _first_product(
    scores: Placed, keys: Axis, value: Placed
) -> tuple[Placed, Placed, Placed, Axis, tuple[_Step, ...]] | None:
    """A bias may be a product too. The keys are what is shared by the same rows as the values."""
    found = []
    for here, steps in _trails(scores, ELEMENTWISE):
        if here.made_by == "dot_general":
            operands, features, own = _factors_of(here)
            for index in (0, 1):
                if set(finest(keys)) <= set(own[index]):
                    found.append((here, operands[1 - index], operands[index], features, steps))

    def unlikeness(key: Placed) -> int:
        return len(set(scores.factors) & (set(key.factors) ^ set(value.factors)))

    return min(found, key=lambda each: unlikeness(each[2]), default=None)


def _unscaled(here: Placed) -> tuple[Placed, float]:
    """The array that the queries or the keys are a multiple of, and the factor."""
    here = here.source()
    for index in (0, 1) if here.made_by in ("mul", "div") else ():
        step = _Step(here, index)
        if step.is_scaling and (factor := step.factor(step.constant)):
            before, earlier = _unscaled(here.operands[index])
            return before, earlier * factor
    return here, 1.0


def _after_on_scores(formula: Formula, step: _Step) -> Formula:
    if step.name in _UNCHANGING:
        return replace(formula, fill=_rounded(formula.fill, step.result.value))
    if step.name == "neg":
        return _scaled(formula, -1.0, step)
    if step.is_scaling and (factor := step.factor(step.constant)):
        return _scaled(formula, factor, step)
    if step.is_scaling and not (formula.biases or formula.visible):
        gain = step.other.source()
        if set(gain.factors).isdisjoint(finest(formula.keys)):
            return replace(formula, gains=(*formula.gains, (step.name, gain)))
    if step.name in ("add", "sub"):
        if step.name == "sub" and step.index == 1:
            formula = _scaled(formula, -1.0, step)
        if formula.fill != -math.inf and not formula.bias_last:
            if formula.biases:
                raise RefusedError(_BIAS_AROUND_MASK)
            formula = replace(formula, bias_last=True)
        sign = -1.0 if step.name == "sub" and step.index == 0 else 1.0
        return replace(formula, biases=(*formula.biases, (step.other, sign)))
    if step.is_masking and (fill := step.constant) is not None:
        if not (conditions := step.conditions):
            return formula
        if formula.bias_last:
            raise RefusedError(_MASK_AROUND_BIAS)
        if formula.visible and formula.fill != fill:
            raise RefusedError(_TWO_FILLS)
        return replace(formula, visible=formula.visible + conditions, fill=fill)
    raise RefusedError(f"the kernel cannot do its `{step.name}` of the scores")


def _scaled(formula: Formula, factor: float, step: _Step) -> Formula:
    return replace(
        formula,
        scale=formula.scale * factor,
        biases=tuple((bias, coefficient * factor) for bias, coefficient in formula.biases),
        fill=_rounded(formula.fill * factor, step.result.value) if formula.visible else -math.inf,
    )


def _rounded(number: float, like: Value) -> float:
    """The lowest float32 is ``-inf`` in bfloat16, which shows in a row that sees no key."""
    with np.errstate(over="ignore"):
        return float(np.asarray(number).astype(like.dtype))


def _after_on_weights(formula: Formula, step: _Step) -> Formula:
    conditions: Conditions = ()
    factor: float | None = None
    if step.name in _UNCHANGING:
        return formula
    if step.is_masking and step.constant == 0:
        conditions, factor = step.conditions, 1.0
    elif step.is_scaling and (choice := choice_of(step.other)):
        if step.name == "mul" and (kept := choice.conditions_unless(0)):
            conditions, factor = kept[0], step.factor(kept[1])
        else:
            factor = step.factor(choice.constant)
    if factor is None:
        raise RefusedError(f"its `{step.name}` of the weights is not a dropout at a constant rate")
    return replace(formula, kept=formula.kept + conditions, keep_scale=formula.keep_scale * factor)
