"""Recognising a softmax over given factors, however it is spelled."""

import math
from dataclasses import dataclass

from jax_mkl.core import compat
from jax_mkl.core.compat import custom_rules
from jax_mkl.rewrite.graph import Graph, Node
from jax_mkl.rewrite.patterns.attention.axes import Axis, Placed, finest, regrouped
from jax_mkl.rewrite.patterns.attention.masks import choice_of

# The custom derivatives of these functions of JAX's are those of their programs.
_TRUSTED = ("_softmax", "_logsumexp_impl")
_COMPARED = frozenset({"exp", "add", "sub", "mul", "div", "select_n", "stop_gradient"})
_DEEPEST_COMPARISON = 6


@dataclass(frozen=True)
class Exponentials:
    """``exp(scores)``, up to a factor for each row."""

    scores: Placed
    is_shifted: bool  # Whether a row's largest is 1, so that they cannot all underflow.
    # Whether the sum's logarithm is added to the shift, and so is lost beside a very low one.
    absorbs_the_sum: bool = False


def is_jaxs_softmax(name: str, params: dict[str, object]) -> bool:
    if name != "custom_jvp_call":
        return False
    jaxpr, consts = compat.split_program(params["call_jaxpr"])
    return not consts and jaxpr.debug_info.func_name in _TRUSTED and custom_rules.is_jaxs_own(jaxpr)


def opened(here: Placed) -> Placed:
    """Its source, which may lie in the program of JAX's own softmax."""
    here = here.source()
    node = here.value.producer
    if node is None or not is_jaxs_softmax(node.name, node.params):
        return here
    inner = Graph(compat.split_program(node.params["call_jaxpr"])[0])
    pairs = list(zip((*inner.inputs, *inner.outputs), (*node.inputs, *node.outputs), strict=True))
    if any(inside.shape != outside.shape for inside, outside in pairs):
        return here  # Older JAX maps the call, and leaves its program as it is.
    for inside, outside in pairs[: len(node.inputs)]:
        inside.producer = Node("copy", [outside], [inside], node.eqn, node.scope, node.position)
    return opened(Placed(inner.outputs[node.outputs.index(here.value)], here.axes))


def plain(here: Placed) -> Placed:
    """Likewise, and before any casts between floats."""
    here = opened(here)
    while here.made_by == "convert_element_type" and here.node.inputs[0].is_float:
        if not here.value.is_float:
            break
        here = opened(here.operands[0])
    return here


def softmax_of(weights: Placed, keys: Axis) -> Exponentials | None:
    """What ``weights`` is the softmax of, if its last step is a softmax's."""
    if weights.made_by == "exp":
        return _from_logarithms(plain(weights.operands[0]), keys)
    for numerator, total in _quotients(weights):
        if is_sum_of(total, numerator, keys):
            return _exponentials_of(numerator, keys)
    return None


def _exponentials_of(here: Placed, keys: Axis) -> Exponentials | None:
    here = plain(here)
    return unshifted(here.operands[0], keys) if here.made_by == "exp" else None


def is_sum_of(total: Placed, terms: Placed, keys: Axis) -> bool:
    summed = _reduced(total, "reduce_sum", keys)
    return summed is not None and (_same(summed, terms) or _leaves_out_zeros(summed, terms, keys))


def _quotients(here: Placed) -> list[tuple[Placed, Placed]]:
    """The ways to read it as a numerator and a denominator."""
    if here.made_by not in ("div", "mul"):
        return []
    first, second = here.operands
    if here.made_by == "div":
        return [(first, second)]
    pairs = (first, _reciprocal_of(plain(second))), (second, _reciprocal_of(plain(first)))
    return [(numerator, denominator) for numerator, denominator in pairs if denominator]


def _reciprocal_of(here: Placed) -> Placed | None:
    if here.made_by == "integer_pow" and here.node.params["y"] == -1:
        return here.operands[0]
    return here.operands[1] if here.made_by == "div" and _is(here.operands[0], 1) else None


def _is(here: Placed, number: float) -> bool:
    choice = choice_of(here)
    return choice is not None and choice.constant == number


def _reduced(here: Placed, name: str, keys: Axis) -> Placed | None:
    """The operand, if this is that reduction over the keys."""
    here = plain(here)
    if here.made_by != name:
        return None
    (operand,), reduced = here.node.inputs, sorted(here.node.params["axes"])
    if (over := regrouped(keys, [operand.shape[axis] for axis in reduced])) is None:
        return None
    gone, kept = iter(over), iter(here.axes)
    return Placed(
        operand, tuple(next(gone if a in reduced else kept) for a in range(len(operand.shape)))
    )


def _same(first: Placed, second: Placed, depth: int = _DEEPEST_COMPARISON) -> bool:
    """Whether they are one array, or are computed alike from the same ones."""
    first, second = plain(first), plain(second)
    if first.value.constant is not None:
        return first.value.constant == second.value.constant
    if first.value is second.value:
        return list(map(finest, first.axes)) == list(map(finest, second.axes))
    if not depth or first.made_by != second.made_by:
        return False
    if first.made_by == "reduce_max":
        is_alike = first.node.params["axes"] == second.node.params["axes"]
        return (
            is_alike
            and first.node.inputs == second.node.inputs
            and list(map(finest, first.axes)) == list(map(finest, second.axes))
        )
    return first.made_by in _COMPARED and all(
        _same(*pair, depth - 1) for pair in zip(first.operands, second.operands, strict=False)
    )


def _leaves_out_zeros(summed: Placed, terms: Placed, keys: Axis) -> bool:
    """``softmax(where=...)`` sums only the exponentials of the scores that are not ``-inf``."""
    summed, exponentials = plain(summed), _exponentials_of(terms, keys)
    if summed.made_by != "select_n" or exponentials is None:
        return False
    scores = plain(exponentials.scores)
    if scores.made_by != "select_n" or not len(summed.operands) == len(scores.operands) == 3:
        return False
    (condition, zero, kept), (other_condition, fill, _) = summed.operands, scores.operands
    return (
        _is(zero, 0)
        and _is(fill, -math.inf)
        and _same(condition, other_condition)
        and _same(kept, terms)
    )


def _without_stop(here: Placed) -> Placed:
    """A row's shift has no effect, so neither has its gradient."""
    here = plain(here)
    return plain(here.operands[0]) if here.made_by == "stop_gradient" else here


def _is_maximum_of(shift: Placed, scores: Placed, keys: Axis) -> bool:
    shift = _without_stop(shift)
    if shift.made_by == "max" and _is(shift.operands[0], -math.inf):
        shift = shift.operands[1]
    operand = _reduced(shift, "reduce_max", keys)
    return operand is not None and _same(_without_stop(operand), scores)


def unshifted(scores: Placed, keys: Axis) -> Exponentials:
    here = plain(scores)
    if here.made_by == "sub" and _is_maximum_of(here.operands[1], here.operands[0], keys):
        return Exponentials(unshifted(here.operands[0], keys).scores, is_shifted=True)
    return Exponentials(scores, is_shifted=False)


def _from_logarithms(logarithms: Placed, keys: Axis) -> Exponentials | None:
    """For ``scores - logsumexp(scores)``, with the shift inside the sum or before both."""
    if logarithms.made_by != "sub":
        return None
    scores, total = logarithms.operands
    total, shift = plain(total), None
    if total.made_by == "add":
        total, shift = sorted(map(plain, total.operands), key=lambda term: term.made_by != "log")
    if total.made_by != "log":
        return None
    total = plain(total.operands[0])
    terms = _reduced(total.operands[0] if total.made_by == "abs" else total, "reduce_sum", keys)
    if terms is None or (terms := plain(terms)).made_by != "exp":
        return None
    exponent = plain(terms.operands[0])
    if shift is None:
        return unshifted(scores, keys) if _same(exponent, scores) else None
    is_shift = exponent.made_by == "sub" and set(shift.factors).isdisjoint(finest(keys))
    if is_shift and all(map(_same, exponent.operands, (scores, shift))):
        return Exponentials(unshifted(scores, keys).scores, is_shifted=True, absorbs_the_sum=True)
    return None
