"""A model as it was when it was frozen, which can be traced again for another shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core import compat
from jax_mkl.rewrite.reachable import Reachable
from jax_mkl.serving.copying import copy_of
from jax_mkl.serving.known import LARGE, own_copy


@dataclass(frozen=True)
class _Slot:
    index: int


def _is_array(item: Any) -> bool:
    kind = type(item)
    if issubclass(kind, np.ndarray):
        return kind is not np.ma.MaskedArray and item.dtype.kind in "biufcV"
    return kind.__name__ in ("ArrayImpl", "PRNGKeyArray") or issubclass(kind, jax.core.Tracer)


class Snapshot:
    """A copy of the model's Python objects that holds none of its large arrays."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton

    @staticmethod
    def take(fn: Callable[..., Any], traces_weights: bool) -> tuple["Snapshot", list[Any]]:
        """Also gives the weights, which are still the user's own arrays."""
        weights: list[Any] = []

        def replace(array: Any) -> Any:
            if isinstance(array, jax.core.Tracer):
                raise TypeError(
                    "freeze: fn holds a traced array, which has no value yet. Call freeze outside "
                    "jit, and the frozen model inside it."
                )
            if isinstance(array, jax.Array) and array.is_deleted():
                return array  # It does no harm unless it is used.
            if traces_weights and array.size >= LARGE and jnp.issubdtype(array.dtype, jnp.inexact):
                weights.append(array)
                return _Slot(len(weights) - 1)
            return np.array(array) if isinstance(array, np.ndarray) else own_copy(array)

        return Snapshot(copy_of(fn, _is_array, replace)), weights

    def with_weights(self, weights: Sequence[Any]) -> Callable[..., Any]:
        """A fresh copy, so that what one call does to its state reaches no other."""
        # Flax lets an object be changed only under the trace that it has noted.
        state = compat.trace_state()

        def is_target(item: Any) -> bool:
            return type(item) in (_Slot, type(state)) or _is_array(item)

        def replace(item: Any) -> Any:
            if isinstance(item, _Slot):
                return weights[item.index]
            if isinstance(item, np.ndarray):
                return np.array(item)
            return state if type(item) is type(state) else item

        function: Callable[..., Any] = copy_of(self._skeleton, is_target, replace)
        return function

    def reachable_arrays(self) -> list[Any]:
        """With those that could not be copied, such as the attributes of a class or a module."""
        found = (item for item, _ in Reachable([self._skeleton]).objects.values())
        arrays = (item for item in found if _is_array(item))
        return [
            array
            for array in arrays
            if isinstance(array, np.ndarray)
            or not (isinstance(array, jax.core.Tracer) or array.is_deleted())
        ]
