"""``resize``."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mkl.core import sharding
from jax_mkl.core.arguments import Ints, flag, inexact, parse_layout, per_axis, real_array
from jax_mkl.ops.resize.filters import METHODS, matrix_of
from jax_mkl.ops.resize.primitive import matrices_for, resize_op

_ALIASES = {
    **dict.fromkeys(["bilinear", "trilinear", "triangle"], "linear"),
    **dict.fromkeys(["bicubic", "tricubic"], "cubic"),
    "bicubic-pytorch": "cubic-pytorch",
}
# The weights are worked out while tracing.
_LONGEST_AXIS = 2**24


def resize(
    x: ArrayLike,
    size: Ints,
    method: str | jax.image.ResizeMethod = "linear",
    *,
    antialias: bool = True,
    align_corners: bool = False,
    data_format: str = "channels_last",
) -> jax.Array:
    """``jax.image.resize`` over the spatial axes. A NaN reaches only the outputs that weigh it.

    Args:
        x: Any batch axes, then the spatial axes and the channels in the order of ``data_format``.
        size: The new length of each spatial axis. An int stands for every axis but one batch axis
            and the channels.
        method: ``"nearest"``, ``"linear"``, ``"cubic"``, ``"cubic-pytorch"``, ``"lanczos3"``,
            ``"lanczos5"`` or ``"area"``, one of JAX's aliases, or a ``jax.image.ResizeMethod``.
        antialias: Whether the filter widens along an axis that shrinks.
        align_corners: Whether the centres of the corner pixels map onto each other, and not their
            outer edges.
        data_format: ``"channels_last"``, ``"channels_first"``, or a layout such as ``"NCHW"``.

    Returns:
        An array of the dtype of ``x``. Integers become floats, except with ``"nearest"``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
        >>> jax_mkl.resize(x, 4).ravel().tolist()
        [0.0, 1.0, 3.0, 4.0]
    """
    is_complex = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.complexfloating)
    x = jnp.asarray(x) if is_complex else real_array("resize", "x", x)
    layout = parse_layout("resize", data_format, x.shape, "size", size, any_rank=True)
    sizes = per_axis("resize", "size", size, layout.spatial_rank, minimum=0)
    name = _parse_method(method)
    options = flag("resize", "antialias", antialias), flag("resize", "align_corners", align_corners)
    before = layout.spatial_shape(x.shape)
    if any(map(jax.export.is_symbolic_dim, before)):
        raise ValueError(f"resize: only batch axes can be symbolic, got spatial sizes {before}")
    if name != "nearest" and not is_complex:
        x = inexact(x)
    if 0 in sizes:
        placed = sharding.like_batch(x, layout.batch_rank(x.ndim))
        return jnp.zeros(layout.with_spatial(x.shape, sizes), x.dtype, out_sharding=placed)
    if 0 in before:
        raise ValueError(f"resize: x has no pixels to make size={size!r} of, with shape {x.shape}")
    axes = zip(layout.spatial_axes(x.ndim), before, sizes, strict=True)
    changes = {axis: (old, new) for axis, old, new in axes if old != new}
    if not changes:
        return x
    if max(map(max, changes.values())) > _LONGEST_AXIS:
        raise ValueError(
            f"resize: an axis that changes can have at most {_LONGEST_AXIS} pixels, got "
            f"size={size!r} with an input of shape {x.shape}"
        )
    by_axis = {axis: matrix_of(*change, name, *options) for axis, change in changes.items()}
    return resize_op(x, matrices=matrices_for(by_axis, x.ndim))[0]


def _parse_method(method: Any) -> str:
    is_enum = isinstance(method, jax.image.ResizeMethod)
    name = method.name.replace("_", "-") if is_enum else method
    if not isinstance(name, str) or _ALIASES.get(name.lower(), name.lower()) not in METHODS:
        names = ", ".join(map(repr, (*METHODS, *_ALIASES)))
        raise ValueError(f"resize: method must be one of {names}, got {method!r}")
    return _ALIASES.get(name.lower(), name.lower())
