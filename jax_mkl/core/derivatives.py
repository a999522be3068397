"""Derivative rules that JAX works out from a function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad

from jax_mkl.core.backend import Backend
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import Run


def of_some(
    function: Callable[..., Any], operands: Sequence[Any], chosen: Sequence[int]
) -> Callable[..., Any]:
    """``function`` of the operands at the indices ``chosen``, with the others held fixed."""

    def partly(*values: Any) -> Any:
        given = dict(zip(chosen, values, strict=True))
        return function(*(given.get(index, fixed) for index, fixed in enumerate(operands)))

    return partly


def jvp_of(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """``jax.jvp`` that does no work for symbolic zeros."""
    moving = [index for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    return jax.jvp(
        of_some(function, primals, moving),
        [primals[index] for index in moving],
        [tangents[index] for index in moving],
    )


def lax_derived_op(*, formula: Run, **description: Any) -> Op:
    """An op whose derivative and transpose, unless they are given, are those of its formula.

    Kernels cover the forward pass and the first gradient. This gives all that lies beyond.
    """

    def jvp(
        primals: Sequence[Any], tangents: Sequence[Any], *, backend: Backend, **params: Any
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        _, result_tangents = jvp_of(partial(formula, **params), primals, tangents)
        return op(*primals, backend=backend, **params), result_tangents

    def transpose(
        cotangents: Sequence[Any], *operands: Any, backend: Backend, **params: Any
    ) -> Sequence[Any]:
        linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
        zeros = [ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in linear]
        _, pullback = jax.vjp(of_some(partial(formula, **params), operands, linear), *zeros)
        found = dict(zip(linear, pullback(list(cotangents)), strict=True))
        return [found.get(i) for i in range(len(operands))]

    op = Op(formula=formula, **{"jvp": jvp, "transpose": transpose, **description})
    return op


def wanted(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """A transpose rule's result, given the cotangents of the first operands."""
    padded = [*cotangents, *[None] * (len(operands) - len(cotangents))]
    pairs = zip(operands, padded, strict=True)
    return [cotangent if ad.is_undefined_primal(operand) else None for operand, cotangent in pairs]
