"""The public function that has lax's signature."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mkl.core import arguments
from jax_mkl.core.backend import current_backend
from jax_mkl.core.primitive import refuse_if_forced
from jax_mkl.ops.conv.general import EMPTY, Recognized, recognize


def _array(name: str, value: Any) -> jax.Array:
    """Of any dtype, since lax takes complex numbers too."""
    try:
        return jnp.asarray(value)
    except OverflowError:
        raise ValueError(
            f"conv_general_dilated: {name} is too large for JAX's integers, got {value!r}"
        ) from None


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> jax.Array:
    """``jax.lax.conv_general_dilated``, with the same arguments and result, on our kernels.

    It fits the hook of that name in Flax's ``Conv``. What no kernel covers goes to lax.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, w = jnp.ones((1, 3, 8, 8)), jnp.ones((4, 3, 3, 3))
        >>> jax_mkl.conv_general_dilated(x, w, (2, 2), "SAME").shape
        (1, 4, 4, 4)
    """
    steps: dict[str, Any] = {
        "window_strides": window_strides,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
    }
    for name, values in steps.items():
        if not arguments.is_sequence(values) and (values is not None or name == "window_strides"):
            raise TypeError(
                f"conv_general_dilated: {name} must have one entry for each spatial axis, "
                f"got {values!r}"
            )
        for step in () if values is None else values:
            arguments.integer("conv_general_dilated", name, step, 1, within=values)
    stock = partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    lhs, rhs = _array("lhs", lhs), _array("rhs", rhs)
    if lhs.dtype != rhs.dtype:
        dtype = jnp.result_type(lhs, rhs)
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    # Tracing lax leaves it to check the arguments and to put them in one form.
    try:
        equation = jax.make_jaxpr(stock)(lhs, rhs).eqns[-1]
    except (TypeError, ValueError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"conv_general_dilated: lhs has shape {lhs.shape} and rhs {rhs.shape}: {error}"
        ) from error
    replacement = recognize(jax.typeof(lhs), jax.typeof(rhs), **equation.params)
    if isinstance(replacement, Recognized):
        return replacement(lhs, rhs)
    if replacement.reason != EMPTY:
        refuse_if_forced("conv_general_dilated", current_backend(), replacement)
    return stock(lhs, rhs)
