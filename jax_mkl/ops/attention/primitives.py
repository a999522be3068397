"""The primitives behind attention.

Each takes some arrays of its own and then the given ``Operands``. The gradient's kernel reads the
forward pass's result and workspace. The formulas ignore both, and so give every higher derivative.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_mkl.core import sharding
from jax_mkl.core.arguments import LARGEST
from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped, like, nominal_shape
from jax_mkl.core.derivatives import lax_derived_op, of_some, wanted
from jax_mkl.core.primitive import Op, mapped_axis_first, zero_tangent
from jax_mkl.core.routing import Declined, Route, Run, dtype_refusal, element_count, tangent_route
from jax_mkl.ops.attention import formulas
from jax_mkl.ops.attention.problem import (
    PER_SCORE,
    Attention,
    Operands,
    forward_results,
    heads_and_length,
)

__all__ = ["Attention", "Operands", "attend", "choose"]

# The kernel starts afresh on each key head, which fewer scores do not repay.
_FEWEST_SCORES = 100
# With these, nearly all time goes to products, and the gradient's kernel has one more than XLA.
_WIDE_HEAD, _MANY_ROWS = 256, 16


@dataclass(frozen=True)
class _Signature:
    attention: Attention
    given: tuple[str, ...]  # The names of the last operands.
    moving_bias: bool = False  # Whether the bias has a tangent, and so a gradient.

    @property
    def moving(self) -> range:
        """The indices, in ``Operands``, of those with a tangent."""
        return range(3 + self.moving_bias)

    def operands(self, arrays: Sequence[Any]) -> Operands:
        return Operands(**dict(zip(self.given, arrays[-len(self.given) :], strict=True)))

    def result_of_moving(self, arrays: Sequence[jax.Array]) -> tuple[Callable[..., Any], list[Any]]:
        """The formula as a function of the operands that have tangents, and their values."""
        operands = self.operands(arrays)

        def result(*values: Any) -> jax.Array:
            return formulas.forward(Operands(*values), self.attention)[0]

        return of_some(result, operands, self.moving), [operands[i] for i in self.moving]


def attend(operands: Operands, attention: Attention, backend: Backend | None = None) -> jax.Array:
    if not all(map(element_count, operands[:3])):
        return formulas.forward(operands, attention)[0]
    given = operands.given()
    signature = _Signature(attention, tuple(given))
    return _forward(*given.values(), signature=signature, backend=backend)[0]


def choose(operands: Operands, attention: Attention, backend: Backend) -> Route | Declined:
    if not all(map(element_count, operands[:3])):
        return Declined("an operand is empty")
    given = operands.given()
    signature = _Signature(attention, tuple(given))
    return _forward.choose(*given.values(), signature=signature, backend=backend)


def _forward_formula(*arrays: jax.Array, signature: _Signature) -> list[jax.Array]:
    return formulas.forward(signature.operands(arrays), signature.attention)


def _tangent_formula(*arrays: jax.Array, signature: _Signature) -> list[jax.Array]:
    result, primals = signature.result_of_moving(arrays)
    return [jax.jvp(result, primals, list(arrays[: len(primals)]))[1]]


def _backward_formula(*arrays: jax.Array, signature: _Signature) -> list[jax.Array]:
    result, primals = signature.result_of_moving(arrays)
    return list(jax.vjp(result, *primals)[1](arrays[0]))


def _forward_results(*arrays: Shaped, signature: _Signature) -> list[Shaped]:
    return forward_results(signature.operands(arrays), signature.attention)


def _tangent_results(*arrays: Shaped, signature: _Signature) -> list[Shaped]:
    return _forward_results(*arrays, signature=signature)[:1]


def _backward_results(*arrays: Shaped, signature: _Signature) -> list[Shaped]:
    return [like(signature.operands(arrays)[index]) for index in signature.moving]


def _whole_batch_axes(array: Shaped, batch: Sequence[Any]) -> int:
    """How many of the batch's axes the array has, before the first that it shares."""
    return next((axis for axis, size in enumerate(batch) if array.shape[axis] != size), len(batch))


def _for_kernel(array: Shaped, name: str) -> Shaped:
    dtypes = {"bias": jnp.float32, "mask": jnp.uint8, "keep": jnp.uint8}
    return jax.ShapeDtypeStruct(array.shape, dtypes.get(name, array.dtype))


def _objection(operands: Operands, attention: Attention) -> str | None:
    query, key = (jax.ShapeDtypeStruct(nominal_shape(array), array.dtype) for array in operands[:2])
    key_heads, keys = heads_and_length(key, attention.heads_first[1])
    scores = math.prod(query.shape[-3:-1]) // key_heads * keys
    if scores < _FEWEST_SCORES:
        return f"each key head has only {scores} scores"
    size, is_whole = key.shape[-1], operands.mask is None and attention.window == (None, None)
    if is_whole and size >= _WIDE_HEAD and keys <= 4 * size and scores >= _MANY_ROWS * keys:
        return f"beside heads of size {size}, the scores are too few to be worth computing twice"
    return None


def _route(
    target: str, results: Callable[..., list[Shaped]], *arrays: Shaped, signature: _Signature
) -> Route | Declined:
    operands, attention = signature.operands(arrays), signature.attention
    if refusal := dtype_refusal(operands.query):
        return refusal
    own = len(arrays) - len(signature.given)
    taken = [*map(like, arrays[:own]), *map(_for_kernel, arrays[own:], signature.given)]
    call = CustomCall(
        target,
        results(*taken, signature=signature),
        {
            "given": [name in signature.given for name in Operands._fields[3:]],
            "heads_first": attention.heads_first,
            "window": [LARGEST if limit is None else limit for limit in attention.window],
            "scale": float(attention.scale),
            "fill": float(attention.fill),
            "keep_scale": float(attention.keep_scale),
            "bias_last": attention.bias_last,
        },
        batch_axes=min(_whole_batch_axes(array, operands.query.shape[:-3]) for array in arrays),
    )

    def run(*values: jax.Array) -> list[jax.Array]:
        found = call(*(value.astype(to.dtype) for value, to in zip(values, taken, strict=True)))
        pairs = zip(found, results(*values, signature=signature), strict=True)
        return [array.astype(to.dtype) for array, to in pairs]

    return Route(run, call.kernel(*taken), _objection(operands, attention))


def _by_example(
    op: Op, *arrays: jax.Array, signature: _Signature, backend: Backend
) -> list[jax.Array]:
    """With a copy of a shared bias or mask for each example, so that XLA can split the call."""
    batch = arrays[0].shape[:-3]
    copies = [jnp.broadcast_to(array, (*batch, *array.shape[len(batch) :])) for array in arrays]
    results = op.run_unsplit(*copies, signature=signature)
    if signature.moving_bias:
        bias = signature.operands(arrays).bias
        shared = [axis for axis, size in enumerate(batch) if bias.shape[axis] != size]
        results[3] = results[3].sum(shared, keepdims=True)
    return results


def _op(name: str, formula: Run, results: Callable[..., list[Shaped]], **rules: Any) -> Op:
    def batch_axes(*arrays: Shaped, signature: _Signature) -> list[int]:
        everything = (*arrays, *results(*arrays, signature=signature))
        return [_whole_batch_axes(array, arrays[0].shape[:-3]) for array in everything]

    def batch(
        arrays: Sequence[Any], axes: Sequence[Any], *, signature: _Signature, **params: Any
    ) -> Any:
        # A bias with a derivative has one for each mapped entry, so it cannot stay shared.
        shareable = set(PER_SCORE) - ({"bias"} if signature.moving_bias else set())
        names = [*[None] * (len(arrays) - len(signature.given)), *signature.given]
        shared = [
            axis is None and name in shareable and not any(sharding.spec_of(jax.typeof(array)))
            for name, array, axis in zip(names, arrays, axes, strict=True)
        ]
        # Outside `jit`, a repeated mask would take memory even if nothing read it.
        own = [index for index, is_shared in enumerate(shared) if not is_shared]
        mapped = iter(mapped_axis_first([arrays[i] for i in own], [axes[i] for i in own]))
        moved = [
            a[None] if stays else next(mapped) for a, stays in zip(arrays, shared, strict=True)
        ]
        found = op(*moved, signature=signature, **params)
        return found, [0] * len(found)

    description = {
        "results": results,
        "batch_axes": batch_axes,
        "batch": batch,
        "route": partial(_route, f"jax_mkl_{name}", results),
        "split": lambda op, *_, **params: partial(_by_example, op, **params),
    }
    op = lax_derived_op(name=name, formula=formula, **{**description, **rules})
    return op


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, signature: _Signature, **params: Any
) -> Any:
    result, workspace = _forward(*primals, signature=signature, **params)
    moving_bias = "bias" in signature.given and not isinstance(tangents[3], ad.Zero)
    signature = replace(signature, moving_bias=moving_bias)
    moving = [ad.instantiate_zeros(tangents[index]) for index in signature.moving]
    (tangent,) = _tangent(*moving, result, workspace, *primals, signature=signature, **params)
    return [result, workspace], [tangent, zero_tangent(workspace)]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, signature: _Signature, **params: Any
) -> list[Any]:
    fixed = arrays[len(signature.moving) :]
    return wanted(arrays, _backward(*cotangents, *fixed, signature=signature, **params))


# (*operands) -> (result, workspace)
_forward = _op("attention", _forward_formula, _forward_results, jvp=_jvp)
# (*tangents, result, workspace, *operands) -> (the result's tangent)
_tangent = _op(
    "attention_tangent",
    _tangent_formula,
    _tangent_results,
    route=tangent_route(_tangent_formula),
    transpose=_transpose,
    split=None,
)
# (cotangent, result, workspace, *operands) -> (dquery, dkey, dvalue, and perhaps dbias)
_backward = _op("attention_backward", _backward_formula, _backward_results)
