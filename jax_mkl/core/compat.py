"""Every private JAX import, and every difference between the JAX versions that we support."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jaxlib.version
from jax._src import core as private_core
from jax._src.custom_partitioning_sharding_rule import (
    sdy_sharding_rule_to_mlir,
    str_to_sdy_sharding_rule,
)
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir, partial_eval

# Before this, XLA's CPU maxima and minima of 4,096 elements or more skip NaN.
XLA_EXTREMA_KEEP_NAN = jaxlib.version.__version_info__ >= (0, 12, 1)

DceRule = Callable[[list[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]


def register_dce_rule(primitive: Primitive, rule: DceRule) -> None:
    # Newer versions pass the live inputs between the two arguments.
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def unify_varying_axes(operands: Sequence[Any]) -> Sequence[Any]:
    """Under ``shard_map``, make all operands vary over the same mesh axes.

    The casts' transposes are what sums a shared operand's gradient across devices.
    """
    return list(private_core.auto_insert_reshard(*operands))


def varying_axes(array: Any) -> frozenset[Hashable]:
    """The axes of ``shard_map`` over which the array differs from device to device."""
    return frozenset(private_core.typeof(array).mat.varying)


def result_like(
    operand: ShapedArray, shape: Sequence[Any], dtype: Any, spec: Sequence[Any] = ()
) -> ShapedArray:
    """A result on ``operand``'s mesh, varying as it does, with leading axes split as ``spec``."""
    whole = (*spec, *[None] * (len(shape) - len(spec)))
    sharding = operand.sharding.update(spec=operand.sharding.spec.update(partitions=whole))
    return operand.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def sharding_rule_attribute(rule: str, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """An einsum-like Shardy rule as an attribute, given the MLIR types that it is about."""
    return sdy_sharding_rule_to_mlir(str_to_sdy_sharding_rule(rule), list(operands), list(results))


def result_types(ctx: mlir.LoweringRuleContext) -> list[Any]:
    return [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
