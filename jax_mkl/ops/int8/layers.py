"""The public layers: they check their arguments and bind the primitive."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mkl.core import arguments
from jax_mkl.core.activation import ActivationLike, parse_activation
from jax_mkl.core.arguments import Ints
from jax_mkl.core.blocked import Blocked
from jax_mkl.core.packing import AS_GIVEN, BYTE_DEPTH
from jax_mkl.core.routing import BYTES
from jax_mkl.core.window import Padding
from jax_mkl.ops.conv import layer, primitives
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.weights import Describe, best_packing, parse_weights
from jax_mkl.ops.int8 import primitive
from jax_mkl.ops.int8.groups import arranged, suit_bytes
from jax_mkl.ops.int8.scales import byte_array, byte_type, centered, parse_scale, parse_zero_point

# int32 holds any sum of this many products.
MOST_PRODUCTS = 2**16


def quantized_conv(
    x: ArrayLike,
    w: ArrayLike | Blocked,
    bias: ArrayLike | None = None,
    *,
    x_scale: ArrayLike,
    w_scale: ArrayLike,
    x_zero_point: ArrayLike = 0,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    out_dtype: DTypeLike = jnp.int8,
    strides: Ints = 1,
    padding: Padding = "SAME",
    dilation: Ints = 1,
    groups: int = 1,
    residual: ArrayLike | None = None,
    residual_scale: ArrayLike | None = None,
    residual_zero_point: ArrayLike = 0,
    activation: ActivationLike = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """``conv`` of the real numbers that ``x`` and ``w`` stand for, with exact integer sums.

    Args:
        x: ``int8`` or ``uint8``, with one scale and one zero point. Padding is a real zero.
        w: ``int8`` with no zero point, best from ``pack_weights``.
        bias: In real numbers, like the bounds of ``activation``.
        w_scale: One number, or one for each output channel.
        out_scale: With it, the result is quantized to ``out_dtype``. Without, it is float32.
        residual: Floats, or bytes that have a ``residual_scale``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, w = jnp.full((1, 4, 4, 8), 10, jnp.uint8), jnp.full((3, 3, 8, 16), 2, jnp.int8)
        >>> packed = jax_mkl.pack_weights(w, x.shape)
        >>> y = jax_mkl.quantized_conv(x, packed, x_scale=0.5, w_scale=0.25, out_scale=2.0)
        >>> y[0, 1, :, 0]
        Array([60, 90, 90, 60], dtype=int8)
    """
    window: dict[str, Any] = {"strides": strides, "padding": padding, "dilation": dilation}
    describe = partial(layer.conv_geometry, groups=groups, data_format=data_format, **window)
    return _apply(
        "quantized_conv",
        describe,
        (x, x_scale, x_zero_point),
        (w, w_scale),
        bias,
        (residual, residual_scale, residual_zero_point),
        activation,
        (out_dtype, out_scale, out_zero_point),
    )


def quantized_dense(
    x: ArrayLike,
    w: ArrayLike | Blocked,
    bias: ArrayLike | None = None,
    *,
    x_scale: ArrayLike,
    w_scale: ArrayLike,
    x_zero_point: ArrayLike = 0,
    out_scale: ArrayLike | None = None,
    out_zero_point: ArrayLike = 0,
    out_dtype: DTypeLike = jnp.int8,
    residual: ArrayLike | None = None,
    residual_scale: ArrayLike | None = None,
    residual_zero_point: ArrayLike = 0,
    activation: ActivationLike = None,
) -> jax.Array:
    """``dense`` in bytes, where ``w`` is ``(in, out)``. The rest is as in ``quantized_conv``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, w = jnp.array([3, 5], jnp.int8), jnp.array([[1, -1], [2, -2]], jnp.int8)
        >>> jax_mkl.quantized_dense(x, w, x_scale=0.5, w_scale=1.0, x_zero_point=1).tolist()
        [5.0, -5.0]
    """
    return _apply(
        "quantized_dense",
        layer.dense_geometry,
        (x, x_scale, x_zero_point),
        (w, w_scale),
        bias,
        (residual, residual_scale, residual_zero_point),
        activation,
        (out_dtype, out_scale, out_zero_point),
    )


def _coding(op: str, name: str, dtype: Any, scale: Any, zero_point: Any) -> tuple[Any, Any]:
    """The scale and the zero point of an array of ``dtype``. Floats have neither."""
    if dtype in BYTES:
        return (
            parse_scale(op, f"{name}_scale", scale),
            parse_zero_point(op, f"{name}_zero_point", zero_point, dtype),
        )
    if isinstance(zero_point, jax.core.Tracer) or np.any(np.asarray(zero_point) != 0):
        raise ValueError(f"{op}: {name}_zero_point needs {name}_scale, got {zero_point!r}")
    return np.float32(1), np.int32(0)


def _parse_residual(op: str, residual: Any, scale: Any) -> jax.Array | None:
    if scale is not None:
        return byte_array(op, "a residual with a residual_scale", residual)
    if residual is None:
        return None
    array = arguments.real_array(op, "residual", residual)
    if array.dtype in BYTES:
        raise ValueError(f"{op}: a residual of {array.dtype} needs residual_scale, got None")
    return array.astype(jnp.float32)


def _apply(
    op: str,
    describe: Describe,
    source: tuple[Any, Any, Any],
    weights: tuple[Any, Any],
    bias: Any,
    shortcut: tuple[Any, Any, Any],
    activation: Any,
    out: tuple[Any, Any, Any],
) -> jax.Array:
    """Each tuple is an array or a dtype, then its scale, then its zero point."""
    x = byte_array(op, "x", source[0])
    w, packing, geometry, layout = parse_weights(op, weights[0], x.shape, describe)
    if w.dtype != np.int8:
        raise TypeError(f"{op}: w must be int8, got {w.dtype}: use quantize")
    if geometry.window.size * packing.inputs > MOST_PRODUCTS:
        raise ValueError(
            f"{op}: an output can sum at most {MOST_PRODUCTS} products, got w of shape "
            f"{packing.shape}"
        )
    x, outputs = layer.to_channels_last(x, layout), packing.groups * packing.outputs
    shape = (*geometry.leading(x.shape), *geometry.output_spatial, outputs)
    residual = layer.spread_residual(op, _parse_residual(op, *shortcut[:2]), shape, layout)
    out_dtype = byte_type(op, "out_dtype", out[0])
    dtype = np.dtype(np.float32) if out[1] is None else out_dtype
    bias = arguments.real_array(op, "bias", 0 if bias is None else bias).astype(jnp.float32)
    x_scale, x_zero_point = _coding(op, "x", x.dtype, *source[1:])
    terms = primitive.Terms(
        layer.spread_bias(op, bias, outputs, packing.shape),
        jnp.broadcast_to(parse_scale(op, "w_scale", weights[1], outputs), (outputs,)),
        x_scale,
        x_zero_point,
        *_coding(op, "out", dtype, *out[1:]),
        *_coding(op, "residual", np.float32 if residual is None else residual.dtype, *shortcut[1:]),
    )
    rest = [*terms] if residual is None else [*terms, residual]
    epilogue = Epilogue(True, residual is not None, parse_activation(op, activation, np.float32))

    is_thin = best_packing(packing.shape, w.dtype, geometry).depth == AS_GIVEN
    if is_thin and not suit_bytes(packing.groups, packing.inputs, packing.outputs):
        # Such groups have a float32 kernel that fills its vectors, and their sums are exact in it.
        x, w = centered(x, x_zero_point).astype(jnp.float32), packing.unpack(w).astype(jnp.float32)
        exact = replace(geometry, precision=jax.lax.Precision.HIGHEST)
        sums = primitives.apply_filter(primitives.forward, x, w, geometry=exact)
        y = primitive.finish(sums, *rest, geometry=geometry, epilogue=epilogue, dtype=dtype)
        return layer.from_channels_last(y, layout)
    if packing.depth == BYTE_DEPTH:
        geometry = replace(geometry, filter_first=False)
    else:
        w, geometry = arranged(packing.unpack(w), geometry)
    (y,) = primitive.quantized_conv(x, w, *rest, geometry=geometry, epilogue=epilogue, dtype=dtype)
    return layer.from_channels_last(y, layout)
