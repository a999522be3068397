"""Recognising an LSTM or a GRU among the carries of a loop."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from jax_mkl.ops.recurrent.recurrence import Cell
from jax_mkl.rewrite.layouts import long_axes
from jax_mkl.rewrite.loops.body import Loop, Varies, depth_of
from jax_mkl.rewrite.loops.places import Place
from jax_mkl.rewrite.loops.reader import (
    Applied,
    Choice,
    Element,
    Product,
    Reader,
    atoms_of,
    frozen,
    negated,
    sole_atom,
    term,
)
from jax_mkl.rewrite.patterns import polynomials as algebra
from jax_mkl.rewrite.patterns.polynomials import Polynomial, UnreadableError


@dataclass(frozen=True)
class Gate:
    """What goes into a gate's activation. Both sums are linear."""

    given: Polynomial  # In what does not depend on a carry.
    hidden: Polynomial  # In products of the hidden state, and perhaps a bias.


@dataclass(frozen=True)
class Mask:
    element: Element
    live: bool  # Its value at the steps that change the state.

    def branches(self, polynomial: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        """If it chooses by this mask, what it is at a live step and at another."""
        choice = sole_atom(polynomial)
        if not (isinstance(choice, Choice) and choice.mask == self.element):
            return None
        if_true, if_false = dict(choice.if_true), dict(choice.if_false)
        return (if_true, if_false) if self.live else (if_false, if_true)


@dataclass(frozen=True)
class State:
    carry: Element
    update: Polynomial
    live_update: Polynomial  # The same, unless there is a mask.
    mask: Mask | None


@dataclass(frozen=True)
class Match:
    cell: Cell
    states: tuple[State, ...]  # The hidden one first.
    gates: tuple[Gate, ...]  # In the op's order.
    reader: Reader

    @property
    def mask(self) -> Mask | None:
        return self.states[0].mask


def find(loop: Loop) -> Iterator[Match]:
    """A cell that reads another cell's result is found once that one is out of the loop."""
    # Reading takes time for each unit, and a large state that no product sums over has many.
    widths = set(map(depth_of, loop.layers(Varies.CARRIED)))
    for carry in loop.carries:
        axes = long_axes(carry.shape) if carry.is_float else ()
        for units in reversed(axes):
            if not jax.export.is_symbolic_dim(carry.shape[units]) and carry.shape[units] in widths:
                batch = tuple(axis for axis in axes if axis != units)
                with suppress(UnreadableError):
                    yield _match(loop, Element(carry, Place(batch, (*range(carry.shape[units]),))))


def _match(loop: Loop, h: Element) -> Match:
    reader = Reader(loop, h.value.dtype)
    hidden = _state(reader, h)
    if len(hidden.live_update) == 1:
        return _lstm(reader, hidden)
    return _gru(reader, hidden)


def _state(reader: Reader, carry: Element) -> State:
    update = reader.read(reader.loop.updates[carry.value], carry.place)
    choice = sole_atom(update)
    if not isinstance(choice, Choice):
        return State(carry, update, update, None)
    kept = frozen(term(carry))
    if kept not in (choice.if_false, choice.if_true):
        raise UnreadableError
    live = choice.if_false == kept
    new = choice.if_true if live else choice.if_false
    return State(carry, update, dict(new), Mask(choice.mask, live))


def _lstm(reader: Reader, hidden: State) -> Match:
    """``h = o * tanh(c)``, where ``c = f * c + i * g``."""
    o, squashed = _one(hidden.live_update, "logistic"), _one(hidden.live_update, "tanh")
    _expect(hidden.live_update, term(o, squashed))
    new = dict(squashed.argument)
    c, g = _one(new, Element), _one(new, "tanh")
    f, i = (_one(_factor_of(new, atom), "logistic") for atom in (c, g))
    _expect(new, algebra.add([*term(f, c).items(), *term(i, g).items()]))
    if c.value not in reader.loop.carries or c.value is hidden.carry.value:
        raise UnreadableError
    if c.value.dtype != hidden.carry.value.dtype:
        raise UnreadableError
    memory = _state(reader, c)
    _expect(memory.live_update, new)
    if memory.mask != hidden.mask or not c.place.covers(c.value):
        raise UnreadableError
    gates = (_gate(reader.loop, hidden.carry, dict(gate.argument)) for gate in (i, f, g, o))
    return Match(Cell.LSTM, (hidden, memory), tuple(gates), reader)


def _gru(reader: Reader, hidden: State) -> Match:
    """``h = (1 - z) * n + z * h``, where ``n = tanh(given + r * hidden)``."""
    loop, h, new = reader.loop, hidden.carry, hidden.live_update
    z, n = _one(new, "logistic"), _one(new, "tanh")
    # A cell whose gate weighs the candidate has 1 - z, which is the sigmoid of the opposite.
    keeps = algebra.equal(new, _blend(z, h, n))
    _expect(new, _blend(z, h, n) if keeps else _blend(z, n, h))
    update = dict(z.argument) if keeps else negated(dict(z.argument))
    candidate = dict(n.argument)
    r = _one(candidate, "logistic")
    reset = _factor_of(candidate, r)
    given = algebra.subtract(candidate, algebra.multiply(term(r), reset))
    bias = _gate(loop, h, reset).given
    if not (_is_given(loop, given) and all(is_bias(loop, atom) for atom in atoms_of(bias))):
        raise UnreadableError
    gates = _gate(loop, h, dict(r.argument)), _gate(loop, h, update), Gate(given, reset)
    return Match(Cell.GRU, (hidden,), gates, reader)


def _blend(gate: Any, if_open: Any, if_shut: Any) -> Polynomial:
    change = algebra.subtract(term(gate, if_open), term(gate, if_shut))
    return algebra.add([*term(if_shut).items(), *change.items()])


def _gate(loop: Loop, h: Element, argument: Polynomial) -> Gate:
    products = [a for a in atoms_of(argument) if isinstance(a, Product) and a.source == h]
    monomials = {monomial for product in products for monomial in term(product)}
    hidden = {monomial: n for monomial, n in argument.items() if monomial in monomials}
    given = algebra.subtract(argument, hidden)
    if not (hidden and _is_given(loop, given)):
        raise UnreadableError
    return Gate(given, hidden)


def _is_given(loop: Loop, polynomial: Polynomial) -> bool:
    sources = (a.source if isinstance(a, Product) else a for a in atoms_of(polynomial))
    return all(sum(power for _, power in monomial) <= 1 for monomial in polynomial) and all(
        isinstance(source, Element) and loop.varies(source.value) is not Varies.CARRIED
        for source in sources
    )


def is_bias(loop: Loop, atom: Any) -> bool:
    """Whether it is the same for all steps and examples."""
    is_fixed = isinstance(atom, Element) and loop.varies(atom.value) is Varies.FIXED
    return is_fixed and all(axis is None for axis in atom.place.batch)


def _one(polynomial: Polynomial, kind: str | type) -> Any:
    """Its only atom of that class, or that applies that function."""
    found = [
        atom
        for atom in atoms_of(polynomial)
        if (atom.function if isinstance(atom, Applied) else type(atom)) == kind
    ]
    if len(found) != 1:
        raise UnreadableError
    return found[0]


def _factor_of(polynomial: Polynomial, atom: Any) -> Polynomial:
    (power,) = term(atom)
    return {monomial - power: n for monomial, n in polynomial.items() if power <= monomial}


def _expect(polynomial: Polynomial, expected: Polynomial) -> None:
    if not algebra.equal(polynomial, expected):
        raise UnreadableError
