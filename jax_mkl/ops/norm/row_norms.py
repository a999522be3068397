"""Layer norm and RMS norm."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mkl.core.arguments import Ints, accumulator, real_array
from jax_mkl.ops.norm import arguments
from jax_mkl.ops.norm.row_primitives import RowNorm, row_norm


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Ints | None = -1,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """``(x - mean) / sqrt(var + epsilon) * scale + bias``, with statistics taken along ``axis``.

    Args:
        x: Of any rank.
        scale: Has the normalised axes, in the order that ``x`` has them, or broadcasts to that
            shape. None means 1.
        bias: Likewise. None means 0.
        epsilon: Added to the variance.
        axis: One axis, several, or None for all.
        dtype: Of the result. The default is what ``x``, ``scale`` and ``bias`` promote to.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.layer_norm(jnp.array([[1.0, 3.0], [30.0, 10.0]])).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    return _checked("layer_norm", x, scale, bias, epsilon, axis, dtype, centred=True)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    axis: Ints | None = -1,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """``x / sqrt(mean(x ** 2) + epsilon) * scale``. The arguments are those of ``layer_norm``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.rms_norm(jnp.array([4.0, 0.0, 0.0, 0.0])).round(3).tolist()
        [2.0, 0.0, 0.0, 0.0]
    """
    return _checked("rms_norm", x, scale, None, epsilon, axis, dtype, centred=False)


def _checked(
    op: str, x: Any, scale: Any, bias: Any, epsilon: Any, axis: Any, dtype: Any, *, centred: bool
) -> jax.Array:
    x = real_array(op, "x", x)
    rows = arguments.parse_rows(op, axis, x.shape)
    scale = arguments.optional_array(op, "scale", scale, rows.feature_shape(x), x)
    bias = arguments.optional_array(op, "bias", bias, rows.feature_shape(x), x)
    norm = RowNorm(rows, arguments.parse_epsilon(op, epsilon), centred)
    return _row_norm(norm, arguments.result_dtype(op, dtype, x, scale, bias), x, scale, bias)


@partial(jax.jit, static_argnums=(0, 1))
def _row_norm(
    norm: RowNorm, result: np.dtype, x: jax.Array, scale: jax.Array | None, bias: jax.Array | None
) -> jax.Array:
    x = x.astype(arguments.working_dtype(result, x))
    fill = partial(arguments.filled, shape=norm.rows.feature_shape(x), dtype=accumulator(x.dtype))
    return row_norm(x, fill(scale, 1), fill(bias, 0), norm=norm)[0].astype(result)
