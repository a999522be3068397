"""A normal form for arithmetic on an array, its means and its parameters.

However a norm is spelled, in one pass or two, dividing or multiplying, with the scale applied early
or late, it expands to the same polynomial in the atoms below. They are smooth functions of the
input, so equal polynomials have equal derivatives too.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from jax_mkl.rewrite.graph import Value

# An index is a number for (part of) an axis of the input, or a `Named` axis of a collective.
Indices: TypeAlias = frozenset[Hashable]
# For each axis of a value, the indices that it is made of, the slowest first.
Axes: TypeAlias = tuple[tuple[int, ...], ...]
Monomial: TypeAlias = frozenset[tuple["Atom", int]]  # Atoms and their powers.
Polynomial: TypeAlias = dict[Monomial, float]

# Constants such as 1 / count reach us rounded to float32.
_TOLERANCE = 3e-7
_MOST_TERMS = 32


class UnreadableError(Exception):
    """The value is not a polynomial in our atoms."""


@dataclass(frozen=True)
class Named:
    name: Hashable


@dataclass(frozen=True)
class Input:
    """An element of the array that is being normalised."""


@dataclass(frozen=True)
class Parameter:
    """An element of any value that is not looked into."""

    value: Value
    axes: Axes


@dataclass(frozen=True)
class Mean:
    over: Indices
    of: Monomial


@dataclass(frozen=True)
class Spread:
    """The root of ``epsilon`` plus the input's variance, or its mean square if not ``centred``."""

    over: Indices
    centred: bool
    epsilon: float


Atom: TypeAlias = Input | Parameter | Mean | Spread
UNIT: Monomial = frozenset()


def constant(number: float) -> Polynomial:
    if not math.isfinite(number):
        raise UnreadableError
    return {UNIT: number} if number else {}


def power(atom: Atom, exponent: int = 1) -> Polynomial:
    return {frozenset({(atom, exponent)}): 1.0}


def add(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in terms:
        before = total.pop(monomial, 0.0)
        if not math.isclose(before, -coefficient, rel_tol=_TOLERANCE):
            total[monomial] = before + coefficient
    if len(total) > _MOST_TERMS:
        raise UnreadableError
    return total


def subtract(first: Polynomial, second: Polynomial) -> Polynomial:
    return add([*first.items(), *((monomial, -number) for monomial, number in second.items())])


def _product(first: Monomial, second: Monomial) -> Monomial:
    powers = Counter(dict(first))
    powers.update(dict(second))
    return frozenset(item for item in powers.items() if item[1])


def multiply(first: Polynomial, second: Polynomial) -> Polynomial:
    return add((_product(m, n), a * b) for m, a in first.items() for n, b in second.items())


def reciprocal(polynomial: Polynomial) -> Polynomial:
    if len(polynomial) != 1:
        raise UnreadableError
    ((monomial, coefficient),) = polynomial.items()
    return {frozenset((atom, -exponent) for atom, exponent in monomial): 1 / coefficient}


def equal(first: Polynomial, second: Polynomial) -> bool:
    return not subtract(first, second)


def atoms(polynomial: Polynomial) -> set[Atom]:
    return {atom for monomial in polynomial for atom, _ in monomial}


def _varies(atom: Atom, index: Hashable) -> bool:
    if isinstance(atom, Parameter):
        return isinstance(index, Named) or any(index in axis for axis in atom.axes)
    return isinstance(atom, Input) or index not in atom.over


def mean(polynomial: Polynomial, over: Indices) -> Polynomial:
    def of(monomial: Monomial) -> Monomial:
        inside = frozenset(item for item in monomial if any(_varies(item[0], i) for i in over))
        if not inside:
            return monomial
        averaged = Mean(over, inside)
        (atom, exponent), *others = inside
        if isinstance(atom, Mean) and exponent == 1 and not others:
            averaged = Mean(over | atom.over, atom.of)
        return _product(monomial - inside, frozenset({(averaged, 1)}))

    return add((of(monomial), coefficient) for monomial, coefficient in polynomial.items())


def input_mean(over: Indices) -> Polynomial:
    return mean(power(Input()), over)


def second_moment(over: Indices, centred: bool) -> Polynomial:
    square = mean(power(Input(), 2), over)
    return subtract(square, multiply(input_mean(over), input_mean(over))) if centred else square


def as_spread(polynomial: Polynomial) -> Spread:
    """The atom that is the root of ``polynomial``."""
    epsilon = polynomial.get(UNIT, 0.0)
    rest = subtract(polynomial, constant(epsilon))
    for over in {atom.over for atom in atoms(rest) if isinstance(atom, Mean)}:
        for centred in (True, False):
            if epsilon >= 0 and equal(rest, second_moment(over, centred)):
                return Spread(over, centred, epsilon)
    raise UnreadableError


@dataclass(frozen=True)
class Normalized:
    """``(input - mean) / spread * scale + bias``, with no mean if the spread is not centred."""

    spread: Spread
    scale: Polynomial  # In parameters alone, as is the bias.
    bias: Polynomial


def as_normalized(polynomial: Polynomial) -> Normalized | None:
    spreads = [atom for atom in atoms(polynomial) if isinstance(atom, Spread)]
    if len(spreads) != 1:
        return None
    (spread,) = spreads
    lead = frozenset({(Input(), 1), (spread, -1)})
    scale = {monomial - lead: number for monomial, number in polynomial.items() if lead <= monomial}
    centred = subtract(power(Input()), input_mean(spread.over) if spread.centred else {})
    bias = subtract(polynomial, multiply(multiply(centred, power(spread, -1)), scale))
    if scale and all(isinstance(atom, Parameter) for atom in atoms(scale) | atoms(bias)):
        return Normalized(spread, scale, bias)
    return None
