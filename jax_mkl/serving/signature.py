"""What a program is compiled for: the structure of a call, and the types of its arrays."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_NUMBERS = (int, float, complex)


class ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    dtype: Any
    weak_type: bool


class Static(NamedTuple):
    kind: type  # So that True is not 1.
    value: Any


class Signature(NamedTuple):
    structure: Any  # Of `(args, kwargs)`.
    leaves: tuple[ArrayType | Static, ...]

    @property
    def avals(self) -> list[jax.core.ShapedArray]:
        return [
            jax.core.ShapedArray(leaf.shape, leaf.dtype, weak_type=leaf.weak_type)
            for leaf in self.leaves
            if isinstance(leaf, ArrayType)
        ]

    def call_with(self, arrays: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        each = iter(arrays)
        leaves = (leaf.value if isinstance(leaf, Static) else next(each) for leaf in self.leaves)
        args, kwargs = self.structure.unflatten(leaves)
        return args, kwargs


def as_structs(avals: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]


def split_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Signature, list[Any]]:
    """Arrays and numbers are traced, as under ``jit``. Booleans and all else are static."""
    leaves, structure = jax.tree.flatten((tuple(args), kwargs))
    arrays: list[Any] = []
    types: list[ArrayType | Static] = []
    for leaf in leaves:
        if type(leaf) in _NUMBERS or (isinstance(leaf, _ARRAYS) and type(leaf) is not np.str_):
            aval = jax.typeof(leaf)
            arrays.append(leaf)
            types.append(ArrayType(aval.shape, aval.dtype, aval.weak_type))
        else:
            types.append(Static(type(leaf), leaf))
    return Signature(structure, tuple(types)), arrays


def quick_key(args: Sequence[Any]) -> Hashable | None:
    """For a call of bare arrays, what decides its signature. It is much cheaper to find.

    A model's weights push the interpreter out of the caches, so that ``split_call`` would take a
    tenth of a millisecond.
    """
    key: list[Any] = [jax.enable_x64.value]
    for arg in args:
        if type(arg) is np.ndarray:
            key.append((arg.shape, arg.dtype))
        elif isinstance(arg, jax.Array):
            key.append((arg.shape, arg.dtype, getattr(arg, "weak_type", False)))
        else:
            return None
    return tuple(key)
