"""Following axes through reshapes, which split and merge them.

Each axis of an array is a list of factors, from the slowest to the fastest. Two arrays that have
the same factor are indexed alike along it, in whatever shapes the program holds them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_mkl.core import sharding
from jax_mkl.rewrite.graph import IDENTITIES, Node, Order, Value
from jax_mkl.rewrite.layouts import Environment, is_sharded, long_axes, permuted


@dataclass(eq=False)
class Factor:
    """Never of size 1. It is given two ``parts`` when some reshape is found to split it."""

    size: Any
    parts: tuple["Factor", ...] = ()


Axis = tuple[Factor, ...]


def finest(*axes: Iterable[Factor]) -> Axis:
    """The factors of these axes, as far as they have been split."""
    each = (finest(factor.parts) or (factor,) for factor in chain(*axes))
    return tuple(chain(*each))


def size_of(axis: Iterable[Factor]) -> Any:
    return math.prod(factor.size for factor in axis)


def new_axis(size: Any) -> Axis:
    return () if size == 1 else (Factor(size),)


def regrouped(factors: Iterable[Factor], shape: Sequence[Any]) -> tuple[Axis, ...] | None:
    """The axes of a reshape, unless it mixes factors, as that of (2, 3) to (3, 2) does."""
    rest, axes = list(finest(factors)), []
    for size in shape:
        axis = []
        while size != 1:
            if not rest:
                return None
            factor = rest.pop(0)
            if size % factor.size != 0:
                if factor.size % size != 0:
                    return None
                factor.parts = Factor(size), Factor(factor.size // size)
                factor, rest = factor.parts[0], [factor.parts[1], *rest]
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return None if rest else tuple(axes)


@dataclass(frozen=True, eq=False)
class Placed:
    """A value, with the factors of each of its axes."""

    value: Value
    axes: tuple[Axis, ...]

    @property
    def factors(self) -> Axis:
        return finest(*self.axes)

    @property
    def made_by(self) -> str | None:
        return self.value.producer.name if self.value.producer else None

    @property
    def node(self) -> Node:
        assert self.value.producer is not None
        return self.value.producer

    @property
    def operands(self) -> list["Placed"]:
        """Of the elementwise op that makes it."""
        return list(map(self.beside, self.node.inputs))

    def beside(self, value: Value) -> "Placed":
        """Another operand, or the result, of an elementwise op."""
        return Placed(
            value, tuple(() if n == 1 else self.axes[a] for a, n in enumerate(value.shape))
        )

    def in_memory(self) -> Axis:
        """Its factors in the order in which they will probably be held."""
        return finest(*permuted(self.axes, long_axes(self.value.shape, self.value.order)))

    def splits(self) -> dict[Axis, Any]:
        """Its axes that an explicit mesh splits, each with the mesh's axes."""
        if not is_sharded(self.value):
            return {}
        pairs = zip(self.axes, sharding.spec_of(self.value.aval), strict=True)
        return {finest(axis): split for axis, split in pairs if split is not None}

    def before_view(self) -> "Placed | None":
        """The array that this one was rearranged or broadcast from, in one step."""
        node = self.value.producer
        if node is None or len(node.inputs) != 1:
            return None
        if (axes := _axes_before(node, self.axes)) is None:
            return None
        before = Placed(node.inputs[0], axes)
        return before if all(len(axis) == 1 for axis in before.splits()) else None

    def source(self) -> "Placed":
        here = self
        while before := here.before_view():
            here = before
        return here

    def past_views(self) -> "Placed":
        """The same elements, further on, as long as nothing else reads them."""
        here = self
        while (node := here.value.sole_user) and (axes := _axes_after(node, here)) is not None:
            after = Placed(node.output, axes)
            if after.splits() != here.splits():
                break
            here = after
        return here

    def take(self, environment: Environment, axes: Sequence[Axis]) -> jax.Array:
        """As an array with these axes, broadcast along the factors that it lacks."""
        order = environment.order_of(self.value)
        held = finest(*permuted(self.axes, long_axes(self.value.shape, order)))
        array = jnp.asarray(environment.take(self.value, order), self.value.dtype)
        return self._rearranged(array, held, axes)

    def take_unbroadcast(self, environment: Environment, axes: Sequence[Axis]) -> jax.Array:
        """Likewise, but an axis of which it has no factor is left of size 1."""
        return self.take(environment, spanned(axes, self.factors))

    def put(self, environment: Environment, array: jax.Array, held: Axis) -> None:
        """``array`` has the factors ``held``. It is transposed only if those interleave axes."""
        order: Order = long_axes(self.value.shape)
        by_place = tuple(sorted(order, key=lambda axis: held.index(finest(self.axes[axis])[0])))
        if finest(*permuted(self.axes, by_place)) == held:
            order = by_place
        array = self._rearranged(array, held, permuted(self.axes, order))
        environment.put_result(self.value, array, order)

    def _rearranged(self, array: jax.Array, held: Axis, axes: Sequence[Axis]) -> jax.Array:
        wanted = finest(*axes)
        if held != wanted:
            present = [factor for factor in wanted if factor in held]
            array = self._reshaped(array, [(factor,) for factor in held])
            array = lax.transpose(array, [held.index(factor) for factor in present])
            sizes = [factor.size for factor in wanted]
            array = lax.broadcast_in_dim(array, sizes, list(map(wanted.index, present)))
        return self._reshaped(array, axes)

    def _reshaped(self, array: jax.Array, axes: Sequence[Axis]) -> jax.Array:
        placement = None
        if splits := self.splits():
            spec = PartitionSpec(*(splits.get(finest(axis)) for axis in axes))
            placement = NamedSharding(self.value.aval.sharding.mesh, spec)
        return lax.reshape(array, tuple(map(size_of, axes)), out_sharding=placement)


def spanned(axes: Sequence[Axis], factors: Iterable[Factor]) -> list[Axis]:
    """``axes``, with nothing in those that have none of ``factors``."""
    present = set(factors)
    return [axis if present.intersection(finest(axis)) else () for axis in axes]


def _is_reshape(node: Node) -> bool:
    return node.name == "squeeze" or (node.name == "reshape" and node.params["dimensions"] is None)


def _axes_before(node: Node, axes: tuple[Axis, ...]) -> tuple[Axis, ...] | None:
    shape = node.inputs[0].shape
    if node.name in IDENTITIES:
        return axes
    if _is_reshape(node):
        return regrouped(chain(*axes), shape)
    if node.name == "transpose":
        return permuted(axes, [*map(list(node.params["permutation"]).index, range(len(shape)))])
    if node.name == "broadcast_in_dim":
        kept = permuted(axes, node.params["broadcast_dimensions"])
        return tuple(() if size == 1 else axis for axis, size in zip(kept, shape, strict=True))
    if node.name == "tile":
        pairs = list(map(regrouped, axes, zip(node.params["reps"], shape, strict=True)))
        return tuple(pair[1] for pair in pairs if pair) if all(pairs) else None
    return None


def _axes_after(node: Node, here: Placed) -> tuple[Axis, ...] | None:
    if node.name == "transpose":
        return permuted(here.axes, node.params["permutation"])
    # A broadcast that adds only unit axes is a reshape. For any other, the factors run out.
    if node.name == "broadcast_in_dim":
        kept = list(node.params["broadcast_dimensions"])
        return regrouped(here.factors, node.output.shape) if kept == sorted(kept) else None
    return regrouped(here.factors, node.output.shape) if _is_reshape(node) else None
