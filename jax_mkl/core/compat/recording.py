"""Tracing a function that is being differentiated, in a way that its Python cannot tell.

Under ``jit``, a function may keep any value that has no tangent: in an object, in a cache, or in
the closure of a custom derivative. A plain trace would leave a dead tracer there. So a recording
notes which of its tracers are still held, and hands each one its real value on being evaluated.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Effect, JaxprEqn, Literal, Primitive, new_jaxpr_eqn
from jax.interpreters import ad

from jax_mkl.core import compat
from jax_mkl.core.compat import custom_rules
from jax_mkl.core.compat.hooks import staging_trace

# Takes a tracer that cannot be turned into its real value, and that value.
Replace = Callable[[Any, Any], None]


class _HandOver(Primitive):
    """Calls Python with its operand, in whichever interpreter meets it. It is never staged."""

    multiple_results = True

    def bind(self, value: Any, /, *, to: Callable[[Any], None]) -> list[Any]:
        to(value)
        return []


_HAND_OVER, _MUST_RUN = _HandOver("hand_over"), frozenset({Effect()})


@cache
def _watching_trace() -> Any:
    """A class of traces that have a weak reference to each tracer that they have given out."""
    staging = compat.late("jax._src.interpreters.partial_eval", "DynamicJaxprTrace")

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(trace: Any, /, *args: Any, **kwargs: Any) -> Any:
            results = method(trace, *args, **kwargs)
            each = [results] if isinstance(results, jax.core.Tracer) else results
            if hasattr(each, "__len__") and not hasattr(each, "shape"):
                trace.given += (weakref.ref(x) for x in each if compat.is_tracer_of(x, trace))
            return results

        return call

    # A rule with symbolic zeros must be told exactly which operands have tangents, so it waits. So
    # does one that raises, since it may turn out not to be needed.
    def custom_jvp(
        trace: Any, primitive: Any, function: Any, rule: Any, operands: Any, /, **params: Any
    ) -> Any:
        can_wait = params["symbolic_zeros"] or custom_rules.is_jaxs_own(function)
        if not can_wait and _may_have_tangents(trace, operands):
            with suppress(Exception):
                function, rule = custom_rules.jvp_traced_now(function, rule, operands)
        return staging.process_custom_jvp_call(trace, primitive, function, rule, operands, **params)

    def custom_vjp(trace: Any, primitive: Any, /, *args: Any, **params: Any) -> Any:
        (function, rule, backward, operands), trees = args, params["out_trees"]
        if not params["symbolic_zeros"] and _may_have_tangents(trace, operands):
            with suppress(Exception):
                function, rule = custom_rules.vjp_traced_now(function, rule, operands, trees)
        return staging.process_custom_vjp_call(
            trace, primitive, function, rule, backward, operands, **params
        )

    names = [name for name in dir(staging) if name.startswith(("process_", "stage_value"))]
    methods = {name: watched(getattr(staging, name)) for name in names}
    methods["process_custom_jvp_call"] = watched(custom_jvp)
    methods["process_custom_vjp_call"] = watched(custom_vjp)
    # A tracer that has leaked raises when the one that it stands for would.
    methods["is_valid"] = lambda trace: trace.parent_trace.is_valid()
    return type("Recording", (staging,), methods)


def _may_have_tangents(trace: Any, values: Sequence[Any]) -> bool:
    """Whether a chain of floats with no ``stop_gradient`` leads to them from a primal."""
    stack, seen = list(values), set()
    while stack:
        value = stack.pop()
        if compat.is_tracer_of(value, trace.parent_trace):
            return True
        if not compat.is_tracer_of(value, trace) or id(value) in seen or not _is_float(value):
            continue
        seen.add(id(value))
        if value.parent is None:
            stack.append(trace.get_const(value))
        elif value.parent.primitive.name != "stop_gradient":
            stack += value.parent.in_tracers
    return False


def _is_float(typed: Any) -> bool:
    return bool(jax.dtypes.issubdtype(getattr(typed.aval, "dtype", bool), jax.numpy.inexact))


class Recording:
    """Make it under the trace that differentiates. Then ``run``, ``close`` and evaluate."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._differentiating, self._staging = compat.current_trace(), staging_trace()
        describe = compat.late("jax._src.api_util", "debug_info")
        self._info = describe("jit", function, (), {}).with_unknown_names()
        self._trace = _watching_trace()(self._info, parent_trace=self._differentiating)
        self._trace.given = []
        self._outputs: list[Any] = []
        self._leaves: list[Any] = []
        self._structure: Any = None
        self.held: list[Any] = []  # The tracers that outlive the call and may have no tangent.

    def run(self, *args: Any) -> None:
        with compat.under_trace(self._trace), source_info_util.reset_name_stack():
            result = self._function(*args)
        leaves, self._structure = jax.tree.flatten(result)
        self._outputs = [leaf for leaf in leaves if compat.is_tracer_of(leaf, self._trace)]
        self._leaves = [None if compat.is_tracer_of(x, self._trace) else x for x in leaves]

    def close(self, replace: Replace) -> tuple[Any, list[Any]]:
        """The jaxpr and the constants of all that has run, also if an error stopped it."""
        count, trace = len(self._outputs), self._trace
        given = [reference for reference in trace.given if reference() is not None]
        tracers = [*self._outputs, *(reference() for reference in given)]
        jaxpr, consts = trace.to_jaxpr(tracers, self._info, source_info_util.current())
        _let_go(tracers)
        self._outputs.clear()
        trace.invalidate()

        inputs = zip((*jaxpr.constvars, *jaxpr.invars), consts, strict=True)
        with_tangents = {var for var, value in inputs if self._has_tangent(value)}
        pairs = zip(jaxpr.outvars[count:], (reference() for reference in given), strict=True)
        held = [(atom, tracer) for atom, tracer in pairs if tracer is not None]
        if held:
            _spread_tangents(jaxpr.eqns, with_tangents)
        hand_overs: dict[Any, list[JaxprEqn]] = {}
        for atom, tracer in held:
            key = None if isinstance(atom, Literal) else atom
            if key not in with_tangents:
                params = {"to": partial(self._hand_over, replace, len(self.held))}
                self.held.append(tracer)
                equation = new_jaxpr_eqn([atom], [], _HAND_OVER, params, _MUST_RUN)
                hand_overs.setdefault(key, []).append(equation)
        equations = list(_interleaved(jaxpr, hand_overs))
        return jaxpr.replace(eqns=equations, outvars=jaxpr.outvars[:count]), list(consts)

    def result(self, outputs: Sequence[Any]) -> Any:
        """What the function returned, given the outputs of its jaxpr."""
        each = map(self._as_tracer, outputs)
        return self._structure.unflatten(next(each) if x is None else x for x in self._leaves)

    def _as_tracer(self, value: Any) -> Any:
        """Evaluation gives a constant as a number or a NumPy array, where JAX gave a tracer."""
        if isinstance(value, jax.core.Tracer):
            return value
        return self._staging.to_jaxpr_tracer(value, source_info_util.current())

    def _has_tangent(self, value: Any) -> bool:
        return compat.is_tracer_of(value, self._differentiating)

    def _hand_over(self, replace: Replace, index: int, value: Any) -> None:
        tracer = self.held[index]
        if self._has_tangent(value):
            return  # It has leaked, and would have without us.
        value = self._as_tracer(value)
        if type(value) is not type(tracer):
            replace(tracer, value)
            return
        for base in type(tracer).__mro__:
            for slot in vars(base).get("__slots__", ()):
                if slot != "__weakref__" and hasattr(value, slot):
                    setattr(tracer, slot, getattr(value, slot))
        # A trace forgets a constant when its own tracer for that dies.
        weakref.finalize(tracer, id, value)
        if isinstance(value._trace, _watching_trace()):
            value._trace.given.append(weakref.ref(tracer))


def _let_go(tracers: list[Any]) -> None:
    """A tracer keeps alive all that it was computed from."""
    while tracers:
        tracers.pop().parent = None


def _interleaved(jaxpr: Any, after: Mapping[Any, list[JaxprEqn]]) -> Iterator[JaxprEqn]:
    """Each comes as early as it can, since the very next equation's rule may need it."""
    for var in (None, *jaxpr.constvars, *jaxpr.invars):
        yield from after.get(var, ())
    for eqn in jaxpr.eqns:
        yield eqn
        for var in eqn.outvars:
            yield from after.get(var, ())


def _spread_tangents(equations: Sequence[JaxprEqn], with_tangents: set[Any]) -> None:
    """Add the variables that are sure to have a tangent."""
    for eqn in equations:
        reads_one = any(v in with_tangents for v in eqn.invars if not isinstance(v, Literal))
        if reads_one and len(eqn.outvars) == 1 and _keeps_tangents(eqn):
            with_tangents.add(eqn.outvars[0])


def _keeps_tangents(eqn: JaxprEqn) -> bool:
    rule = ad.primitive_jvps.get(eqn.primitive)
    is_flat = getattr(rule, "func", None) is compat.late("jax._src.interpreters.ad", "zero_jvp")
    if is_flat or not all(map(_is_float, eqn.outvars)):
        return False
    if compat.name_of(eqn) in ("custom_jvp_call", "custom_vjp_call"):
        return True
    return eqn.primitive.name not in ("stop_gradient", "sign") and all(
        map(_passes_tangents, compat.programs_among(eqn.params))
    )


@compat.cache_while_alive
def _passes_tangents(jaxpr: Any) -> bool:
    with_tangents = {*jaxpr.constvars, *jaxpr.invars}
    _spread_tangents(jaxpr.eqns, with_tangents)
    return all(not isinstance(var, Literal) and var in with_tangents for var in jaxpr.outvars)
