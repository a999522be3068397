"""The primitives behind layer and RMS norm.

A scale or bias is ``(*problems, *features)``, where ``problems`` are the first axes of ``x``: only
``vmap`` over a parameter, or over a gradient, makes any. The backward pass keeps no statistics,
since it finds them again while a row is in cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped, like, nominal_shape
from jax_mkl.core.derivatives import lax_derived_op, wanted
from jax_mkl.core.primitive import Op, mapped_axis_first
from jax_mkl.core.routing import Declined, Route, Run, dtype_refusal, tangent_route
from jax_mkl.ops.norm import thresholds
from jax_mkl.ops.norm.rows import Rows


@dataclass(frozen=True)
class RowNorm:
    rows: Rows
    epsilon: float
    centred: bool  # False for RMS norm.

    def problem_rank(self, parameter: Shaped) -> int:
        return len(parameter.shape) - len(self.rows.axes)

    def shared_axes(self, x: Shaped, parameter: Shaped) -> tuple[int, ...]:
        """The axes of ``x`` that ``parameter`` lacks."""
        axes = range(self.problem_rank(parameter) - len(x.shape), 0)
        return tuple(axis for axis in axes if axis not in self.rows.axes)

    def spread(self, parameter: jax.Array, x: Shaped) -> jax.Array:
        return jnp.expand_dims(parameter, self.shared_axes(x, parameter))

    def mean(self, values: jax.Array) -> jax.Array:
        return values.mean(self.rows.axes, keepdims=True)

    def centre(self, values: jax.Array) -> jax.Array:
        return values - self.mean(values) if self.centred else values

    def standardize(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.centred:
            # Summing about a row's first element keeps a large mean's rounding out of the result.
            first = x
            for axis in self.rows.axes:
                first = lax.slice_in_dim(
                    first, 0, int(nominal_shape(x)[axis] > 0), axis=x.ndim + axis
                )
            x -= lax.stop_gradient(first)
        centred = self.centre(x)
        inverse_spread = lax.rsqrt(self.mean(jnp.square(centred)) + self.epsilon)
        return centred * inverse_spread, inverse_spread

    def project(self, values: jax.Array, unit: jax.Array, inverse_spread: jax.Array) -> jax.Array:
        """Times the Jacobian of ``standardize``, which is symmetric."""
        return (self.centre(values) - unit * self.mean(values * unit)) * inverse_spread


def _forward_formula(
    x: jax.Array, scale: jax.Array, bias: jax.Array, *, norm: RowNorm
) -> list[jax.Array]:
    unit, _ = norm.standardize(x.astype(scale.dtype))
    return [(unit * norm.spread(scale, x) + norm.spread(bias, x)).astype(x.dtype)]


def _tangent_formula(
    dx: jax.Array,
    x: jax.Array,
    scale: jax.Array,
    dscale: jax.Array,
    dbias: jax.Array,
    *,
    norm: RowNorm,
) -> list[jax.Array]:
    unit, inverse_spread = norm.standardize(x.astype(scale.dtype))
    dunit = norm.project(dx.astype(scale.dtype), unit, inverse_spread)
    dy = dunit * norm.spread(scale, x) + unit * norm.spread(dscale, x) + norm.spread(dbias, x)
    return [dy.astype(x.dtype)]


def _backward_formula(
    dy: jax.Array, x: jax.Array, scale: jax.Array, *, norm: RowNorm
) -> list[jax.Array]:
    unit, inverse_spread = norm.standardize(x.astype(scale.dtype))
    dy = dy.astype(scale.dtype)
    dx = norm.project(dy * norm.spread(scale, x), unit, inverse_spread)
    shared = norm.shared_axes(x, scale)
    return [dx.astype(x.dtype), (dy * unit).sum(shared), dy.sum(shared)]


def _row_op(name: str, formula: Run, full: int, sums: int = 0, **rules: Any) -> Op:
    """An op on ``full`` arrays like ``x``, then parameters. It gives one like ``x``, then sums."""

    def results(*operands: Shaped, norm: RowNorm) -> list[Shaped]:
        return [like(operands[0]), *[like(operands[-1])] * sums]

    def batch_axes(*operands: Shaped, norm: RowNorm) -> list[int]:
        batch, problems = norm.rows.batch_rank(operands[0]), norm.problem_rank(operands[-1])
        return [*[batch] * full, *[problems] * (len(operands) - full), batch, *[problems] * sums]

    def batch(operands: Sequence[Any], axes: Sequence[Any], *, norm: RowNorm, **params: Any) -> Any:
        if sums or any(axis is not None for axis in axes[full:]):
            return op(*mapped_axis_first(operands, axes), norm=norm, **params), [0] * (1 + sums)
        # The mapped axis is only more rows, and the parameters stay shared.
        position = norm.problem_rank(operands[-1])
        arrays = mapped_axis_first(operands[:full], axes[:full])
        moved = (jnp.moveaxis(array, 0, position) for array in arrays)
        return op(*moved, *operands[full:], norm=norm, **params), [position]

    def route(*operands: Shaped, norm: RowNorm) -> Route | Declined:
        x, parameter, rows = operands[0], operands[-1], norm.rows
        if refusal := dtype_refusal(x):
            return refusal
        problems, flat = norm.problem_rank(parameter), rows.flat(x)
        vectors = jax.ShapeDtypeStruct((*flat.shape[:problems], flat.shape[-1]), parameter.dtype)
        call = CustomCall(
            f"jax_mkl_{name}",
            [flat, *[vectors] * sums],
            {"centred": norm.centred, "epsilon": norm.epsilon},
            batch_axes=problems,
        )

        def run(*arrays: jax.Array) -> list[jax.Array]:
            parameters = (array.reshape(vectors.shape) for array in arrays[full:])
            out, *totals = call(*map(rows.flatten, arrays[:full]), *parameters)
            return [rows.restore(out, x), *(total.reshape(parameter.shape) for total in totals)]

        kernel = call.kernel(*[flat] * full, *[vectors] * (len(operands) - full))
        return Route(run, kernel, thresholds.row_objection(x, rows))

    def by_example(*arrays: jax.Array, norm: RowNorm, backend: Backend) -> Sequence[jax.Array]:
        """With a copy of the parameters for each entry of the first axis that shares them."""
        x, axis = arrays[0], norm.problem_rank(arrays[-1])
        examples = (axis,) if axis < norm.rows.batch_rank(x) else ()
        rows = math.prod(nominal_shape(norm.rows.flat(x))[axis + 1 : -1])
        if examples and backend == "auto" and rows < thresholds.FEWEST_ROWS_PER_EXAMPLE:
            return formula(*arrays, norm=norm)
        shape = (*x.shape[: axis + len(examples)], *norm.rows.feature_shape(x))
        copies = (jnp.broadcast_to(jnp.expand_dims(a, examples), shape) for a in arrays[full:])
        out, *totals = op.run_unsplit(*arrays[:full], *copies, norm=norm)
        return [out, *(total.sum(examples) for total in totals)]

    description = {
        "results": results,
        "batch_axes": batch_axes,
        "batch": batch,
        "route": route,
        "split": lambda *_, **params: partial(by_example, **params),
    }
    op = lax_derived_op(name=name, formula=formula, **{**description, **rules})
    return op


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    x, scale, _ = primals
    dx, dscale, dbias = map(ad.instantiate_zeros, tangents)
    return row_norm(*primals, **params), _tangent(dx, x, scale, dscale, dbias, **params)


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    dx, dscale, dbias = _backward(*cotangents, *operands[1:3], **params)
    return wanted(operands, [dx, None, None, dscale, dbias])


# (x, scale, bias) -> (y)
row_norm = _row_op("row_norm", _forward_formula, full=1, jvp=_jvp)
# (dx, x, scale, dscale, dbias) -> (dy)
_tangent = _row_op(
    "row_norm_tangent",
    _tangent_formula,
    full=2,
    route=tangent_route(_tangent_formula),
    transpose=_transpose,
    split=None,
)
# (dy, x, scale) -> (dx, dscale, dbias)
_backward = _row_op("row_norm_backward", _backward_formula, full=2, sums=2)
