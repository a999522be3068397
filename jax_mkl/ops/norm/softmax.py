"""Softmax."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_mkl.core.arguments import Ints, accumulator, inexact, real_array
from jax_mkl.core.custom_call import CustomCall, Shaped, like
from jax_mkl.core.derivatives import lax_derived_op
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Declined, Route, Run, dtype_refusal
from jax_mkl.ops.norm import thresholds
from jax_mkl.ops.norm.arguments import parse_rows
from jax_mkl.ops.norm.rows import Rows


def softmax(x: ArrayLike, axis: Ints | None = -1) -> jax.Array:
    """``exp(x) / sum(exp(x))``, as ``jax.nn.softmax``. Its gradient keeps only the result.

    Args:
        x: A row with a NaN or ``+inf``, or with nothing but ``-inf``, gives all NaN.
        axis: One axis, several, or None for all.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.softmax(jnp.array([1.0, 1.0, -jnp.inf])).tolist()
        [0.5, 0.5, 0.0]
    """
    x = inexact(real_array("softmax", "x", x))
    return _softmax(x, rows=parse_rows("softmax", axis, x.shape))[0]


def _formula(x: jax.Array, *, rows: Rows) -> list[jax.Array]:
    wide = x.astype(accumulator(x.dtype))
    powers = jnp.exp(wide - wide.max(rows.axes, keepdims=True, initial=-jnp.inf))
    return [(powers / powers.sum(rows.axes, keepdims=True)).astype(x.dtype)]


def _backward_formula(dy: jax.Array, y: jax.Array, *, rows: Rows) -> list[jax.Array]:
    wide_dy, wide_y = (array.astype(accumulator(y.dtype)) for array in (dy, y))
    mean = (wide_y * wide_dy).sum(rows.axes, keepdims=True)
    return [(wide_y * (wide_dy - mean)).astype(y.dtype)]


def _route(target: str, *operands: Shaped, rows: Rows) -> Route | Declined:
    x = operands[0]
    if refusal := dtype_refusal(x):
        return refusal
    flat = rows.flat(x)
    call = CustomCall(target, [flat], {}, batch_axes=len(flat.shape) - 1)
    return Route(
        lambda *arrays: [rows.restore(call(*map(rows.flatten, arrays))[0], x)],
        call.kernel(*map(rows.flat, operands)),
        thresholds.row_objection(x, rows, shortest=2),
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    results = _softmax(*primals, **params)
    return results, _backward(ad.instantiate_zeros(tangents[0]), *results, **params)


def _transpose(cotangents: Sequence[Any], _: Any, y: Any, **params: Any) -> list[Any]:
    # The Jacobian is symmetric.
    return [*_backward(*cotangents, y, **params), None]


def _op(name: str, formula: Run, **rules: Callable[..., Any]) -> Op:
    return lax_derived_op(
        name=name,
        formula=formula,
        results=lambda x, *_, rows: [like(x)],
        route=partial(_route, f"jax_mkl_{name}"),
        batch_axes=lambda x, *_, rows: rows.batch_rank(x),
        **rules,
    )


_softmax = _op("softmax", _formula, jvp=_jvp)
_backward = _op("softmax_backward", _backward_formula, transpose=_transpose)
