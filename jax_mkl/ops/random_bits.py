"""The very bits that JAX's default generator gives, which a dropout mask is made from.

On a CPU, XLA runs the generator's rounds as a loop, with several passes over memory for each turn.
"""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Route

IMPLEMENTATION = "threefry2x32"
_FEWEST_FOR_A_KEY = 32


def _results(keys: Shaped, *, shape: tuple[int, ...]) -> list[Shaped]:
    return [jax.ShapeDtypeStruct((*keys.shape[:-1], *shape), np.uint32)]


def _formula(keys: jax.Array, *, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    def draw(key: jax.Array) -> jax.Array:
        return jax.random.bits(jax.random.wrap_key_data(key, impl=IMPLEMENTATION), shape, np.uint32)

    for _axis in keys.shape[:-1]:
        draw = jax.vmap(draw)
    with jax.threefry_partitionable(True):
        return [draw(keys)]


def _route(keys: Shaped, *, shape: tuple[int, ...]) -> Route:
    call = CustomCall("jax_mkl_threefry", _results(keys, shape=shape), {}, len(keys.shape) - 1)
    is_short = math.prod(shape) < _FEWEST_FOR_A_KEY
    objection = "so few numbers for each key do not fill the vectors" if is_short else None
    return Route(call, call.kernel(keys), objection)


# (the data of keys, as (..., 2)) -> (uint32, as (..., *shape))
random_bits = Op(
    name="random_bits",
    results=_results,
    formula=_formula,
    route=_route,
    batch_axes=lambda keys, shape: len(keys.shape) - 1,
    # XLA lets each device make its own part, along any axis.
    split=lambda *_, **params: partial(_formula, **params),
)
