"""The rules for stock window reductions and their derivatives."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jax_mkl.core.activation import Activation
from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined
from jax_mkl.ops.pool.geometry import Reduction
from jax_mkl.ops.pool.primitives import (
    avg_pool_op,
    max_pool_backward_op,
    max_pool_gather_op,
    max_pool_op,
)
from jax_mkl.rewrite.rules.replacement import Replacement, Step, replace_with
from jax_mkl.rewrite.rules.window import Pooling, as_pooling

_SELECTED_BY = {lax.ge_p: Reduction.MAX, lax.le_p: Reduction.MIN}


def _forward(pooling: Pooling, x: Shaped, reduction: Reduction, workspace: bool) -> Step:
    operands = [pooling.input_type(x.dtype)]
    params = {"at": pooling.at, "reduction": reduction, "clamp": Activation()}
    if reduction == Reduction.SUM:
        return Step(avg_pool_op, operands, params)
    return Step(max_pool_op, operands, {**params, "workspace": workspace})


def reduce_window(
    reduction: Reduction,
    x: Shaped,
    *,
    backend: Backend,
    partitioned: bool = False,
    differentiated: bool = False,
    **window: Any,
) -> Replacement | Declined:
    """The sum that follows a ``pad`` in an average's gradient is a sum like any other."""
    if reduction == Reduction.SUM and not jnp.issubdtype(x.dtype, jnp.floating):
        # Our kernels saturate where lax wraps round.
        return Declined(f"there is no kernel for sums of {x.dtype}")
    pooling = as_pooling(x, **window)
    if isinstance(pooling, Declined):
        return pooling
    step = _forward(pooling, x, reduction, workspace=differentiated)

    def pool(x: jax.Array) -> jax.Array:
        return pooling.restore(step.op(pooling.prepare(x), backend=backend, **step.params)[0])

    return replace_with(pool, [step], backend, partitioned)


def _by_workspace(
    op: Op,
    values: Shaped,
    x: Shaped,
    *,
    select_prim: Primitive,
    backend: Backend,
    partitioned: bool = False,
    differentiated: bool = False,
    **window: Any,
) -> Replacement | Declined:
    """Move ``values`` to or from the places of ``x``'s maxima or minima."""
    if select_prim not in _SELECTED_BY:
        return Declined(f"it selects by {select_prim}")
    pooling = as_pooling(x, **window)
    if isinstance(pooling, Declined):
        return pooling
    forward = _forward(pooling, x, _SELECTED_BY[select_prim], workspace=True)
    values_type = pooling.input_type if op is max_pool_gather_op else pooling.output_type
    operands = [values_type(values.dtype), pooling.output_type(pooling.at.workspace_dtype)]

    def move(values: jax.Array, x: jax.Array) -> jax.Array:
        x = pooling.prepare(lax.stop_gradient(x))
        _, workspace = forward.op(x, backend=backend, **forward.params)
        (moved,) = op(pooling.prepare(values), workspace, at=pooling.at, backend=backend)
        return pooling.restore(moved)

    steps = [forward, Step(op, operands, {"at": pooling.at})]
    return replace_with(move, steps, backend, partitioned)


select_and_scatter_add = partial(_by_workspace, max_pool_backward_op)
select_and_gather_add = partial(_by_workspace, max_pool_gather_op)
