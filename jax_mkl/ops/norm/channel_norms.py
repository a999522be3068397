"""Batch norm and group norm."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mkl.core import sharding
from jax_mkl.core.activation import ActivationLike, parse_activation
from jax_mkl.core.arguments import accumulator, broadcast_to, integer, parse_data_format, real_array
from jax_mkl.core.backend import current_backend
from jax_mkl.core.blocked import Blocked
from jax_mkl.core.custom_call import nominal_shape
from jax_mkl.core.dispatch import on_blocked
from jax_mkl.ops.norm import arguments, thresholds
from jax_mkl.ops.norm.blocked import batch_norm_of_blocks
from jax_mkl.ops.norm.channel_chain import ChannelNorm, normalize
from jax_mkl.ops.norm.channel_passes import Channels
from jax_mkl.ops.norm.named_mean import NamedAxes
from jax_mkl.ops.norm.row_primitives import RowNorm, row_norm
from jax_mkl.ops.norm.rows import Rows


@on_blocked(batch_norm_of_blocks)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    residual: ArrayLike | Blocked | None = None,
    activation: ActivationLike = None,
    axis_name: Hashable | None = None,
    data_format: str = "channels_last",
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)``, by channel.

    Args:
        x: Of any rank. Statistics are taken over every axis but the channels. A ``Blocked``
            gives a ``Blocked`` and plain statistics, and its ``residual`` may be one too.
        scale: One entry per channel, or None for 1.
        bias: One entry per channel, or None for 0.
        mean: With ``var``, the statistics to use. Without both, the batch's own are used.
        var: See ``mean``.
        epsilon: Added to the variance.
        residual: Shaped like ``x``, or broadcast to it.
        activation: A name or a ``(low, high)`` clamp.
        axis_name: The axes of ``vmap``, ``shard_map`` or ``pmap`` that the batch also spans.
        data_format: ``"channels_first"`` means axis 1. A spelled layout such as ``"NCHW"`` also
            takes an input with no batch axis, or with several.
        dtype: Of ``y``. The default is what ``x``, ``scale``, ``bias`` and ``residual`` promote to.

    Returns:
        ``(y, mean, var)``. The statistics are float32 or wider and have gradients. The batch's
        variance is the biased one.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x = jnp.array([[1.0, 10.0], [3.0, 30.0]])
        >>> y, mean, var = jax_mkl.batch_norm(x, epsilon=0, activation="relu")
        >>> y.round(3).tolist(), mean.tolist(), var.tolist()
        ([[0.0, 0.0], [1.0, 1.0]], [2.0, 20.0], [1.0, 100.0])
    """
    op = "batch_norm"
    x = real_array(op, "x", x)
    batch_rank, within = _parse_channels(op, data_format, x.shape)
    channels = Channels(batch_rank + within.before, within.after, batch_rank)
    if (mean is None) != (var is None):
        given = "mean" if var is None else "var"
        raise ValueError(f"{op}: mean and var must be given together, got only {given}")
    shape = channels.statistic(x).shape
    named = {"scale": scale, "bias": bias, "mean": mean, "var": var}
    scale, bias, mean, var = (
        arguments.optional_array(op, name, value, shape, x) for name, value in named.items()
    )
    residual = arguments.optional_array(op, "residual", residual, x.shape, x)
    result = arguments.result_dtype(op, dtype, x, scale, bias, residual)
    names = arguments.parse_axis_names(op, axis_name if mean is None else None)
    norm = ChannelNorm(
        channels,
        arguments.parse_epsilon(op, epsilon),
        parse_activation(op, activation, result),
        current_backend(),
        named_axes=NamedAxes.in_scope(names) if names else NamedAxes(),
    )
    return _channel_norm(norm, result, x, scale, bias, residual, mean, var)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    activation: ActivationLike = None,
    data_format: str = "channels_last",
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Normalise each example over its spatial axes and groups of neighbouring channels.

    Args:
        x: With one batch axis, unless ``data_format`` spells the spatial axes: then with any
            number, or none.
        num_groups: Divides the number of channels. One group per channel is instance norm.
        scale: One entry per channel, or None for 1.
        bias: One entry per channel, or None for 0.
        epsilon: Added to the variance.
        activation: A name or a ``(low, high)`` clamp, applied last.
        data_format: Where the channels are.
        dtype: Of the result. The default is what ``x``, ``scale`` and ``bias`` promote to.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> jax_mkl.group_norm(jnp.array([[1.0, 3.0, 30.0, 10.0]]), 2).round(3).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    op = "group_norm"
    x = real_array(op, "x", x)
    _, channels = _parse_channels(op, data_format, x.shape)
    count = channels.statistic(x).shape[-1]
    groups = integer(op, "num_groups", num_groups, 1)
    if count % groups:
        raise ValueError(
            f"{op}: num_groups must divide the {count} channels of an input of shape {x.shape}, "
            f"got {num_groups!r}"
        )
    scale = arguments.optional_array(op, "scale", scale, [count], x)
    bias = arguments.optional_array(op, "bias", bias, [count], x)
    result = arguments.result_dtype(op, dtype, x, scale, bias)
    norm = ChannelNorm(
        channels,
        arguments.parse_epsilon(op, epsilon),
        parse_activation(op, activation, result),
        current_backend(),
        group_size=count // groups,
    )
    pixels = math.prod(nominal_shape(x)[axis] for axis in channels.reduced_axes(x))
    if count and pixels < thresholds.FEWEST_PER_CHANNEL:
        return _groups_as_rows(norm, result, x, scale, bias)
    return _channel_norm(norm, result, x, scale, bias)[0]


def _parse_channels(op: str, data_format: Any, shape: tuple[int, ...]) -> tuple[int, Channels]:
    """The number of batch axes, and the spatial axes round the channels."""
    channels_last, spelled_rank = parse_data_format(op, data_format)
    rank = max(len(shape) - 2, 0) if spelled_rank is None else spelled_rank
    if len(shape) <= rank:
        raise ValueError(
            f"{op}: data_format={data_format!r} needs an input with {rank} spatial axes and a "
            f"channel axis, got shape {shape}"
        )
    return len(shape) - rank - 1, Channels(rank, 0) if channels_last else Channels(0, rank)


@partial(jax.jit, static_argnums=(0, 1))
def _channel_norm(
    norm: ChannelNorm,
    result: np.dtype,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    residual: jax.Array | None = None,
    mean: jax.Array | None = None,
    var: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    x = x.astype(arguments.working_dtype(result, x, residual))
    if residual is not None:
        residual = broadcast_to(residual.astype(x.dtype), x.shape)
        x, residual = sharding.align([x, residual], norm.channels.batch_counts(x, [x, residual]))
    fill = partial(_per_channel, norm.channels, x)
    given = None if mean is None else (fill(mean, 0), fill(var, 1))
    y, *moments = normalize(norm, x, fill(scale, 1), fill(bias, 0), residual, given)
    return y.astype(result), moments[0], moments[1]


@partial(jax.jit, static_argnums=(0, 1))
def _groups_as_rows(
    norm: ChannelNorm,
    result: np.dtype,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    """Group norm as a layer norm of each group, for channels too small to be taken one by one."""
    channels = norm.channels
    wide = accumulator(arguments.working_dtype(result, x))
    (x,) = sharding.align([x.astype(wide)], [channels.problem_rank(x)])
    axis = x.ndim - 1 - channels.after
    groups = (x.shape[axis] // norm.group_size, norm.group_size)
    grouped = x.reshape(*x.shape[:axis], *groups, *x.shape[axis + 1 :])
    inside = range(-1 - channels.after, 0)
    rows = Rows((*range(inside.start - 1 - channels.before, inside.start - 1), *inside))
    ones = jnp.ones(rows.feature_shape(grouped), wide)
    (unit,) = row_norm(
        grouped, ones, 0 * ones, norm=RowNorm(rows, norm.epsilon, True), backend=norm.backend
    )
    y = unit.reshape(x.shape) * channels.spread(_per_channel(channels, x, scale, 1), x)
    y += channels.spread(_per_channel(channels, x, bias, 0), x)
    return norm.activation(y).astype(result)


def _per_channel(
    channels: Channels, x: jax.Array, values: jax.Array | None, default: float
) -> jax.Array:
    """In the dtype and rank of the statistics, and whole on every device."""
    statistic = channels.statistic(x)
    shape = (*[1] * channels.problem_rank(x), statistic.shape[-1])
    return sharding.align([arguments.filled(values, default, shape, statistic.dtype)], [0])[0]
