"""Every private JAX import, and every difference between the JAX versions that we support."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax
import jaxlib.version
from jax._src import core as private_core
from jax._src.custom_partitioning_sharding_rule import (
    sdy_sharding_rule_to_mlir,
    str_to_sdy_sharding_rule,
)
from jax._src.lax import lax as private_lax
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


def weakly_typed(array: Any) -> Any:
    """``array``, giving way in type promotion as a Python scalar does."""
    return private_lax._convert_element_type(array, array.dtype, weak_type=True)


# What follows is for `enable` alone. It is looked up late, so that a JAX release which moves it
# breaks nothing else.


def lowering_tables() -> list[dict[Primitive, Any]]:
    """JAX's lowering rules: the table for the CPU, the common one, then other platforms' tables."""
    private_mlir = importlib.import_module("jax._src.interpreters.mlir")
    by_platform = private_mlir._platform_specific_lowerings
    others = [table for platform, table in by_platform.items() if platform != "cpu"]
    return [by_platform["cpu"], private_mlir._lowerings, *others]


def wrap_lowering(entry: Any, wrapper: Callable[..., Any]) -> Any:
    """A table's entry that calls ``wrapper(its rule, ctx, *operands, **params)`` instead."""
    return dataclasses.replace(entry, rule=partial(wrapper, entry.rule))


def lowers_for_cpu_alone(ctx: mlir.LoweringRuleContext) -> bool:
    # Inside one branch of a multi-platform program, `platforms` is only that branch's.
    module = ctx.module_context
    return (
        set(module.platforms) == {"cpu"} and not module.shape_poly_state.has_platform_index_argument
    )


def marking(marks: Mapping[str, str | None]) -> AbstractContextManager[Any]:
    """Mark the equations that are traced inside, and all that transformations make of them.

    None removes a mark. JAX's caches tell equations with different marks apart.
    """
    metadata = importlib.import_module("jax.experimental.xla_metadata")
    return metadata.set_xla_metadata(**marks)


def marks_in_force() -> Mapping[str, str]:
    return marks_of(private_core.JaxprEqnContext())


def marks_of(equation_context: Any) -> Mapping[str, str]:
    return (equation_context and equation_context.xla_metadata) or {}


@contextmanager
def taking_marks(ctx: mlir.LoweringRuleContext, names: Sequence[str]) -> Iterator[dict[str, str]]:
    """Give these marks of the equation that is being lowered, and keep them out of the program."""
    taken = {name: mark for name, mark in marks_of(ctx.jaxpr_eqn_ctx).items() if name in names}
    with marking(dict.fromkeys(taken)):
        if taken:
            ctx.jaxpr_eqn_ctx = private_core.JaxprEqnContext()
        yield taken


def check_marks() -> None:
    """Raise now what the functions above would raise later, in the middle of a user's program.

    To lower something would be surer, but that starts JAX's devices, which the user may yet want
    to configure.
    """
    with marking({"jax_mkl_probe": "true"}):
        (equation,) = jax.make_jaxpr(jax.lax.neg)(jax.ShapeDtypeStruct((), "float32")).eqns
        if not all(
            "jax_mkl_probe" in marks for marks in (marks_of(equation.ctx), marks_in_force())
        ):
            raise LookupError("equations do not keep their metadata")
    private_mlir = importlib.import_module("jax._src.interpreters.mlir")
    for owner, field in [
        (private_mlir.LoweringRuleContext, "jaxpr_eqn_ctx"),
        (private_mlir.ModuleContext, "platforms"),
        (private_mlir.ModuleContext, "shape_poly_state"),
        (private_mlir.ShapePolyLoweringState, "has_platform_index_argument"),
    ]:
        if field not in inspect.get_annotations(owner):
            raise LookupError(f"{owner.__name__} has no {field}")
