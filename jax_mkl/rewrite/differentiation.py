"""The hook around differentiation. It rewrites a function before JAX takes its norms apart."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from jax_mkl.core import compat
from jax_mkl.core.backend import using
from jax_mkl.core.compat import hooks
from jax_mkl.core.compat.recording import Recording
from jax_mkl.core.primitive import OPS
from jax_mkl.rewrite import calls, labels, loops, options, safety
from jax_mkl.rewrite.graph import Graph
from jax_mkl.rewrite.holders import Holders
from jax_mkl.rewrite.hook import Hook
from jax_mkl.rewrite.interpreter import Rewriter

# The primitives whose programs are compiled whole even where they are called eagerly.
_COMPILED = frozenset({"jit", "scan", "while", "cond"})
_MENTIONS_TRACING = re.compile(r"[Tt]rac(er|ed|ing)")


def find_hooks() -> Iterator[Hook]:
    for namespace, name in hooks.differentiation_sites():
        yield Hook.replacing(namespace, name, functools.partial(_differentiate, namespace[name]))
    # `checkify` comes after differentiation, and must still find a NaN that a layer makes.
    rules, check = hooks.nan_checks()
    for primitive in OPS:
        yield Hook.replacing(rules, primitive, functools.partial(check, primitive))


def self_test() -> None:
    """Both modes must reach the hook, hand labels on, and leave a kept value usable."""

    def step(x: jax.Array) -> Any:
        kept = []

        def square(y: jax.Array) -> jax.Array:
            kept.append(lax.neg(x))
            return lax.mul(y, y)

        return jax.vjp(square, x)[1](x), jax.jvp(square, (x,), (x,)), lax.add(*kept)

    with options.accelerating(options.Options()), using("xla"):
        program = jax.make_jaxpr(step)(jax.ShapeDtypeStruct((2,), "float32"))
    scopes = [eqn.source_info.name_stack for eqn in program.eqns if eqn.primitive is lax.mul_p]
    if not (scopes and all(map(labels.is_settled, scopes))):
        raise LookupError("derivatives do not pass through the hook")
    if program.consts:
        raise LookupError("a value that the function kept was lost")


def _differentiate(
    stock: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not (chosen := options.in_force()):
        return stock(function, *args, **kwargs)
    call = _call_staged if hooks.staging_trace() else _call_eagerly

    @functools.wraps(function, updated=[])
    def rewritten(*primals: Any) -> Any:
        return call(Rewriter.for_this_trace(chosen.winograd), function, primals)

    return stock(rewritten, *args, **kwargs)


def _call_staged(rewriter: Rewriter, function: Callable[..., Any], primals: Any) -> Any:
    recording = Recording(function)
    holders, has_returned = Holders(recording.held), False
    try:
        recording.run(*primals)
        has_returned = True
        return recording.result(rewriter.run(*recording.close(holders.replace)))
    except Exception as error:
        if not has_returned:
            with suppress(Exception):  # What ran before the error has happened, as without us.
                compat.evaluate(*recording.close(holders.replace))
        may_be_ours = has_returned or _MENTIONS_TRACING.search(str(error))
        if isinstance(error, Warning) or not may_be_ours:
            raise
        first = error
    # Without the recording, JAX either does better or says in its own words what is wrong.
    try:
        return function(*primals)
    except Exception as error:
        if type(error) is type(first):
            raise
    raise first  # The first call has left the function's state unfit for a second.


def _call_eagerly(rewriter: Rewriter, function: Callable[..., Any], primals: Any) -> Any:
    """The function's Python sees real values, so only the programs that it calls are rewritten."""
    trace = compat.current_trace()
    process = trace.process_primitive

    def process_rewritten(primitive: Any, operands: Any, params: dict[str, Any], /) -> Any:
        if (
            primitive.name in _COMPILED
            and any(compat.is_tracer_of(operand, trace) for operand in operands)
            and not labels.is_settled(source_info_util.current_name_stack())
        ):
            with compat.under_trace(trace):
                if primitive.name == "scan" and (parts := _in_parts(rewriter, operands, params)):
                    return compat.evaluate(parts[0], [*parts[1], *operands])
                params = compat.map_programs(lambda held: _settled(held, rewriter), params)
        return process(primitive, operands, params)

    trace.process_primitive = process_rewritten
    try:
        return function(*primals)
    finally:
        del trace.process_primitive


def _in_parts(rewriter: Rewriter, operands: Any, params: dict[str, Any]) -> Any:
    """A jaxpr and its constants to run in place of a scan, if work is taken out of that."""
    others = tuple((name, value) for name, value in params.items() if name != "jaxpr")
    return _restructured(params["jaxpr"], rewriter, tuple(map(jax.typeof, operands)), others)


@compat.cache_while_alive
def _restructured(body: Any, rewriter: Rewriter, avals: Any, params: Any) -> Any:
    scan, _ = compat.trace(functools.partial(lax.scan_p.bind, jaxpr=body, **dict(params)), avals)

    def rewritten() -> Any:
        graph = Graph(scan)
        loops.restructure(graph, rewriter.backend, rewriter.pending)
        return graph.is_expanded and compat.trace(lambda *xs: rewriter.run(scan, xs), avals)

    return safety.rewritten_or_stock("scan", rewritten, lambda: None)


@compat.cache_while_alive
def _settled(program: Any, rewriter: Rewriter) -> Any:
    jaxpr, _ = compat.split_program(program)

    def stock() -> Any:
        # Of a copy, since the program itself as the result would keep its entry alive for good.
        return labels.settled(compat.program_like(program, jaxpr.replace(), program.consts))

    def rewritten() -> Any:
        return calls.rewritten(program, rewriter) if rewriter.changes(jaxpr) else stock()

    return safety.rewritten_or_stock(jaxpr.debug_info.func_name, rewritten, stock)
