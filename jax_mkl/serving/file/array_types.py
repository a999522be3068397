"""Shapes and dtypes as JSON."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mkl.core.compat import exporting
from jax_mkl.core.custom_call import Shaped

_KEY_KINDS = ("threefry2x32", "rbg", "unsafe_rbg")


def encoded(array: Shaped) -> list[Any]:
    """The dtype's name, and then the sizes. A symbolic size is a string."""
    sizes = (str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in array.shape)
    return [array.dtype.name, *sizes]


def as_text(array: Shaped) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def constraints_on(arrays: Iterable[Shaped]) -> list[str]:
    """``jax.export`` does not serialise them."""
    free = [size for array in arrays for size in array.shape if jax.export.is_symbolic_dim(size)]
    constraints = exporting.constraints_of(free[0].scope) if free else []
    if unknown := _variables_in(constraints) - _variables_in(free):
        raise ValueError(
            f"The constraints {constraints} name the sizes {sorted(unknown)}, which no argument has"
        )
    return constraints


def _variables_in(expressions: Sequence[Any]) -> set[str]:
    return set(re.findall(r"\b[^\W\d]\w*\b(?!\s*\()", " ".join(map(str, expressions))))


class Decoder:
    """The symbolic sizes that it gives share one scope."""

    def __init__(self, constraints: Sequence[str]) -> None:
        scope = jax.export.SymbolicScope(tuple(constraints))
        self._parsed = functools.cache(lambda text: jax.export.symbolic_shape(text, scope=scope))

    def __call__(self, entry: Sequence[Any]) -> jax.ShapeDtypeStruct:
        name, *sizes = entry
        return jax.ShapeDtypeStruct(tuple(map(self._size, sizes)), dtype_named(name))

    def _size(self, size: Any) -> Any:
        if isinstance(size, str):
            (size,) = self._parsed(size)
        elif type(size) is not int or size < 0:
            raise ValueError(f"{size!r} is not a size")
        return size


def dtype_named(name: str) -> Any:
    if name.startswith("key<"):
        keys = (jax.eval_shape(functools.partial(jax.random.key, 0, impl=k)) for k in _KEY_KINDS)
        dtype = next((key.dtype for key in keys if key.dtype.name == name), None)
    else:
        dtype = jnp.dtype(name)
    if dtype is None or dtype.name != name or getattr(dtype, "hasobject", False):
        raise ValueError(f"{name!r} is not a dtype that a file can hold")
    return dtype
