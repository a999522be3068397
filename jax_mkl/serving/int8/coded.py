"""An activation in bytes, with a record of the NaNs that bytes cannot hold."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mkl.core.routing import element_count
from jax_mkl.ops.int8.between import Coding

# A pass over fewer elements costs no more than a loop that is never entered.
_FEW = 2**14


class Coded(NamedTuple):
    array: jax.Array
    coding: Coding
    # Which examples were computed from NaN or an infinity. It has the first axes of `array`.
    spoiled: jax.Array


def example_axes(leading: Sequence[Any]) -> int:
    """How many of a layer's leading axes tell its examples apart."""
    return max((axis + 1 for axis, size in enumerate(leading) if size != 1), default=0)


def spoiled_among(operands: Iterable[Coded | jax.Array], axes: int) -> jax.Array:
    """Which examples are spoiled in any operand. They lie along the first ``axes`` axes."""

    def of(operand: Coded | jax.Array) -> jax.Array:
        if isinstance(operand, Coded):
            return operand.spoiled.any(tuple(range(axes, operand.spoiled.ndim)))
        # XLA sums much faster than it reduces booleans.
        return ~jnp.isfinite(operand.sum(tuple(range(axes, operand.ndim))))

    flags = list(map(of, operands))
    rank = max(each.ndim for each in flags)
    return reduce(jnp.logical_or, (_with_rank(each, rank) for each in flags))


def with_nans(y: jax.Array, spoiled: jax.Array) -> jax.Array:
    def filled(y: jax.Array) -> jax.Array:
        return jnp.where(_with_rank(spoiled, y.ndim), np.float32(np.nan), y)

    if element_count(y) < _FEW:
        return filled(y)
    # Unlike a branch, a loop leaves its array where it is.
    start = spoiled.any(), y
    return lax.while_loop(lambda s: s[0], lambda s: (jnp.zeros_like(s[0]), filled(s[1])), start)[1]


def _with_rank(flags: jax.Array, rank: int) -> jax.Array:
    return jnp.expand_dims(flags, range(flags.ndim, rank))
