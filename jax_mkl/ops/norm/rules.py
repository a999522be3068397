"""Rules that the normalisation ops share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import KERNEL_FLOATS, Declined, Route

Formula = Callable[..., Sequence[jax.Array]]


def like(array: Shaped) -> Shaped:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def dtype_refusal(array: Shaped) -> Declined | None:
    if array.dtype in KERNEL_FLOATS:
        return None
    return Declined(f"the kernels take float32, bfloat16 and float16, not {array.dtype}")


def tangent_route(formula: Formula) -> Callable[..., Route]:
    """The route of an op that is there to be transposed, and runs only in forward mode."""
    return lambda *_, **params: Route(
        partial(formula, **params), "lax", "XLA fuses forward-mode tangents"
    )


def lax_derived_op(*, formula: Formula, **description: Any) -> Op:
    """An op whose derivative and transpose, unless they are given, are those of its formula.

    Kernels cover the forward pass and the first gradient. This gives all that lies beyond.
    """

    def of_some(operands: Sequence[Any], chosen: Sequence[int], params: Any) -> Formula:
        def function(*values: Any) -> list[jax.Array]:
            given = dict(zip(chosen, values, strict=True))
            return list(formula(*(given.get(i, old) for i, old in enumerate(operands)), **params))

        return function

    def jvp(
        primals: Sequence[Any], tangents: Sequence[Any], *, backend: Backend, **params: Any
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
        _, result_tangents = jax.jvp(
            of_some(primals, moving, params),
            [primals[i] for i in moving],
            [tangents[i] for i in moving],
        )
        return op(*primals, backend=backend, **params), result_tangents

    def transpose(
        cotangents: Sequence[Any], *operands: Any, backend: Backend, **params: Any
    ) -> Sequence[Any]:
        linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
        zeros = [ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in linear]
        _, pullback = jax.vjp(of_some(operands, linear, params), *zeros)
        found = dict(zip(linear, pullback(list(cotangents)), strict=True))
        return [found.get(i) for i in range(len(operands))]

    op = Op(formula=formula, **{"jvp": jvp, "transpose": transpose, **description})
    return op


def wanted(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """A transpose rule's result, given the cotangents of the first operands."""
    padded = [*cotangents, *[None] * (len(operands) - len(cotangents))]
    pairs = zip(operands, padded, strict=True)
    return [cotangent if ad.is_undefined_primal(operand) else None for operand, cotangent in pairs]
