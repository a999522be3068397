"""Reading an array that holds two numbers as the conditions that choose between them.

That is what a mask is, whether it is boolean, holds 0 and 1, or holds 0 and a very negative number.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_mkl.rewrite.patterns.attention.axes import Placed

_MOST_STEPS = 128
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg eq ne lt le gt ge xor".split()},  # noqa: SIM905
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
    "select_n": lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)],
    **dict.fromkeys(["convert_element_type", "stop_gradient"], lambda number: number),
}
# Integers do these in ways of their own.
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv,
    "pow": operator.pow,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda number: 1 / np.sqrt(number),
}


@dataclass(frozen=True)
class Condition:
    """It passes where a boolean array is ``expected``."""

    array: Placed
    expected: bool = True


Conditions = tuple[Condition, ...]


@dataclass(frozen=True)
class Choice:
    """One number where all of the conditions pass, and another elsewhere."""

    conditions: Conditions
    inside: Any
    outside: Any

    @property
    def constant(self) -> float | None:
        return None if self.conditions else float(self.inside)

    def conditions_for(self, is_inside: bool) -> Conditions | None:
        """None if the other number is not where some conditions all pass."""
        if is_inside:
            return self.conditions
        if len(self.conditions) != 1:
            return None
        return (Condition(self.conditions[0].array, not self.conditions[0].expected),)

    def conditions_unless(self, number: float) -> tuple[Conditions, float] | None:
        """Where it is not ``number``, and what it is there."""
        for is_inside, there, elsewhere in [
            (True, self.inside, self.outside),
            (False, self.outside, self.inside),
        ]:
            if elsewhere == number != there and (conditions := self.conditions_for(is_inside)):
                return conditions, float(there)
        return None


def choice_of(here: Placed) -> Choice | None:
    return _choice(here, iter(range(_MOST_STEPS, 0, -1)))


def conditions_of(predicate: Placed, expected: bool) -> Conditions:
    """Those that all pass just where a boolean array is ``expected``."""
    choice = choice_of(predicate)
    assert choice is not None
    if choice.constant == expected:
        return ()
    conditions = choice.conditions and choice.conditions_for(choice.inside == expected)
    return conditions or (Condition(predicate.source(), expected),)


def _choice(here: Placed, steps: Iterator[int]) -> Choice | None:
    here = here.source()
    value = here.value
    if value.constant is not None:
        number = np.asarray(value.constant).astype(value.dtype)
        return Choice((), number, number)
    name = here.made_by or ""
    function = _ARITHMETIC.get(name) or (_OF_FLOATS.get(name) if value.is_float else None)
    if function and next(steps, 0):
        choices = (_choice(operand, steps) for operand in here.operands)
        known: list[Any] = list(itertools.takewhile(bool, choices))
        if len(known) == len(here.node.inputs) and (
            found := _combined(function, known, value.dtype)
        ):
            return found
    return Choice((Condition(here),), np.True_, np.False_) if value.dtype == np.bool_ else None


def _combined(function: Callable[..., Any], choices: Sequence[Choice], dtype: Any) -> Choice | None:
    """By a truth table, in which one row must stand out from all the others."""
    sides = [(True, False) if choice.conditions else (True,) for choice in choices]
    table = {}
    for row in itertools.product(*sides):
        numbers = (c.inside if side else c.outside for c, side in zip(choices, row, strict=True))
        with np.errstate(all="ignore"):
            table[row] = np.asarray(function(*numbers)).astype(dtype)
    for row, inside in table.items():
        others = [number for other, number in table.items() if other != row]
        if all(number == inside for number in others):
            return Choice((), inside, inside)
        parts: list[Any] = list(map(Choice.conditions_for, choices, row))
        if None not in parts and all(number == others[0] for number in others):
            return Choice(tuple(itertools.chain(*parts)), inside, others[0])
    return None
