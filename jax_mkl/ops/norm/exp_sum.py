"""The sum of each row's exponentials, which is the heavy part of a cross-entropy.

JAX's own derivative keeps every exponential. This one keeps only the rows themselves.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped, like
from jax_mkl.core.derivatives import lax_derived_op
from jax_mkl.core.routing import Declined, Route, dtype_refusal, tangent_route
from jax_mkl.ops.norm import thresholds
from jax_mkl.ops.norm.rows import Rows

_SHORTEST_ROW = 16
_FEWEST_ELEMENTS = 8192


def _sums(x: jax.Array, shift: jax.Array) -> list[jax.Array]:
    return [jnp.exp(x - shift).sum(-1, keepdims=True)]


def _tangents(dx: jax.Array, x: jax.Array, shift: jax.Array) -> list[jax.Array]:
    return [(dx * jnp.exp(x - shift)).sum(-1, keepdims=True)]


def _gradients(x: jax.Array, shift: jax.Array, d_sum: jax.Array) -> list[jax.Array]:
    return [d_sum * jnp.exp(x - shift)]


def _like_shift(*operands: Shaped) -> list[Shaped]:
    return [like(operands[-1])]


def _like_rows(x: Shaped, *_: Shaped) -> list[Shaped]:
    return [like(x)]


def _batch_axes(x: Shaped, *_: Shaped) -> int:
    return len(x.shape) - 1


def _route(target: str, results: Any, *operands: Shaped) -> Route | Declined:
    x = operands[0]
    if refusal := dtype_refusal(x, [np.dtype(np.float32)]):
        return refusal
    call = CustomCall(target, results(*operands), {}, _batch_axes(x))
    objection = thresholds.row_objection(x, Rows((-1,)), _SHORTEST_ROW, _FEWEST_ELEMENTS)
    return Route(call, call.kernel(*operands), objection)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, backend: Backend) -> Any:
    (total,), (dx, d_shift) = exp_sum(*primals, backend=backend), tangents
    parts = [] if isinstance(dx, ad.Zero) else _tangent(dx, *primals, backend=backend)
    parts += [] if isinstance(d_shift, ad.Zero) else [-total * d_shift]
    return [total], [sum(parts[1:], parts[0]) if parts else jnp.zeros_like(total)]


def _transpose(cotangents: Sequence[Any], _: Any, *point: Any, backend: Backend) -> list[Any]:
    return [*_backward(*point, *cotangents, backend=backend), None, None]


# (x, shift) -> (the sum of exp(x - shift)). The last axis of the shift and the sum has one entry.
exp_sum = lax_derived_op(
    name="exp_sum",
    formula=_sums,
    results=_like_shift,
    route=partial(_route, "jax_mkl_exp_sum", _like_shift),
    batch_axes=_batch_axes,
    jvp=_jvp,
)
_tangent = lax_derived_op(
    name="exp_sum_tangent",
    formula=_tangents,
    results=_like_shift,
    route=tangent_route(_tangents),
    batch_axes=_batch_axes,
    transpose=_transpose,
)
_backward = lax_derived_op(
    name="exp_sum_backward",
    formula=_gradients,
    results=_like_rows,
    route=partial(_route, "jax_mkl_exp_sum_backward", _like_rows),
    batch_axes=_batch_axes,
)
