"""The op behind every resize. It is linear, and its transpose is itself with other matrices.

``matrices`` has an entry for each of the operand's last axes, from the first one that is resized
on. It is None for an axis that stays as it is. ``objection`` is a caller's reason to leave this one
call to XLA, which does not hold for the gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined, Fuses, Route, dtype_refusal
from jax_mkl.ops.resize import rules
from jax_mkl.ops.resize.matrix import Matrix

Matrices = tuple[Matrix | None, ...]


def matrices_for(by_axis: dict[int, Matrix], ndim: int) -> Matrices:
    return tuple(map(by_axis.get, range(min(by_axis), ndim)))


def _by_axis(matrices: Matrices) -> dict[int, Matrix]:
    """Axes are counted from the end."""
    return {axis: matrix for axis, matrix in enumerate(matrices, -len(matrices)) if matrix}


def _resized(x: Shaped, by_axis: dict[int, Matrix], dtype: Any) -> Shaped:
    shape = list(x.shape)
    for axis, matrix in by_axis.items():
        shape[axis] = matrix.output_size
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def _growth(by_axis: dict[int, Matrix]) -> float:
    return math.prod(matrix.output_size / matrix.input_size for matrix in by_axis.values())


def _results(x: Shaped, *, matrices: Matrices, **_: Any) -> list[Shaped]:
    return [_resized(x, _by_axis(matrices), x.dtype)]


def _formula(x: jax.Array, *, matrices: Matrices, **_: Any) -> list[jax.Array]:
    """A gather and a sum. A product with the dense matrix would spread a NaN along the axis."""
    dtype, by_axis = x.dtype, _by_axis(matrices)
    # A broadcast is quicker than a gather, but slow where XLA fuses it with one.
    only_repeats = all(matrix.repeats for matrix in by_axis.values())
    for axis in sorted(by_axis, key=lambda axis: _growth({axis: by_axis[axis]})):
        matrix = by_axis[axis]
        copies = matrix.output_size // matrix.input_size
        x = jnp.repeat(x, copies, axis) if only_repeats else _along(x, axis, matrix)
    return [x.astype(dtype)]


def _along(x: jax.Array, axis: int, matrix: Matrix) -> jax.Array:
    if matrix.selects:
        return jnp.take(x, matrix.inputs.astype(np.int32), axis, mode="clip")
    wide = np.dtype(x.dtype if x.dtype.itemsize >= 4 else np.float32)
    inputs, weights = matrix.padded()
    taps = jnp.take(x.astype(wide), inputs, axis, mode="fill", fill_value=0)
    shape = (1,) * (x.ndim + axis) + weights.shape + (1,) * (-1 - axis)
    return jnp.sum(taps * weights.astype(wide).reshape(shape), axis)


def _groups(matrices: Matrices) -> list[dict[int, Matrix]]:
    """One for each call, which takes one axis or two neighbours. Those that shrink come first."""
    by_axis, groups = _by_axis(matrices), []
    while by_axis:
        last = max(by_axis)
        groups.append({axis: by_axis.pop(axis) for axis in (last - 1, last) if axis in by_axis})
    return sorted(groups, key=_growth)


def _call(result: Shaped, group: dict[int, Matrix], batch_axes: int) -> CustomCall:
    attributes = {
        "spatial_rank": len(group),
        "channel_axes": -1 - max(group),
        "counts": np.concatenate([matrix.counts for matrix in group.values()]),
        "indices": np.concatenate([matrix.inputs for matrix in group.values()]),
        "weights": np.concatenate([matrix.weights for matrix in group.values()]),
    }
    return CustomCall("jax_mkl_resize", [result], attributes, batch_axes)


def _route(x: Shaped, *, matrices: Matrices, objection: str | None = None) -> Route | Declined:
    if refusal := dtype_refusal(x):
        return refusal
    groups, calls, result = _groups(matrices), [], x
    for group in groups:
        result = _resized(result, group, x.dtype if group is groups[-1] else np.float32)
        calls.append(_call(result, group, len(x.shape) - len(matrices)))

    def run(x: jax.Array) -> list[jax.Array]:
        for call in calls:
            (x,) = call(x)
        return [x]

    reason = Fuses(objection) if objection else rules.objection(x, result, _by_axis(matrices))
    return Route(run, calls[0].kernel(x), reason)


def transposed(matrices: Matrices) -> Matrices:
    return tuple(matrix and matrix.transposed for matrix in matrices)


def _transpose(
    cotangents: Sequence[Any], x: Any, *, matrices: Matrices, backend: Backend, **_: Any
) -> list[jax.Array]:
    return resize_op(*cotangents, matrices=transposed(matrices), backend=backend)


resize_op = Op(
    name="resize",
    results=_results,
    formula=_formula,
    route=_route,
    batch_axes=lambda x, *, matrices, **_: len(x.shape) - len(matrices),
    transpose=_transpose,
)
