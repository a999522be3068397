"""Running the rule of a custom derivative when differentiation would, and not when a trace would.

Differentiation calls the rule at once, in place of the function. A trace calls the function, and
the rule long afterwards, when its closure, a scope or a count of random keys may have moved on.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.interpreters import ad

from jax_mkl.core import compat

_JAX_FOLDER = str(Path(jax.__file__).parent / "_src")


def is_jaxs_own(function: Any) -> bool:
    """Of a ``custom_jvp``. Those of JAX, such as a ReLU's, read no state, and so can wait."""
    return (function.debug_info.func_filename or "").startswith(_JAX_FOLDER)


def is_traced_in(eqn: Any, name: str) -> bool:
    """Whether the equation was made while JAX's function of this name ran."""
    traceback = eqn.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else ()
    return any(code.co_name == name and code.co_filename.startswith(_JAX_FOLDER) for code in codes)


def jvp_traced_now(function: Any, rule: Any, operands: Sequence[Any]) -> tuple[Any, Any]:
    """Stand-ins for both, which run none of the user's Python."""
    avals = list(map(jax.typeof, operands))
    tangent_avals = [aval.to_tangent_aval() for aval in avals]
    replay = _traced(rule.call_wrapped, [*avals, *tangent_avals], rule)

    def primal(*arrays: Any) -> list[Any]:
        results = replay(*arrays, *map(ad.zeros_like_aval, tangent_avals))
        return results[: len(results) // 2]

    return _pruned(primal, avals, function), compat.wrap_function(replay, rule.debug_info)


def vjp_traced_now(
    function: Any, rule: Any, operands: Sequence[Any], out_trees: Callable[[], Any]
) -> tuple[Any, Any]:
    """Likewise. The forward rule takes a flag after each operand, and gives its residuals first."""

    def forward(*arrays: Any) -> Any:
        return rule.call_wrapped(*(item for array in arrays for item in (array, True)))

    avals = list(map(jax.typeof, operands))
    replay = _traced(forward, avals, rule)
    count = out_trees()[0].num_leaves

    def primal(*arrays: Any) -> list[Any]:
        results = replay(*arrays)
        return results[len(results) - count :]

    flagged = compat.wrap_function(lambda *args: replay(*args[::2]), rule.debug_info)
    return _pruned(primal, avals, function), flagged


def _traced(call: Callable[..., Any], avals: Sequence[Any], like: Any) -> Callable[..., list[Any]]:
    jaxpr, consts = compat.trace(call, avals, like=like)
    return lambda *arrays: compat.evaluate(jaxpr, [*consts, *arrays])


def _pruned(call: Callable[..., Any], avals: Sequence[Any], like: Any) -> Any:
    jaxpr, consts = compat.trace(call, avals, like=like)
    jaxpr = compat.without_dead_code(jaxpr)
    return compat.wrap_function(
        lambda *arrays: compat.evaluate(jaxpr, [*consts, *arrays]), like.debug_info
    )
