"""A sum with a fused clamp."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_mkl.core import sharding
from jax_mkl.core.activation import Activation, ActivationLike, parse_activation
from jax_mkl.core.arguments import accumulator, real_array
from jax_mkl.core.backend import Backend
from jax_mkl.core.blocked import Blocked, channel_blocks, with_data
from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.derivatives import wanted
from jax_mkl.core.exact import KERNEL_DTYPES
from jax_mkl.core.primitive import Op, zero_tangent
from jax_mkl.core.routing import Declined, Fuses, Route, Run, dtype_refusal
from jax_mkl.ops.layout.reorder import block_like


@overload
def add(x: Blocked, y: ArrayLike | Blocked, *, activation: ActivationLike = None) -> Blocked: ...
@overload
def add(x: ArrayLike, y: Blocked, *, activation: ActivationLike = None) -> Blocked: ...
@overload
def add(x: ArrayLike, y: ArrayLike, *, activation: ActivationLike = None) -> jax.Array: ...
def add(
    x: ArrayLike | Blocked, y: ArrayLike | Blocked, *, activation: ActivationLike = None
) -> jax.Array | Blocked:
    """``activation(x + y)``, broadcast and promoted as in ``jax.numpy``.

    Integers are exact, and wrap round before the activation. If either operand is a ``Blocked``,
    the result is one in the layout of the first that is.

    Args:
        activation: ``"relu"``, ``"relu6"``, ``"relu_n1_to_1"`` or a ``(low, high)`` clamp.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.add(jnp.array([-3, 2, 9]), 1, activation="relu6").tolist()
        [0, 3, 6]
    """
    named = {"x": x, "y": y}
    leaves = [
        channel_blocks("add", name, value)[0]
        if isinstance(value, Blocked)
        else real_array("add", name, value)
        for name, value in named.items()
    ]
    dtype = jnp.result_type(*leaves)
    clamp = parse_activation("add", activation, dtype, clamps_only=True)
    model = next((value for value in (x, y) if isinstance(value, Blocked)), None)

    def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
        try:
            return tuple(jnp.broadcast_shapes(*shapes))
        except (TypeError, ValueError):
            given = " and ".join(
                repr(value) if isinstance(value, Blocked) else f"shape {leaf.shape}"
                for value, leaf in zip((x, y), leaves, strict=True)
            )
            raise ValueError(f"add: x and y must broadcast together, got {given}") from None

    if model is None:
        broadcast(*(leaf.shape for leaf in leaves))
        return _add(*(leaf.astype(dtype) for leaf in leaves), clamp=clamp)
    (a, a_channels), (b, b_channels) = (block_like("add", *item, model) for item in named.items())
    (channels,) = broadcast([a_channels], [b_channels])
    broadcast(a.shape, b.shape)
    blocks = replace(channel_blocks("add", "x", model)[1], channels=channels)
    total = _add(a.astype(dtype), b.astype(dtype), clamp=clamp)
    if channels == 1:
        total = jnp.concatenate([total] * blocks.block, axis=-1)
    return with_data(blocks, total)


def _whole_axes(operand: Shaped, shape: Sequence[int]) -> int:
    """How many of the leading axes are not broadcast."""
    pairs = enumerate(zip(operand.shape, shape, strict=True))
    return next((axis for axis, (own, whole) in pairs if own != whole), len(shape))


def _add(x: jax.Array, y: jax.Array, **params: Any) -> jax.Array:
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    operands = [lax.expand_dims(array, range(len(shape) - array.ndim)) for array in (x, y)]
    # The result takes its sharding from the first operand.
    operands.sort(key=lambda operand: -_whole_axes(operand, shape))
    return add_op(*operands, **params)[0]


def _results(x: Shaped, y: Shaped, **_: Any) -> list[Shaped]:
    return [jax.ShapeDtypeStruct(jnp.broadcast_shapes(x.shape, y.shape), x.dtype)]


def _batch_axes(x: Shaped, y: Shaped, **_: Any) -> list[int]:
    shape = jnp.broadcast_shapes(x.shape, y.shape)
    return [_whole_axes(operand, shape) for operand in (x, y, x)]


def _call(x: Shaped, y: Shaped, clamp: Activation) -> CustomCall:
    # XLA 0.10.2 does not split a call that has nothing but batch axes.
    shared = min(*_batch_axes(x, y), max(len(x.shape) - 1, 0))
    return CustomCall("jax_mkl_add", _results(x, y), {"clamp": clamp.attributes()["clamp"]}, shared)


def _route(x: Shaped, y: Shaped, *, clamp: Activation) -> Route | Declined:
    if refusal := dtype_refusal(x, KERNEL_DTYPES):
        return refusal
    call = _call(x, y, clamp)
    return Route(call, call.kernel(x, y), Fuses("XLA fuses a sum with its neighbours"))


def _split(*_: Any, clamp: Activation, backend: Backend) -> Run:
    def run(x: jax.Array, y: jax.Array) -> list[jax.Array]:
        if x.ndim > 1:
            batch = _results(x, y)[0].shape[0]
            x, y = (jnp.broadcast_to(array, (batch, *array.shape[1:])) for array in (x, y))
        return _call(x, y, clamp)(x, y)

    return run


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, clamp: Activation, backend: Backend
) -> tuple[Sequence[Any], Sequence[Any]]:
    (total,) = add_op(*primals, clamp=clamp, backend=backend)
    moving = [tangent for tangent in tangents if not isinstance(tangent, ad.Zero)]
    if not moving:
        return [total], [zero_tangent(total)]
    if len(moving) == 1 and moving[0].shape == total.shape:
        change = moving[0]
    else:
        terms = map(ad.instantiate_zeros, tangents)
        (change,) = add_op(*terms, clamp=Activation(), backend=backend)
    return [total], [jnp.where(clamp.passes(total), change, 0) if clamp else change]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, clamp: Activation, backend: Backend
) -> list[Any]:
    if clamp:
        raise TypeError("an add with an activation is not linear")
    (dy,) = cotangents

    def summed(shape: Sequence[int]) -> jax.Array:
        axes = [axis for axis, size in enumerate(shape) if size != dy.shape[axis]]
        if not axes:
            return dy
        return dy.astype(accumulator(dy.dtype)).sum(axes, keepdims=True).astype(dy.dtype)

    # On an explicit mesh each cotangent must be split as its operand is.
    shapes = [o.aval if ad.is_undefined_primal(o) else o for o in operands]
    sums = sharding.align([summed(o.shape) for o in shapes], _batch_axes(*shapes))
    return wanted(operands, sums)


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Any], Sequence[int]]:
    pairs = zip(operands, axes, strict=True)
    x, y = (array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in pairs)
    return [_add(x, y, **params)], [0]


# The operands have one rank and dtype.
add_op: Op = Op(
    name="add",
    results=_results,
    formula=lambda x, y, *, clamp: [clamp(x + y)],
    route=_route,
    batch_axes=_batch_axes,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    split=_split,
)
