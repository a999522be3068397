"""Small arrays that become constants of the compiled program.

JAX may make a hidden argument of any array that a function closes over. Each argument costs every
call some microseconds, and a model has a bias or a scale for each layer.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir


@dataclass(frozen=True, eq=False)
class _Contents:
    """A primitive's parameter must be hashable, which an array is not."""

    array: np.ndarray = field(repr=False)


_constant_p = Primitive("jax_mkl_constant")
_constant_p.def_impl(lambda contents: jnp.asarray(contents.array))
_constant_p.def_abstract_eval(
    lambda contents: jax.core.ShapedArray(contents.array.shape, contents.array.dtype)
)
mlir.register_lowering(_constant_p, lambda _, contents: [mlir.ir_constant(contents.array)])


def embedded(array: Any) -> Any:
    """The same values. NumPy has no weak types and no PRNG keys, so these are left to JAX."""
    aval = jax.typeof(array)
    if aval.weak_type or not aval.shape or jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return array
    return _constant_p.bind(contents=_Contents(np.asarray(array, aval.dtype)))
