"""Every private JAX import, and every difference between the JAX versions that we support."""

import copy
import dataclasses
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any

import jax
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


def handler_refusal(name: str, handler: object) -> str | None:
    """XLA's reason for refusing a handler, if it has one.

    XLA accepts a range of FFI versions, whose lower end is in no header, so it has to be asked.
    `jax.ffi` only queues a handler until the CPU backend starts, and a refusal then breaks all of
    JAX. This registers one at once, without starting a backend; XLA allows the later duplicate.
    """
    try:
        register = importlib.import_module("jaxlib._jax").register_custom_call_target
        register(name, handler, "Host", api_version=1)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    except (ImportError, AttributeError, TypeError):
        pass  # The function is private. A jaxlib that has changed it may well run our handlers.
    return None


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


def defers_a_sum(aval: Any) -> bool:
    """Whether it or its gradient awaits a sum across devices: it is `unreduced` or `reduced`."""
    if not isinstance(aval, ShapedArray) or aval.sharding.mesh.empty:
        return False
    return any(kind.unreduced or kind.reduced for kind in (aval.sharding.spec, aval.mat))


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


# What follows is for `accelerate`, `explain`, `enable` and `autotune` alone. It is looked up late,
# so that a JAX release which moves it breaks nothing else.


def late(module: str, name: str) -> Any:
    try:
        return getattr(sys.modules.get(module) or importlib.import_module(module), name)
    except (AttributeError, ImportError) as error:
        raise RuntimeError(
            f"JAX {jax.__version__} has moved {module}.{name}, which jax_mkl needs to rewrite "
            "existing models. Upgrade jax_mkl. Its ops still work."
        ) from error


def _conversion() -> Any:
    return late("jax._src.lax.lax", "_convert_element_type")


def weakly_typed(array: Any) -> Any:
    """``array``, giving way in type promotion as a Python scalar does."""
    return _conversion()(array, array.dtype, weak_type=True)


def varying_and_weak_like(array: Any, aval: ShapedArray) -> Any:
    """``array``, as weakly typed as ``aval`` and varying over its manual mesh axes too."""
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    if missing:
        array = jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying")
    return weakly_typed(array) if aval.weak_type else array


def cache_while_alive(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache by the arguments and JAX's tracing context, for as long as the first one lives."""
    cached = cache(lambda: late("jax._src.util", "weakref_lru_cache")(function))
    return wraps(function)(lambda *args: cached()(*args))


def wrap_function(function: Callable[..., Any], debug_info: Any) -> Any:
    """In the form in which JAX holds the functions that it has yet to trace."""
    return late("jax._src.linear_util", "wrap_init")(function, debug_info=debug_info)


def trace(
    function: Callable[..., Sequence[Any]],
    avals: Sequence[Any],
    *,
    like: Any = None,
    named_after: Callable[..., Any] | None = None,
    final: bool = False,
) -> tuple[Any, list[Any]]:
    """An open jaxpr and its constants. Errors name the jaxpr ``like``, or ``named_after``.

    A ``final`` one is ready to be lowered: it has no operations that only transformations know.
    """
    describe = late("jax._src.api_util", "debug_info")
    info = like.debug_info if like else describe("accelerate", named_after or function, (), {})
    wrapped = wrap_function(function, info.with_unknown_names())
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(wrapped, list(avals), lower=final)
    return jaxpr, list(consts)


def without_dead_code(jaxpr: Any) -> Any:
    """As ``jit`` prunes it before lowering, but with all of its inputs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def evaluate(jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
    """``arrays`` are the constants and then the arguments."""
    count = len(jaxpr.constvars)
    return list(private_core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:]))


def caching_by_metadata_too() -> AbstractContextManager[Any]:
    """Inside, the persistent compilation cache tells programs with different scopes apart."""
    return late("jax._src.config", "compilation_cache_include_metadata_in_key")(True)


def is_program(value: Any) -> bool:
    """Whether it is a jaxpr, open or closed. Newer versions have one class for both."""
    return type(value).__name__ in ("Jaxpr", "ClosedJaxpr")


def split_program(program: Any) -> tuple[Any, list[Any]]:
    """A jaxpr, and the values of its first inputs."""
    return getattr(program, "jaxpr", program), list(getattr(program, "consts", ()))


def program_like(model: Any, jaxpr: Any, consts: Sequence[Any]) -> Any:
    """The inverse of ``split_program(model)``."""
    return type(model)(jaxpr, list(consts)) if hasattr(model, "consts") else jaxpr


def with_inputs(jaxpr: Any, constvars: Sequence[Any], invars: Sequence[Any]) -> Any:
    """The same inputs, divided otherwise."""
    body = jaxpr.outvars, jaxpr.eqns, jaxpr.effects, jaxpr.debug_info, jaxpr.is_high
    return private_core.Jaxpr(constvars, invars, *body)


def map_programs(change: Callable[[Any], Any], value: Any) -> Any:
    """``value`` with the programs in its tuples and dictionaries changed, or itself if none is."""
    if is_program(value):
        return change(value)
    if not isinstance(value, dict | tuple):
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    after = [map_programs(change, item) for item in before]
    if all(map(operator.is_, before, after)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, after, strict=True))
    return tuple.__new__(type(value), after)


def map_equations(change: Callable[[JaxprEqn], JaxprEqn], program: Any) -> Any:
    """A program with each equation changed, or the same program if none is."""
    jaxpr, consts = split_program(program)
    equations = list(map(change, jaxpr.eqns))
    if all(map(operator.is_, equations, jaxpr.eqns)):
        return program
    return program_like(program, jaxpr.replace(eqns=equations), consts)


def current_trace() -> Any:
    return private_core.trace_ctx.trace


def under_trace(trace: Any) -> AbstractContextManager[Any]:
    return private_core.set_current_trace(trace)


def return_to_trace(trace: Any) -> None:
    """An interrupt while JAX enters or leaves a trace leaves it inside, making tracers for good."""
    private_core.trace_ctx.set_trace(trace)


def trace_state() -> Any:
    """What Flax notes in an object, to know later whether it is under the same trace."""
    return late("jax.extend.core", "get_opaque_trace_state")()


def is_tracer_of(value: Any, owner: Any) -> bool:
    return issubclass(type(value), private_core.Tracer) and value._trace is owner


# With the flags `jax_custom_jvp3`, `jax_custom_vjp3` and `jax_remat3`, all of these have the same
# primitive, whose one parameter is an object that says what it does: an operation. We show each
# class of them under the name of the primitive that it replaces.
_OPERATIONS = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
    "CheckpointName": "name",
    "CheckpointNameFwd": "name",
}
# Their parameters that hold a user's rules as Python functions, and whether those see tangents.
PYTHON_RULES = {"fwd": False, "bwd": True, "jvp_rule": True, "jvp_fun": True}


def _operation(eqn: JaxprEqn) -> Any:
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def is_operation(eqn: JaxprEqn) -> bool:
    """Whether it has the form that those flags give."""
    return _operation(eqn) is not None


def _known_operation(eqn: JaxprEqn) -> Any:
    operation = _operation(eqn)
    return operation if type(_unmapped(operation)).__name__ in _OPERATIONS else None


def _is_mapped(operation: Any) -> bool:
    """Before JAX 0.12, ``vmap`` wraps a custom derivative and leaves its program as it is."""
    return type(operation).__name__ == "VmapOf"


def _unmapped(operation: Any) -> Any:
    while _is_mapped(operation):
        # A program that names the mapped axis cannot be traced again outside that `vmap`.
        named = private_core.NamedAxisEffect(operation.axis_data.name)
        if any(named in jaxpr.effects for jaxpr in programs_among(operation.prim)):
            break
        operation = operation.prim
    return operation


def name_of(eqn: JaxprEqn) -> str:
    if not is_operation(eqn):
        return eqn.primitive.name
    kind = type(_unmapped(_operation(eqn))).__name__
    return _OPERATIONS.get(kind, kind)


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    """For an equation that ``name_of`` renames, with its program where that primitive has it."""
    if not (operation := _known_operation(eqn)):
        return eqn.params
    params = dict(_unmapped(operation).params)
    if "traced" in params:
        params["call_jaxpr"] = params.pop("traced").jaxpr
    while _is_mapped(operation):
        axes = jax.tree.leaves((operation.in_dims, operation.out_dim), lambda axis: axis is None)
        params["mapped_axes"] = *params.get("mapped_axes", ()), tuple(axes)
        operation = operation.prim
    return params


def with_params(eqn: JaxprEqn, params: dict[str, Any]) -> JaxprEqn:
    """The inverse of ``params_of``, for an equation that holds a program."""
    operation = _known_operation(eqn)
    return eqn.replace(
        params={"_prim": _operation_with(operation, params, ())} if operation else params
    )


def _operation_with(operation: Any, params: Mapping[str, Any], operands: Sequence[Any]) -> Any:
    if _is_mapped(operation):
        changes = {"prim": _operation_with(operation.prim, params, operands)}
    elif "name" in params:
        return type(operation)(params["name"], jax.typeof(operands[0]))
    elif "call_jaxpr" not in params:
        return type(operation)(**params)
    elif params["call_jaxpr"] is operation.traced.jaxpr:
        return operation
    else:
        traced = copy.copy(operation.traced)
        traced._params, traced._lojax = {**traced._params, "jaxpr": params["call_jaxpr"]}, None
        changes = {key: params[key] for key in operation.params if key in params}
        changes["traced"] = traced
    changed = copy.copy(operation)
    vars(changed).update(changes, params={**operation.params, **changes})
    return changed


def programs_among(value: Any) -> Iterator[Any]:
    """Every open jaxpr in an equation's parameters, whatever the primitive."""
    if is_program(value):
        yield split_program(value)[0]
    elif isinstance(value, jax.stages.Traced):
        yield from programs_among(value.jaxpr)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from programs_among(item)
    elif hasattr(value, "in_avals"):  # An operation, be it JAX's or a user's.
        yield from programs_among(getattr(value, "params", None))


def jvp_program(eqn: JaxprEqn) -> tuple[Any, list[Any]]:
    """The rule of a ``custom_jvp_call`` of one operand, from it and its tangent, and constants."""
    if not (operation := _operation(eqn)):
        jaxpr, consts, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(False)
        return jaxpr, consts

    def rule(*pair: Any) -> list[Any]:
        return jax.tree.leaves(operation.jvp(*(operation.in_tree.unflatten([x]) for x in pair)))

    return trace(rule, [eqn.invars[0].aval] * 2)


# (policy, *operands, **params) -> the results, the arrays to save, and a function that gives the
# results again from those arrays and the operands.
RematRule = Callable[..., tuple[Sequence[Any], Any, Callable[..., Sequence[Any]]]]


def register_remat_rule(primitive: Primitive, rule: RematRule) -> None:
    """With ``jax_remat3``, a checkpoint's policy is asked only by primitives with such a rule."""

    def adapted(context: Any, /, *operands: Any, **params: Any) -> tuple[Any, ...]:
        policy = getattr(context, "policy", context)  # Since JAX 0.11 it is a trace.
        results, saved, redo = rule(policy, *operands, **params)
        if jax.version.__version_info__ < (0, 12):
            return results, partial(redo, saved)
        return results, saved, redo

    # This runs at import. Without the table, the primitive is merely computed again.
    with suppress(RuntimeError):
        late("jax._src.interpreters.remat", "rules")[primitive] = adapted


def bind(eqn: JaxprEqn, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """The results of an equation's primitive, given parameters as ``params_of`` gives them."""
    if operation := _known_operation(eqn):
        params = {"_prim": _operation_with(operation, params, operands)}
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def has_side_effects(eqn: JaxprEqn) -> bool:
    """Whether it must run, and in its turn. To use a named axis is not a side effect."""
    return any(
        not isinstance(effect, private_core.NamedAxisEffect) for effect in eqn.effects
    ) or any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether it is a ``jit`` that does nothing but call its program."""
    params = eqn.params
    return (
        eqn.primitive.name == "jit"
        and not (params["jaxpr"].consts or params["compiler_options_kvs"])
        and all(
            isinstance(given, late("jax._src.named_sharding", "UnspecifiedValue"))
            for given in (*params["in_shardings"], *params["out_shardings"])
        )
        and all(given is None for given in (*params["in_layouts"], *params["out_layouts"]))
    )


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are the same at each step, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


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
    _conversion()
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
