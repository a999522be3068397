"""Compiled programs for accelerated functions that are called outside ``jit``.

Only running a Python function shows what it reads, so it is run at every call, as it would be
without us. What is kept is everything after that: the rewriting and the compilation, under a key
that describes the traced program. Arrays are that program's arguments, so none goes stale.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jax_mkl.core import compat
from jax_mkl.rewrite import labels
from jax_mkl.rewrite.interpreter import Rewriter

_MOST_PROGRAMS = 128
# These are made anew by every trace, and play no part where no derivative is taken.
_FOR_DERIVATIVES = frozenset(
    {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "out_trees", "policy", "remat_rules", "bwd_accums"}
).union(compat.PYTHON_RULES)


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    item: Any = field(compare=False)


def compiled(rewriter: Rewriter, jaxpr: Any) -> Callable[..., list[Any]]:
    """A function of the constants of ``jaxpr``, which must not be tracers."""
    if any("callback" in eqn.params for eqn in jaxpr.eqns):
        # A callback is a new closure each time, so the program could never be used again.
        return lambda *consts: rewriter.run(jaxpr, consts)
    return _compiled(rewriter, _Keyed(_describe(jaxpr), jaxpr))


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _compiled(rewriter: Rewriter, program: _Keyed) -> Callable[..., list[Any]]:
    def accelerated(*consts: Any) -> list[Any]:
        return rewriter.run(program.item, consts)

    return jax.jit(accelerated)


def _describe(jaxpr: Any) -> Hashable:
    inputs = (*jaxpr.constvars, *jaxpr.invars)
    numbers = {var: number for number, var in enumerate(inputs)}

    def name(atom: Any) -> Hashable:
        return (atom.aval, _frozen(atom.val)) if isinstance(atom, Literal) else numbers[atom]

    steps = []
    for eqn in jaxpr.eqns:
        given = compat.params_of(eqn).items()
        params = tuple((k, _frozen(v)) for k, v in given if k not in _FOR_DERIVATIVES)
        kind = eqn.primitive, compat.name_of(eqn)
        steps.append((kind, tuple(map(name, eqn.invars)), params, eqn.ctx, labels.describe(eqn)))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return tuple(var.aval for var in inputs), tuple(steps), tuple(map(name, jaxpr.outvars))


@compat.cache_while_alive
def _describe_nested(program: Any) -> Hashable:
    jaxpr, consts = compat.split_program(program)
    return _describe(jaxpr), _frozen(consts)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return type(value), *map(_frozen, value)
    if compat.is_program(value):
        return _describe_nested(value)
    if isinstance(value, jax.Array):
        return _Keyed(id(value), value)
    if isinstance(value, float | complex) or hasattr(value, "__array__"):
        # By its bytes, which tell 0.0 from -0.0 and find NaN equal to itself.
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return _Keyed(id(value), value)
    return type(value).__name__, value
