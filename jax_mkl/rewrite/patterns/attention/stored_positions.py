"""The positions that ``jax.nn.dot_product_attention`` compares for its ``local_window_size``.

It stores them as constants, which a program has as inputs like any other. So they are known by the
function of JAX's that reads them, once a small trace has shown what that function reads.
"""

import functools
from typing import Any

import jax
import numpy as np

from jax_mkl.core import compat
from jax_mkl.core.compat import custom_rules
from jax_mkl.rewrite.graph import Graph, Value


def counts_from_zero(value: Value) -> bool:
    return _is_read_for_a_window(value) and _are_all_positions()


def _is_read_for_a_window(value: Value) -> bool:
    views = (user for user in value.users if user.name == "broadcast_in_dim")
    return (
        len(value.shape) == 1
        and value.producer is None
        and any(custom_rules.is_traced_in(view.eqn, "_get_window_mask") for view in views)
    )


@functools.cache
def _are_all_positions() -> bool:
    def attend(query: jax.Array, key: jax.Array, *others: jax.Array) -> list[Any]:
        y = jax.nn.dot_product_attention(query, key, key, local_window_size=(1, 1))
        # These must not inherit that function's traceback from one of JAX's caches.
        return [y, others[0][..., None], others[1][..., None, :]]

    avals = [jax.core.ShapedArray((1, length, 1, 2), np.float32) for length in (3, 5)]
    avals += [
        jax.core.ShapedArray((length,), jax.dtypes.canonicalize_dtype(int)) for length in (3, 5)
    ]
    jaxpr, consts = compat.trace(attend, avals)
    arrays = dict(zip(inputs := Graph(jaxpr).inputs, consts, strict=False))
    return all(
        isinstance(array := arrays.get(value), np.ndarray | jax.Array)
        and not isinstance(array, jax.core.Tracer)
        and np.array_equal(array, np.arange(*value.shape))
        for value in filter(_is_read_for_a_window, inputs)
    )
