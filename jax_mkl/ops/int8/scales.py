"""Between floats and bytes. These stay with XLA, which fuses them with what is next to them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mkl.core import arguments
from jax_mkl.core.routing import BYTES


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike = jnp.int8,
    *,
    axis: int | None = None,
) -> jax.Array:
    """``round(x / scale) + zero_point``, the arithmetic of ONNX's ``QuantizeLinear``.

    Halves round to even, the result saturates, and NaN gives the zero point. Unlike ONNX, which
    takes the result's type from the zero point and defaults to ``uint8``, this takes it from
    ``dtype`` alone: a ``uint8`` zero point still gives ``int8`` unless ``dtype`` says otherwise.

    Args:
        scale: A positive number, or one for each index of ``axis``.
        zero_point: A value of ``dtype``, or one for each index of ``axis``.
        dtype: ``int8`` or ``uint8``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.quantize(jnp.array([0.25, 0.75, 100.0, jnp.nan]), 0.5, zero_point=1).tolist()
        [1, 3, 127, 1]
        >>> jax_mkl.quantize(jnp.ones(2), 0.5, zero_point=jnp.uint8(1)).dtype
        dtype('int8')
    """
    x = arguments.real_array("quantize", "x", x)
    x = x.astype(arguments.accumulator(x.dtype))
    dtype = byte_type("quantize", "dtype", dtype)
    scale, zero_point = _along("quantize", x, scale, zero_point, dtype, axis)
    # XLA turns a division by one number into a multiplication, which rounds some halves the other
    # way. It cannot when the divisor depends on x.
    return to_bytes(x / jnp.where(jnp.isnan(x), 1, scale), zero_point, dtype)


def dequantize(
    q: ArrayLike, scale: ArrayLike, zero_point: ArrayLike = 0, *, axis: int | None = None
) -> jax.Array:
    """``(q - zero_point) * scale`` in float32, for ``int8`` or ``uint8``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> q = jnp.array([[1, 3], [5, 7]], jnp.int8)
        >>> jax_mkl.dequantize(q, jnp.array([0.5, 2.0]), 1, axis=1).tolist()
        [[0.0, 4.0], [2.0, 12.0]]
    """
    q = byte_array("dequantize", "q", q)
    scale, zero_point = _along("dequantize", q, scale, zero_point, q.dtype, axis)
    return centered(q, zero_point).astype(jnp.float32) * scale


def to_bytes(units: jax.Array, zero_point: Any, dtype: Any) -> jax.Array:
    rounded = jnp.round(jnp.where(jnp.isnan(units), 0, units))
    return _saturated(rounded + _saturated(zero_point, dtype).astype(units.dtype), dtype).astype(
        dtype
    )


def centered(q: jax.Array, zero_point: Any) -> jax.Array:
    return q.astype(jnp.int32) - _saturated(zero_point, q.dtype)


def _saturated(values: Any, dtype: Any) -> jax.Array:
    return jnp.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max)


def byte_type(op: str, name: str, dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype) in BYTES:
            return np.dtype(dtype)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{op}: {name} must be int8 or uint8, got {dtype!r}")


def byte_array(op: str, name: str, value: Any) -> jax.Array:
    array = arguments.real_array(op, name, value)
    if array.dtype not in BYTES:
        raise TypeError(f"{op}: {name} must be int8 or uint8, got {array.dtype}: use quantize")
    return array


def parse_scale(op: str, name: str, value: Any, count: int | None = None) -> Any:
    """One float32, or ``count`` of them. Only concrete values can be checked."""
    array = _numbers(op, name, arguments.as_float(value) if type(value) is int else value, count)
    if isinstance(array, np.ndarray):
        wide, limits = array.astype(np.float64), np.finfo(np.float32)
        if not np.all((wide >= limits.tiny) & (wide <= limits.max)):
            raise ValueError(f"{op}: {name} must be positive and finite in float32, got {value!r}")
    return array.astype(np.float32)


def parse_zero_point(op: str, name: str, value: Any, dtype: Any, count: int | None = None) -> Any:
    """One int32, or ``count`` of them. Only concrete values can be checked."""
    array = _numbers(op, name, value, count)
    if type(value) is not int and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if isinstance(array, np.ndarray) and not np.all((array >= least) & (array <= most)):
        raise ValueError(f"{op}: {name} must be from {least} to {most} for {dtype}, got {value!r}")
    return array.astype(np.int32)


def _numbers(op: str, name: str, value: Any, count: int | None) -> Any:
    """A tracer or a NumPy array, of shape ``()`` or ``(count,)``."""
    if not isinstance(value, int | float):
        arguments.real_array(op, name, value)
    array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    if array.shape == (1,):
        return array.reshape(())
    if array.shape not in ((), (count,)):
        allowed = "one number" + f" or have shape {(count,)}" * (count is not None)
        raise ValueError(f"{op}: {name} must be {allowed}, got shape {array.shape}")
    return array


def _along(
    op: str, x: jax.Array, scale: Any, zero_point: Any, dtype: Any, axis: Any
) -> tuple[Any, Any]:
    """The scale and the zero point, shaped to broadcast against ``x``."""
    count, shape = None, [1] * x.ndim
    if axis is not None:
        axis = arguments.integer(op, "axis", axis, -x.ndim, x.ndim - 1)
        count = shape[axis] = x.shape[axis]
    elif math.prod(getattr(scale, "shape", ())) > 1:
        raise ValueError(f"{op}: a scale of shape {scale.shape} needs an axis, got axis=None")
    scale = parse_scale(op, "scale", scale, count)
    zero_point = parse_zero_point(op, "zero_point", zero_point, dtype, count)
    scale, zero_point = (term.reshape(shape) if term.ndim else term for term in (scale, zero_point))
    return scale, zero_point
