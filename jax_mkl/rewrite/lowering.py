"""The hook at lowering, which sees each whole program once, after all transformations.

It rewrites what no derivative has passed through: programs without one, and the rest of a step.
Then it fuses neighbouring ops of ours.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_mkl.core import compat
from jax_mkl.core.backend import DEFAULT_BACKEND
from jax_mkl.core.compat import hooks
from jax_mkl.core.primitive import OPS
from jax_mkl.rewrite import calls, fusion, labels, options, safety
from jax_mkl.rewrite.fusion import totals
from jax_mkl.rewrite.hook import Hook
from jax_mkl.rewrite.interpreter import Rewriter

# What their programs mean to a transformation is not ours to keep right, so they wait until here.
_ENTERED_LAST = frozenset({"custom_linear_solve", "custom_vmap_call", "linear_call"})

# The jaxpr that is being lowered, and the one that JAX gave us.
_stand_in: ContextVar[list[Any] | None] = ContextVar("stand_in", default=None)
_witness: ContextVar[list[Any] | None] = ContextVar("witness", default=None)


def find_hooks() -> Iterator[Hook]:
    for (namespace, name), ours in [
        (hooks.lowering_site(), _lower),
        (hooks.expansion_site(), _expand),
        (hooks.constants_site(), _list_constants),
    ]:
        yield Hook.replacing(namespace, name, partial(ours, namespace[name]))


def self_test() -> None:
    """A program must reach the hook, and lower once it has been traced again."""
    seen: list[Any] = []
    _witness.set(seen)
    program = jax.make_jaxpr(lax.neg)(jax.ShapeDtypeStruct((2,), "float32"))
    if not ("negate" in hooks.lower_without_devices(program) and seen):
        raise LookupError("programs do not pass through the hook")


def _lower(stock: Callable[..., Any], name: str, program: Any, /, *args: Any, **kw: Any) -> Any:
    def lower(program: Any) -> Any:
        return stock(name, program, *args, **kw)

    def rewritten() -> Any:
        improved = _improved(program)
        if not kw["num_const_args"]:
            return lower(improved)
        token = _stand_in.set([compat.split_program(each)[0] for each in (improved, program)])
        try:
            return lower(improved)
        finally:
            _stand_in.reset(token)

    token = options.is_lowering.set(True)
    try:
        if tuple(kw["platforms"]) != ("cpu",):
            return lower(program)
        if (seen := _witness.get()) is not None:
            seen.append(program)
            return lower(_retraced(program, Rewriter("xla")))
        return safety.rewritten_or_stock(name, rewritten, lambda: lower(_on_xla(program, False)))
    finally:
        options.is_lowering.reset(token)


def _list_constants(stock: Callable[[Any], Any], jaxpr: Any) -> Any:
    """JAX has already settled which constants it passes to the program, and in what order."""
    ours, given = _stand_in.get() or (None, None)
    return stock(given if jaxpr is ours else jaxpr)


def _expand(stock: Callable[..., Any], program: Any, /, *args: Any, **kw: Any) -> Any:
    """A program in JAX's new forms must be rewritten while it still has them."""
    chosen = options.in_force()
    if chosen and program.is_high:
        program = _before_expansion(program, Rewriter(DEFAULT_BACKEND, winograd=chosen.winograd))
    token = options.is_lowering.set(True)
    try:
        return stock(program, *args, **kw)
    finally:
        options.is_lowering.reset(token)


def _before_expansion(program: Any, rewriter: Rewriter) -> Any:
    jaxpr, _ = compat.split_program(program)

    def rewritten() -> Any:
        return calls.rewritten(program, rewriter) if rewriter.changes(jaxpr) else program

    return safety.rewritten_or_stock(jaxpr.debug_info.func_name, rewritten, lambda: program)


def _improved(program: Any) -> Any:
    """For a program that is lowered for the CPU alone."""
    if enabled := options.process.enabled:
        rewriter = Rewriter(DEFAULT_BACKEND, winograd=enabled.winograd)
        program = _entered_last(rewriter, {}, True, program)
    # The hook outlives an accelerated call, which must not change the programs that come after it.
    is_wanted = enabled or labels.holds_settled(compat.split_program(program)[0])
    return fusion.fuse(totals.take_out(program, bool(enabled))) if is_wanted else program


def _rewritten(program: Any, rewriter: Rewriter) -> Any:
    is_changed = rewriter.changes(compat.split_program(program)[0])
    return _retraced(program, rewriter) if is_changed else program


def _retraced(program: Any, rewriter: Rewriter) -> Any:
    new = calls.retraced(program, rewriter, final=True)
    # A program may be lowered under other settings than it was traced with, such as 64-bit mode.
    for before, after in zip(program.out_avals, new.out_avals, strict=True):
        if getattr(before, "dtype", None) != getattr(after, "dtype", None):
            raise TypeError(f"a result would change from {before} to {after}")
    return new


def _entered_last(rewriter: Rewriter, done: dict[Any, Any], rewrites: bool, program: Any) -> Any:
    """``done`` keeps a program that is called twice one object, which JAX lowers once."""

    def visit(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.name == "shard_map":  # Its programs cannot be traced outside it.
            return eqn
        enter = partial(_entered_last, rewriter, done, eqn.primitive.name in _ENTERED_LAST)
        params = compat.map_programs(enter, eqn.params)
        return eqn if params is eqn.params else eqn.replace(params=params)

    if (program, rewrites) not in done:
        entered = compat.map_equations(visit, program)
        done[program, rewrites] = _rewritten(entered, rewriter) if rewrites else entered
    return done[program, rewrites]


def _on_xla(program: Any, is_replacement: bool) -> Any:
    """With each op that an earlier rewrite put in as its ``lax`` formula."""

    def visit(eqn: JaxprEqn) -> JaxprEqn:
        label = labels.read(eqn.source_info.name_stack, labels.REPLACEMENT)
        replaces = is_replacement or label is not None
        if replaces and eqn.primitive in OPS:
            return eqn.replace(params={**eqn.params, "backend": "xla"})
        params = compat.map_programs(lambda held: _on_xla(held, replaces), eqn.params)
        return eqn if params is eqn.params else eqn.replace(params=params)

    return compat.map_equations(visit, program)
