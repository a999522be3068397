"""The rule for a stock ``dot_general`` of bytes whose sums are int32."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_mkl.core import sharding
from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined, element_count
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.general import EMPTY
from jax_mkl.ops.conv.geometry import DENSE
from jax_mkl.ops.int8 import sums
from jax_mkl.rewrite.graph import names_an_algorithm
from jax_mkl.rewrite.rules.replacement import Replacement, Step, replace_with


def is_of_bytes(operands: Sequence[Any], params: Any) -> bool:
    """For the operands of a ``dot_general``, or their types."""
    wanted = params.get("preferred_element_type")
    is_typed = all(hasattr(operand, "dtype") for operand in operands)
    return is_typed and sums.has_exact_sums(operands[0], operands[1], wanted)


def dot_general(
    lhs: Any, rhs: Any, *, backend: Backend, frozen: int | None = None, **params: Any
) -> Replacement | Declined:
    """``rhs`` takes the place of the weights, so that the result needs no transpose.

    A ``frozen`` operand takes it instead. It is packed once, which is worth a kernel at any size.
    """
    if not is_of_bytes((lhs, rhs), params):
        return Declined("it is not a product of bytes with sums in int32")
    if frozen == 0:
        return _swapped(lhs, rhs, backend, params)
    if reason := _obstacle(lhs, rhs, params):
        return Declined(reason)
    (x_summed, w_summed), (x_batch, w_batch) = params["dimension_numbers"]
    rows = [axis for axis in range(lhs.ndim) if axis not in (*x_batch, *x_summed)]
    columns = [axis for axis in range(rhs.ndim) if axis not in (*w_batch, *w_summed)]
    leading, batch = _sizes(lhs, (*x_batch, *rows)), _sizes(rhs, w_batch)
    inputs, outputs = math.prod(_sizes(rhs, w_summed)), _sizes(rhs, columns)
    # Weights that are (out, in) are those of the layer that this is the gradient of.
    is_out_in = rhs.ndim - 1 in w_summed
    op, step = (sums.input_grad, -1) if is_out_in else (sums.forward, 1)
    first, second = (w_summed, columns)[::step]
    orders = (*x_batch, *rows, *x_summed), (*w_batch, *first, *second)
    shapes = (*leading, inputs), (*batch, *(inputs, math.prod(outputs))[::step])
    options: dict[str, Any] = {
        "geometry": replace(DENSE, instance_axes=len(batch)),
        "epilogue": Epilogue(),
    }

    def multiply(*operands: jax.Array) -> jax.Array:
        x, w = map(jnp.reshape, map(jnp.transpose, operands, orders), shapes)
        return op(x, w, backend=backend, **options)[0].reshape((*leading, *outputs))

    if frozen == 1 and backend != "xla" and not batch:
        return Replacement(multiply, op)
    types = list(map(jax.ShapeDtypeStruct, shapes, (lhs.dtype, rhs.dtype)))
    return replace_with(multiply, [Step(op, types, options)], backend)


def _swapped(lhs: Any, rhs: Any, backend: Backend, params: Any) -> Replacement | Declined:
    summed, batch = params["dimension_numbers"]
    params = {**params, "dimension_numbers": (summed[::-1], batch[::-1])}
    other = dot_general(rhs, lhs, backend=backend, frozen=1, **params)
    if isinstance(other, Declined):
        return other
    first, count = len(batch[0]), lhs.ndim - len(batch[0]) - len(summed[0])

    def multiply(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(other.function(x, w), range(-count, 0), range(first, first + count))

    return Replacement(multiply, other.op)


def _sizes(array: Any, axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(array.shape[axis] for axis in axes)


def _obstacle(lhs: Any, rhs: Any, params: Any) -> str | None:
    (summed, _), (batch, _) = params["dimension_numbers"]
    if not summed:
        return "it sums over no axis"
    if names_an_algorithm(params["precision"]):
        return "a named algorithm sets the types that it is computed in"
    if not (element_count(lhs) and element_count(rhs)):
        return EMPTY
    if any(map(jax.export.is_symbolic_dim, rhs.shape)):
        return "its right operand has a symbolic size"
    # XLA multiplies shard by shard along any axis, where a custom call would gather most.
    if sharding.may_be_split_unseen(lhs) or sharding.may_be_split_unseen(rhs):
        return "an automatic mesh may split it along any axis"
    first_is_rows = not batch and 0 not in summed
    split = (*sharding.spec_of(lhs)[first_is_rows:], *sharding.spec_of(rhs))
    if any(split) or params.get("out_sharding") is not None:
        return "it is split across devices along an axis other than its input's first"
    return None
