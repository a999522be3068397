"""A mask or a bias in its smallest form, where a program broadcasts it and then computes on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_mkl.core import compat
from jax_mkl.rewrite.layouts import ELEMENTWISE, Environment, is_sharded
from jax_mkl.rewrite.patterns.attention.axes import Axis, Factor, Placed

_DEEPEST = 5


@dataclass(frozen=True)
class Unbroadcast:
    """An array of the program. With ``operands``, it is computed again from those."""

    array: Placed
    operands: tuple["Unbroadcast", ...] = ()

    @property
    def factors(self) -> set[Factor]:
        return {factor for array in self.sources() for factor in array.factors}

    def sources(self) -> Iterator[Placed]:
        if not self.operands:
            yield self.array
        for operand in self.operands:
            yield from operand.sources()

    def take(self, environment: Environment, axes: Sequence[Axis]) -> jax.Array:
        """Each axis is whole, or of size 1."""
        if not self.operands:
            return self.array.take_unbroadcast(environment, axes)
        arrays = jnp.broadcast_arrays(*(each.take(environment, axes) for each in self.operands))
        node = self.array.node
        return jnp.asarray(compat.bind(node.eqn, compat.unify_varying_axes(arrays), node.params)[0])


def unbroadcast(here: Placed, depth: int = _DEEPEST) -> Unbroadcast:
    here = here.source()
    if depth and here.factors and here.made_by in ELEMENTWISE - {"name"}:
        again = Unbroadcast(here, tuple(unbroadcast(each, depth - 1) for each in here.operands))
        if len(again.factors) < len(here.factors) and not is_sharded(here.value):
            return again
    return Unbroadcast(here)
