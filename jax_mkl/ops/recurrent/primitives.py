"""The primitives of the recurrence. ``formulas`` lists their operands and results.

The weights' gradients are no part of them. A change in the weights drives the gates by a dense
product with all steps' states at once, and that product's transpose is the gradient.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.derivatives import jvp_of, lax_derived_op, wanted
from jax_mkl.core.primitive import Op, mapped_axis_first
from jax_mkl.core.routing import Run, tangent_route
from jax_mkl.ops.conv import primitives as dense
from jax_mkl.ops.conv.geometry import DENSE
from jax_mkl.ops.recurrent import formulas, routes
from jax_mkl.ops.recurrent.recurrence import Recurrence, instance_axes


def _recurrent_op(
    name: str, weights: int, results: Callable[..., Sequence[Shaped]], **description: Any
) -> Op:
    """An op whose batch shares its last ``weights`` operands: ``w``, and perhaps the bias."""

    def batch_axes(*operands: Shaped, recurrence: Recurrence, **params: Any) -> list[int]:
        own, shared = recurrence.time_axis(operands[0]), instance_axes(operands[-weights])
        count = len(results(*operands, recurrence=recurrence, **params))
        return [*[own] * (len(operands) - weights), *[shared] * weights, *[own] * count]

    def batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if any(axis is not None for axis in axes[-weights:]):
            position, moved = 0, mapped_axis_first(operands, axes)
        else:
            # With the same weights throughout, the mapped axis is one more batch axis.
            position = instance_axes(operands[-weights])
            own = mapped_axis_first(operands[:-weights], axes[:-weights])
            moved = [*(jnp.moveaxis(array, 0, position) for array in own), *operands[-weights:]]
        mapped = op(*moved, **params)
        return mapped, [position] * len(mapped)

    def split(op: Op, devices: int, first: Shaped, *, backend: Backend, **params: Any) -> Run:
        """The batch as one instance for each device, each with a copy of the weights."""
        has_batch = params["recurrence"].time_axis(first) > 0
        is_known = not jax.export.is_symbolic_dim(first.shape[0])
        count = math.gcd(devices, first.shape[0]) if has_batch and is_known else 1
        call = partial(op.run_unsplit, **params)

        def run(*operands: jax.Array) -> Sequence[jax.Array]:
            if count == 1 or instance_axes(operands[-weights]):
                return call(*operands)
            cut = (a.reshape(count, len(a) // count, *a.shape[1:]) for a in operands[:-weights])
            copies = (jnp.broadcast_to(a, (count, *a.shape)) for a in operands[-weights:])
            return [jax.lax.collapse(result, 0, 2) for result in call(*cut, *copies)]

        return run

    rules = {"results": results, "batch_axes": batch_axes, "batch": batch, "split": split}
    op = lax_derived_op(name=name, **{**rules, **description})
    return op


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    recurrence: Recurrence,
    workspace: bool,
    backend: Backend,
) -> tuple[Sequence[Any], Sequence[Any]]:
    results = forward(*primals, recurrence=recurrence, workspace=True, backend=backend)
    if workspace:  # This is a derivative of a derivative.
        formula = partial(formulas.forward, recurrence=recurrence, workspace=True)
        return results, jvp_of(formula, primals, tangents)[1]
    *outputs, gates, extra, previous = results
    mask, w = primals[1], primals[-2]
    dprojected, _, *dstate, dw, dbias = tangents
    drives: list[Any] = [dprojected, ad.Zero(jax.typeof(primals[0]).to_tangent_aval())]
    if not (isinstance(dw, ad.Zero) and isinstance(dbias, ad.Zero)):
        drives[1] = dense.apply_filter(
            dense.forward,
            previous,
            ad.instantiate_zeros(dw),
            None if isinstance(dbias, ad.Zero) else dbias,
            geometry=replace(DENSE, instance_axes=instance_axes(w)),
            backend=backend,
        )
    if recurrence.cell.drives == 1:
        drives = [ad.add_tangents(*drives)]
    linear = map(ad.instantiate_zeros, [*drives, *dstate])
    operands = gates, mask, extra, previous, *linear, w
    return outputs, _tangent(*operands, recurrence=recurrence, backend=backend)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    found = backward(*operands[:4], *cotangents, operands[-1], **params)
    return wanted(operands, [*[None] * 4, *found])


def _prune(used: Sequence[bool], *, recurrence: Recurrence, workspace: bool) -> dict[str, Any]:
    if workspace and any(used[-3:]):
        return {"recurrence": recurrence, "workspace": True}
    cell_states = recurrence.cell_states and used[3]
    return {"recurrence": replace(recurrence, cell_states=cell_states), "workspace": False}


forward = _recurrent_op(
    "recurrence",
    2,
    formulas.forward_results,
    formula=formulas.forward,
    route=routes.forward,
    jvp=_jvp,
    transpose=None,
    prune=_prune,
)
_tangent = _recurrent_op(
    "recurrence_tangent",
    1,
    formulas.tangent_results,
    formula=formulas.tangent,
    route=tangent_route(formulas.tangent),
    transpose=_transpose,
    split=None,
)
backward = _recurrent_op(
    "recurrence_backward",
    1,
    formulas.backward_results,
    formula=formulas.backward,
    route=routes.backward,
)
