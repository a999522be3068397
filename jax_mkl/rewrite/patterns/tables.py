"""Arrays that a program computes from coordinates alone, such as a resize's weights.

XLA evaluates them, with all of its optimisations, since how it rounds decides which pixel is the
nearest and which lies outside the image.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.routing import element_count
from jax_mkl.core.tuning.stopwatch import apart
from jax_mkl.rewrite.graph import IDENTITIES, VIEWS, Node, Value
from jax_mkl.rewrite.layouts import ELEMENTWISE

# Fourier matrices, positional encodings and decays are made with these, and no filter is.
_FOREIGN = {"cos", "exp", "exp2", "log", "pow"}
_CHEAP = (ELEMENTWISE - _FOREIGN) | VIEWS
_CHEAP |= {"iota", "sinpi", "slice", "concatenate", "reduce_sum", "scatter-add"}
_ROUNDINGS = {"floor", "ceil", "round"}
_CUTS = {"select_n", "max", "clamp"}
_MOST_STEPS = 256
_MOST_ELEMENTS = 2**27


@dataclass(frozen=True)
class _Literal:
    data: bytes
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class _Equation:
    primitive: Any
    operands: tuple[int, ...]  # Earlier steps.
    params: tuple[tuple[str, Any], ...]


# The last step gives the array. Equal recipes, from any program, give equal arrays.
Recipe = tuple[_Literal | _Equation, ...]


def is_coordinate(eqn: Any) -> bool:
    """Positions, as opposed to the integers that masks and one-hot matrices are made of."""
    return eqn.primitive.name == "iota" and jnp.issubdtype(eqn.params["dtype"], jnp.floating)


def recipe_of(table: Value) -> Recipe | None:
    """None unless the value is computed from coordinates and literals alone, in a few steps."""
    values, stack = {table}, [table]
    while stack:
        value = stack.pop()
        if value.literal is not None:
            continue
        if not (value.producer and _is_cheap(value.producer)) or len(values) > _MOST_STEPS:
            return None
        stack += set(value.producer.inputs) - values
        values.update(value.producer.inputs)
    if not any(value.producer and is_coordinate(value.producer.eqn) for value in values):
        return None

    steps: list[_Literal | _Equation] = []
    places: dict[Value, int] = {}
    for value in sorted(values, key=lambda value: value.number):
        if (node := value.producer) is None:
            data = np.asarray(value.literal, value.dtype).tobytes()
            steps.append(_Literal(data, value.dtype, value.shape))
        elif node.name in IDENTITIES:
            places[value] = places[node.inputs[0]]
            continue
        else:
            # It is evaluated on one device, whatever the program's mesh.
            params = ((key, None if "sharding" in key else v) for key, v in node.params.items())
            operands = tuple(places[operand] for operand in node.inputs)
            steps.append(_Equation(node.eqn.primitive, operands, tuple(params)))
        places[value] = len(steps) - 1
    return tuple(steps)


def _is_cheap(node: Node) -> bool:
    if node.name not in _CHEAP or any(map(jax.export.is_symbolic_dim, node.output.shape)):
        return False
    return 0 < element_count(node.output.aval) <= _MOST_ELEMENTS


def is_cut_off(recipe: Recipe) -> bool:
    """Whether a step can set whole stretches to zero. Without one, the table is dense."""
    return any(isinstance(step, _Equation) and step.primitive.name in _CUTS for step in recipe)


def rounds_alike_anywhere(recipe: Recipe) -> bool:
    """Not if it adds to a product: XLA fuses the two roundings in some programs only."""
    inexact: set[int] = set()  # The steps that carry a product's rounding.
    for index, step in enumerate(recipe):
        if isinstance(step, _Literal):
            continue
        name, inherits = step.primitive.name, not inexact.isdisjoint(step.operands)
        if inherits and name in ("add", "sub"):
            return False
        truncates = jnp.issubdtype(dict(step.params).get("new_dtype", float), jnp.integer)
        if name in ("mul", "div") or (inherits and not truncates and name not in _ROUNDINGS):
            inexact.add(index)
    return True


@lru_cache(maxsize=256)
def nonzeros(recipe: Recipe, most: int) -> tuple[tuple[np.ndarray, ...], np.ndarray] | None:
    """The entries that are not zero, after their places. None if there are more than ``most``."""

    def program() -> jax.Array:
        arrays: list[Any] = []
        for step in recipe:
            if isinstance(step, _Literal):
                arrays.append(np.frombuffer(step.data, step.dtype).reshape(step.shape))
            else:
                operands = (arrays[index] for index in step.operands)
                arrays.append(step.primitive.bind(*operands, **dict(step.params)))
        return jnp.asarray(arrays[-1])

    def evaluate() -> np.ndarray:
        with jax.enable_x64(True):  # Each step names its own dtype.
            return np.asarray(jax.jit(program)())

    table = apart(evaluate)
    if np.count_nonzero(table) > most:
        return None
    places = np.nonzero(table)
    return places, table[places]
