"""Reading a cell's values as polynomials in its gates, its states and its products.

However a cell orders, joins or splits its weights, and however it spells its blend, it expands to
the same polynomial.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_mkl.core.sharding import spec_of
from jax_mkl.rewrite.graph import Node, Value, names_an_algorithm
from jax_mkl.rewrite.layouts import is_sharded, permuted
from jax_mkl.rewrite.loops import places
from jax_mkl.rewrite.loops.body import Loop, Varies
from jax_mkl.rewrite.loops.places import MOVES, Place
from jax_mkl.rewrite.patterns import polynomials as algebra
from jax_mkl.rewrite.patterns.polynomials import Monomial, Polynomial, UnreadableError

Frozen = frozenset[tuple[Monomial, float]]

# No cell has a longer chain of equations, and a much longer one would exhaust Python's stack.
_DEEPEST = 48


@dataclass(frozen=True)
class Element:
    """Of a carry, or of a value that does not depend on one and is not looked into."""

    value: Value
    place: Place


@dataclass(frozen=True)
class Product:
    """Some columns of a source times fixed weights."""

    source: Element  # Its columns are those that are summed over.
    weights: Value
    summed: tuple[int, ...]  # The axes of the weights.
    columns: tuple[int, ...]
    node: Node


@dataclass(frozen=True)
class Applied:
    function: str
    argument: Frozen


@dataclass(frozen=True)
class Choice:
    mask: Element
    if_false: Frozen
    if_true: Frozen


def term(*atoms: Any) -> Polynomial:
    """The product of the atoms."""
    product = algebra.constant(1)
    for atom in atoms:
        product = algebra.multiply(product, algebra.power(atom))
    return product


def atoms_of(polynomial: Polynomial) -> list[Any]:
    return list(algebra.atoms(polynomial))


def sole_atom(polynomial: Polynomial) -> Any:
    """The atom that the polynomial is, or None."""
    atoms = atoms_of(polynomial)
    return atoms[0] if len(atoms) == 1 and polynomial == term(*atoms) else None


def negated(polynomial: Polynomial) -> Polynomial:
    return algebra.subtract({}, polynomial)


def frozen(polynomial: Polynomial) -> Frozen:
    return frozenset(polynomial.items())


class Reader:
    """``stop_gradient``, custom derivatives and most casts are not read, among all else."""

    def __init__(self, loop: Loop, dtype: Any) -> None:
        self.loop = loop
        # Mixed precision keeps the state in float32, and computes the gates in bfloat16.
        products = {node.output.dtype for node in loop.layers(Varies.CARRIED)}
        self.dtypes = {dtype} | (
            products & {np.dtype(jnp.bfloat16)} if dtype == np.float32 else set()
        )
        self.known: dict[tuple[Value, Place], Polynomial] = {}
        self._depth = 0

    def read(self, value: Value, place: Place) -> Polynomial:
        if (value, place) not in self.known:
            if value.dtype not in self.dtypes or self._depth == _DEEPEST:
                raise UnreadableError
            self._depth += 1
            try:
                self.known[value, place] = self._read(value, place)
            finally:
                self._depth -= 1
        return self.known[value, place]

    def _read(self, value: Value, place: Place) -> Polynomial:
        if value.constant is not None:
            return algebra.constant(value.constant)
        if (node := value.producer) is None:
            return term(Element(value, place))
        if self.loop.varies(value) is Varies.CARRIED:
            return self._computed(node, value, place)
        try:
            return self._linear(node, value, place)
        except UnreadableError:
            return term(Element(value, place))

    def _operand(self, node: Node, index: int, place: Place) -> Polynomial:
        operand = node.inputs[index]
        return self.read(operand, places.broadcast_from(operand, node.output, place))

    def _linear(self, node: Node, value: Value, place: Place) -> Polynomial:
        if node.name in MOVES:
            return self.read(node.inputs[0], places.before_move(value, place))
        if node.name == "dot_general":
            return term(self._product(node, place))
        if node.name == "convert_element_type" and node.inputs[0].dtype == value.dtype:
            return self._operand(node, 0, place)
        if node.name == "neg":
            return negated(self._operand(node, 0, place))
        if node.name in ("add", "sub"):
            first, second = (self._operand(node, index, place) for index in (0, 1))
            return algebra.subtract(first, second if node.name == "sub" else negated(second))
        raise UnreadableError

    def _computed(self, node: Node, value: Value, place: Place) -> Polynomial:
        if node.name in ("logistic", "tanh", "exp"):
            return term(Applied(node.name, frozen(self._operand(node, 0, place))))
        if node.name == "convert_element_type":
            return self._operand(node, 0, place)
        if node.name == "select_n" and len(node.inputs) == 3:
            branches = [frozen(self._operand(node, index, place)) for index in (1, 2)]
            mask = node.inputs[0]
            return term(self._choice(mask, places.broadcast_from(mask, value, place), *branches))
        if node.name not in ("mul", "div"):
            return self._linear(node, value, place)
        first, second = (self._operand(node, index, place) for index in (0, 1))
        if not (first and second):
            raise UnreadableError  # Zero times an infinity is not zero.
        return algebra.multiply(first, second if node.name == "mul" else _sigmoid_of(second))

    def _choice(self, mask: Value, place: Place, if_false: Frozen, if_true: Frozen) -> Choice:
        node = mask.producer
        if mask.dtype != bool or self.loop.varies(mask) is Varies.CARRIED:
            raise UnreadableError
        if node and node.name == "not":
            return self._choice(node.inputs[0], place, if_true, if_false)
        if node and node.name in MOVES:
            return self._choice(node.inputs[0], places.before_move(mask, place), if_false, if_true)
        if len(set(place.columns)) != 1:
            raise UnreadableError  # It chooses unit by unit, as zoneout does.
        return Choice(Element(mask, Place(place.batch, place.columns[:1])), if_false, if_true)

    def _product(self, node: Node, place: Place) -> Product:
        (summed, batch), index = node.params["dimension_numbers"], self.loop.weights_of(node)
        is_named = names_an_algorithm(node.params["precision"])
        if index is None or batch[0] or is_named or {v.dtype for v in node.inputs} - self.dtypes:
            raise UnreadableError
        weights, source = node.inputs[index], node.inputs[1 - index]
        # The result has the left operand's other axes, and then the right one's.
        first = 0 if index else len(weights.shape) - len(summed[index])
        kept = [axis for axis in range(len(source.shape)) if axis not in summed[1 - index]]
        own = {first + n: axis for n, axis in enumerate(kept) if source.shape[axis] != 1}
        if set(own) != set(place.batch) - {None}:
            raise UnreadableError
        axes = tuple(None if axis is None else own[axis] for axis in place.batch)
        width = math.prod(Place(axes, ()).one_example(source))
        element = Element(source, Place(axes, tuple(range(width))))
        if self.loop.varies(source) is Varies.CARRIED:
            element = sole_atom(self.read(source, element.place))
            if not isinstance(element, Element):
                raise UnreadableError
        elif is_sharded(weights) or any(permuted(spec_of(source.aval), summed[1 - index])):
            raise UnreadableError  # Only its own equation says how the result is split.
        pairs = sorted(zip(summed[1 - index], summed[index], strict=True))
        return Product(element, weights, tuple(int(a) for _, a in pairs), place.columns, node)


def _sigmoid_of(divisor: Polynomial) -> Polynomial:
    """``1 / divisor``, where that is a sigmoid spelled out."""
    atom = sole_atom(algebra.subtract(divisor, algebra.constant(1)))
    if not (isinstance(atom, Applied) and atom.function == "exp"):
        raise UnreadableError
    return term(Applied("logistic", frozen(negated(dict(atom.argument)))))
