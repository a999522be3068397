"""What a rule answers with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_mkl.core import compat
from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined, is_ruled_out


@dataclass(frozen=True)
class Step:
    """One of our ops, as a replacement binds it."""

    op: Op
    operands: Sequence[Shaped]
    params: Mapping[str, Any]


@dataclass(frozen=True)
class Replacement:
    """Takes an equation's operands and gives the list of its results, through our ops.

    It can be traced, differentiated and mapped.
    """

    function: Callable[..., jax.Array]
    op: Op  # The op that gives the result.

    def __call__(self, *operands: Any) -> list[jax.Array]:
        result = self.function(*operands)
        weak = all(jax.typeof(operand).weak_type for operand in operands)
        return [compat.weakly_typed(result) if weak else result]


def replace_with(
    function: Callable[..., jax.Array], steps: Sequence[Step], backend: Backend
) -> Replacement | Declined:
    """``function``, if each of the ``steps`` that it takes can be a custom call."""
    for step in steps:
        route = step.op.choose(*step.operands, backend=backend, **step.params)
        if isinstance(route, Declined) and is_ruled_out(route):
            return route
    return Replacement(function, steps[-1].op)
