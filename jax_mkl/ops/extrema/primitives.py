"""The primitives of a minimum or maximum over axes. Results keep those axes, with size 1.

The forward pass also counts each result's ties. The tangent sums those of the tied elements and
divides by the count, and the transpose of that sum is one pass that writes the whole gradient.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct
from jax.interpreters import ad

from jax_mkl.core.arguments import accumulator
from jax_mkl.core.backend import Backend
from jax_mkl.core.compat import XLA_EXTREMA_KEEP_NAN
from jax_mkl.core.custom_call import CustomCall, Shaped, like, nominal_shape
from jax_mkl.core.exact import carrier, conversion_objection
from jax_mkl.core.primitive import Op, zero_tangent
from jax_mkl.core.routing import Route, Run, size_objection, tangent_route

# Ascending and negative, so that more leading axes leave them as they are.
Axes = tuple[int, ...]

_FEWEST_ELEMENTS = 16384
_SHORTEST_RUN = 1024
_SHORTEST_RUN_WITH_GRADIENT = 48


def _batch_axes(x: Shaped, *_: Shaped, over: Axes, **__: Any) -> int:
    return len(x.shape) + over[0]


def _reduced(x: Shaped, over: Axes, dtype: Any) -> Shaped:
    shape = [1 if axis in over else size for axis, size in enumerate(x.shape, -len(x.shape))]
    return ShapeDtypeStruct(shape, dtype)


def _extreme_results(x: Shaped, *, over: Axes, counts: bool, **_: Any) -> list[Shaped]:
    return [_reduced(x, over, dtype) for dtype in [x.dtype, accumulator(x.dtype)][: 1 + counts]]


def _tied(x: jax.Array, y: jax.Array) -> jax.Array:
    """A NaN result ties with everything, so that its NaN count reaches the whole gradient."""
    return (x == y) | (y != y)


def _extreme_formula(x: jax.Array, *, over: Axes, largest: bool, counts: bool) -> list[jax.Array]:
    wide = x.astype(carrier(x.dtype))
    y = (jnp.max if largest else jnp.min)(wide, over, keepdims=True)
    if not XLA_EXTREMA_KEEP_NAN and jnp.issubdtype(x.dtype, jnp.floating):
        y = jnp.where(jnp.isnan(wide).any(over, keepdims=True), np.array(np.nan, y.dtype), y)
    if not counts:
        return [y.astype(x.dtype)]
    ties = (wide == y).sum(over, accumulator(x.dtype), keepdims=True)
    return [y.astype(x.dtype), jnp.where(y != y, np.array(np.nan, ties.dtype), ties)]


def _objection(x: Shaped, over: Axes, gradient: bool) -> str | None:
    if objection := size_objection(x, _FEWEST_ELEMENTS):
        return objection
    # The kernel starts afresh for each run of reduced axes and the kept ones after them.
    shape = nominal_shape(x)
    start = max((axis for axis in over if shape[axis] > 1), default=over[0])
    while -start < len(shape) and (start - 1 in over or shape[start - 1] == 1):
        start -= 1
    run = math.prod(shape[start:])
    if run < (_SHORTEST_RUN_WITH_GRADIENT if gradient else _SHORTEST_RUN):
        return f"runs of {run} elements are too short"
    return conversion_objection(x.dtype)


def _split(op: Op, _: int, x: Shaped, *, backend: Backend, **params: Any) -> Run | None:
    """With no batch axis a call would need the whole array, but XLA reduces each shard in place."""
    if backend == "auto" and not _batch_axes(x, **params):
        return partial(op.formula, **params)
    return None


def _extreme_route(x: Shaped, *, over: Axes, largest: bool, counts: bool) -> Route:
    held = ShapeDtypeStruct(x.shape, carrier(x.dtype))
    results = _extreme_results(held, over=over, counts=counts)
    call = CustomCall(
        "jax_mkl_reduce_extreme", results, {"largest": largest}, _batch_axes(x, over=over)
    )

    def run(array: jax.Array) -> list[jax.Array]:
        y, *ties = call(array.astype(held.dtype))
        return [y.astype(array.dtype), *ties]

    return Route(run, call.kernel(held), _objection(x, over, counts))


def _extreme_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, counts: bool, largest: bool, **params: Any
) -> tuple[Sequence[Any], Sequence[Any]]:
    y, ties = extreme_op(*primals, counts=True, largest=largest, **params)
    dy: Any = zero_tangent(y)
    if not isinstance(tangents[0], ad.Zero):
        dy = (tied_sum_op(*tangents, *primals, y, **params)[0] / ties).astype(y.dtype)
    return [y, ties][: 1 + counts], [dy, zero_tangent(ties)][: 1 + counts]


# (x) -> (y[, how many elements equal y])
extreme_op: Op = Op(
    name="reduce_extreme",
    results=_extreme_results,
    formula=_extreme_formula,
    route=_extreme_route,
    batch_axes=_batch_axes,
    jvp=_extreme_jvp,
    prune=lambda used, **params: {**params, "counts": any(used[1:])},
    split=_split,
)


def _tied_sum_formula(dx: jax.Array, x: jax.Array, y: jax.Array, *, over: Axes) -> list[jax.Array]:
    return [jnp.where(_tied(x, y), dx.astype(accumulator(dx.dtype)), 0).sum(over, keepdims=True)]


# (dx, x, y) -> (the sum of dx where x ties with y). It runs only in forward mode.
tied_sum_op: Op = Op(
    name="reduce_extreme_tangent",
    results=lambda dx, *_, over: [_reduced(dx, over, accumulator(dx.dtype))],
    formula=_tied_sum_formula,
    route=tangent_route(_tied_sum_formula),
    batch_axes=_batch_axes,
    transpose=lambda shares, _, x, y, **params: [*spread_op(*shares, x, y, **params), None, None],
)


def _spread_route(shares: Shaped, x: Shaped, y: Shaped, *, over: Axes) -> Route:
    held = [ShapeDtypeStruct(array.shape, carrier(array.dtype)) for array in (x, y)]
    call = CustomCall("jax_mkl_reduce_extreme_backward", held[:1], {}, _batch_axes(x, over=over))

    def run(share: jax.Array, *point: jax.Array) -> list[jax.Array]:
        (dx,) = call(share, *(array.astype(held[0].dtype) for array in point))
        return [dx.astype(x.dtype)]

    return Route(run, call.kernel(shares, *held), _objection(x, over, True))


# (shares, x, y) -> (the share where x ties with y, and 0 elsewhere)
spread_op: Op = Op(
    name="reduce_extreme_backward",
    results=lambda _, x, y, *, over: [like(x)],
    formula=lambda shares, x, y, *, over: [jnp.where(_tied(x, y), shares, 0).astype(x.dtype)],
    route=_spread_route,
    batch_axes=_batch_axes,
    transpose=lambda dx, _, x, y, **params: [*tied_sum_op(*dx, x, y, **params), None, None],
    split=_split,
)
