"""How ``quantized_conv`` turns a float32 input into ``uint8``, inside its own call.

An example is one entry of the leading axes: a row of a dense layer, or an image of a convolution.
Each input channel is first multiplied by its factor, which lets a caller move the size of outlying
channels into the weights. Then the scale and the zero point are either the layer's ``x_scale`` and
``x_zero_point``, or, with ``finds_ranges``, those that fit each example alone together with 0.

An example that holds NaN or an infinity gets NaN as its scale, so all of its float results are NaN.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.ops.int8.scales import to_bytes

# It keeps a scale's inverse finite, also for an example of zeros.
LEAST_SCALE = np.float32(2.0**-100)


def rounded(
    x: jax.Array, factors: jax.Array, coding: tuple[Any, Any] | None, example_rank: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The bytes, then scales and zero points that broadcast against them.

    ``coding`` is a scale and a zero point, or None to find them.
    """
    x, axes = x * factors, tuple(range(x.ndim - example_rank, x.ndim))
    if coding:
        scale, zero_point = coding
    else:
        low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
        # In halves, since the whole range may overflow.
        scale = jnp.maximum((high * 0.5 - low * 0.5) * np.float32(2 / 255), LEAST_SCALE)
        zero_point = to_bytes(-low * (1 / scale), 0, np.uint8).astype(np.int32)
    finite = jnp.isfinite(x).all(axes, keepdims=True)
    bytes_ = to_bytes(x * (1 / scale), zero_point, np.uint8)
    return bytes_, jnp.where(finite, scale, np.nan), zero_point
