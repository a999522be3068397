"""The arrays that the recurrence takes, made from the sums that a cell's gates were read as."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mkl.rewrite.graph import Value
from jax_mkl.rewrite.layouts import permuted, reshaped
from jax_mkl.rewrite.loops.body import Varies
from jax_mkl.rewrite.loops.cells import is_bias
from jax_mkl.rewrite.loops.reader import Element, Product
from jax_mkl.rewrite.loops.replay import Replay, in_place_of
from jax_mkl.rewrite.patterns import frozen_weights
from jax_mkl.rewrite.patterns.polynomials import Polynomial

# An atom, or None for the number 1, and its factor.
Term = tuple[Any, float]
# A term or None for each gate.
Row = list[Term | None]


@dataclass(frozen=True)
class Gates:
    """Sequences have the axes (time, *batch, units), or (*batch, time, units)."""

    replay: Replay
    batch: tuple[Any, ...]
    units: int
    dtype: Any
    time_axis: int

    def shape(self, width: int) -> tuple[Any, ...]:
        before, after = self.batch[: self.time_axis], self.batch[self.time_axis :]
        return (*before, self.replay.loop.steps, *after, width)

    def sequence(self, element: Element) -> jax.Array:
        """With unit axes where it is the same throughout."""
        return _columns(self._whole(element), element.place.columns)

    def projected(self, sums: Sequence[Polynomial]) -> jax.Array:
        """All gates side by side. An input that every gate multiplies takes one product."""
        parts, alone = [], []
        for _, rows in _rows(sums, Product, lambda product: product.source):
            if (first := rows[0][0]) and all(map(all, rows)):
                parts.append(self._multiplied(first[0], self._sum(rows, self._matrix)))
            else:  # Weights of zero would spread an infinite input to the other gates.
                alone += [self._side_by_side(row, self._own_product) for row in rows]
        if (bias := self.bias(sums)) is not None:
            parts.append(lax.expand_dims(bias, range(len(self.batch) + 1)))
        if rows := self._elements(sums, are_biases=False):
            alone.append(self._sum(rows, self._whole))
        shape = self.shape(len(sums) * self.units)
        return jnp.broadcast_to(reduce(jnp.add, [*parts, *alone] or [self._zeros(1)]), shape)

    def weights(self, sums: Sequence[Polynomial]) -> jax.Array:
        ((_, rows),) = _rows(sums, Product, lambda _: None)
        return self._sum(rows, self._matrix)

    def bias(self, sums: Sequence[Polynomial]) -> jax.Array | None:
        rows = self._elements(sums, are_biases=True)
        parts = [self._sum(rows, self._vector)] if rows else []
        if any(numbers := [each.get(frozenset(), 0.0) for each in sums]):
            parts.append(jnp.concatenate([jnp.full(self.units, n, self.dtype) for n in numbers]))
        return reduce(jnp.add, parts) if parts else None

    def _elements(self, sums: Sequence[Polynomial], are_biases: bool) -> list[Row]:
        return dict(_rows(sums, Element, partial(is_bias, self.replay.loop))).get(are_biases, [])

    def _whole(self, element: Element) -> jax.Array:
        value, batch = element.value, element.place.batch
        if self.replay.loop.varies(value) is Varies.FIXED:
            stack = jnp.expand_dims(self.replay.fixed(value), 0)
        else:
            (stack,) = self.replay.stacked([value])
        leading = [None if axis is None else axis + 1 for axis in batch]
        leading.insert(self.time_axis, 0)
        return gathered(stack.astype(self.dtype) if value.is_float else stack, leading)

    def _vector(self, element: Element) -> jax.Array:
        return jnp.ravel(self.replay.fixed(element.value)).astype(self.dtype)

    def _matrix(self, product: Product) -> jax.Array:
        weights = self.replay.fixed(product.weights).astype(self.dtype)
        kept = [axis for axis in range(weights.ndim) if axis not in product.summed]
        shape = [math.prod(permuted(weights.shape, axes)) for axes in (product.summed, kept)]
        return reshaped(lax.transpose(weights, (*product.summed, *kept)), shape)

    def _own_product(self, product: Product) -> jax.Array:
        return self._multiplied(product, self._matrix(product))

    def _multiplied(self, product: Product, matrix: jax.Array) -> jax.Array:
        x, node = self.sequence(product.source), product.node
        with in_place_of(node), frozen_weights.on_the_right(node.eqn):
            return jnp.tensordot(x, matrix, 1, precision=node.params["precision"])

    def _sum(self, rows: Sequence[Row], whole: Callable[[Any], jax.Array]) -> jax.Array:
        return reduce(jnp.add, [self._side_by_side(row, whole) for row in rows])

    def _side_by_side(self, row: Row, whole: Callable[[Any], jax.Array]) -> jax.Array:
        """Neighbours that lie in one array are cut out together, which often leaves it as it is."""
        parts = []
        for _, group in groupby(row, lambda term: term and (_array_of(term[0]), term[1])):
            terms = list(group)
            if terms[0] is None:
                parts.append(self._zeros(len(terms) * self.units))
                continue
            columns = [column for term in terms if term for column in _columns_of(term[0])]
            part = _columns(whole(terms[0][0]), columns)
            parts.append(part if terms[0][1] == 1 else part * terms[0][1])
        leading = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return jnp.concatenate([jnp.broadcast_to(p, (*leading, p.shape[-1])) for p in parts], -1)

    def _zeros(self, width: int) -> jax.Array:
        return jnp.zeros(width, self.dtype)


def gathered(array: Any, leading: Sequence[int | None]) -> jax.Array:
    """With those axes first, a unit axis for each None, and all the others as one."""
    first = [axis for axis in leading if axis is not None]
    others = [axis for axis in range(array.ndim) if axis not in first]
    sizes = [1 if axis is None else array.shape[axis] for axis in leading]
    width = math.prod(permuted(array.shape, others))
    return reshaped(lax.transpose(array, (*first, *others)), (*sizes, width))


def scattered(array: Any, leading: Sequence[Any], shape: Sequence[Any]) -> jax.Array:
    """The inverse of ``gathered``, for an array of that shape."""
    order = [*leading, *(axis for axis in range(len(shape)) if axis not in leading)]
    return lax.transpose(reshaped(array, permuted(shape, order)), np.argsort(order).tolist())


def _rows(
    sums: Sequence[Polynomial], kind: type, key: Callable[[Any], Hashable]
) -> Iterator[tuple[Any, list[Row]]]:
    """The terms of one kind, grouped by ``key``, in an order that is the same in every process."""
    groups: dict[Hashable, list[list[Term]]] = {}
    for gate, polynomial in enumerate(sums):
        terms: list[Term] = [(a, n) for monomial, n in polynomial.items() for a, _ in monomial]
        terms.sort(key=lambda term: (_value_of(term[0]).number, _columns_of(term[0])))
        for term in terms:
            if isinstance(term[0], kind):
                groups.setdefault(key(term[0]), [[] for _ in sums])[gate].append(term)
    for name, gates in groups.items():
        count = max(map(len, gates))
        yield name, [[each[n] if n < len(each) else None for each in gates] for n in range(count)]


def _value_of(atom: Element | Product) -> Value:
    return atom.weights if isinstance(atom, Product) else atom.value


def _array_of(atom: Element | Product) -> Hashable:
    return _value_of(atom), atom.summed if isinstance(atom, Product) else atom.place.batch


def _columns_of(atom: Element | Product) -> tuple[int, ...]:
    return atom.columns if isinstance(atom, Product) else atom.place.columns


def _columns(array: jax.Array, columns: Sequence[int]) -> jax.Array:
    """Cut in runs where that is possible, since XLA gathers slowly."""
    if list(columns) == list(range(array.shape[-1])):
        return array
    step = max(1, columns[1] - columns[0]) if len(columns) > 1 else 1
    runs = np.split(np.asarray(columns), np.flatnonzero(np.diff(columns) != step) + 1)
    if len(runs) > 8:
        return array[..., np.asarray(columns)]
    cuts = (lax.slice_in_dim(array, int(run[0]), int(run[-1]) + 1, step, -1) for run in runs)
    return jnp.concatenate(list(cuts), -1)
