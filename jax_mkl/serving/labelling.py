"""Telling the patterns which products have weights that never change."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from jax_mkl.core import compat
from jax_mkl.rewrite import calls
from jax_mkl.rewrite.patterns import frozen_weights
from jax_mkl.serving import folding

CALLS = frozenset(
    {"jit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"}
)
_PRODUCTS = ("dot_general", "conv_general_dilated")
_ARITHMETIC = ("add", "sub", "mul", "div")


def known_inputs(eqn: Any, is_known: Sequence[bool]) -> list[list[bool]]:
    """For each of the equation's programs, which inputs are the same whenever it runs."""
    name, params, flags = compat.name_of(eqn), compat.params_of(eqn), list(is_known)
    if name == "scan":
        fixed, carried = compat.scan_counts(params)
        is_unrolled = folding.is_stack_of_layers(eqn, flags)
        scanned = [known and is_unrolled for known in flags[fixed + carried :]]
        return [[*flags[:fixed], *[False] * carried, *scanned]]
    if name == "while":
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        carried_flags = [False] * (len(flags) - end)
        return [flags[:middle] + carried_flags, flags[middle:end] + carried_flags]
    if name == "cond":
        return [flags[1:]] * len(params["branches"])
    return [flags] if name in CALLS and "mapped_axes" not in params else []


def labelled(jaxpr: Any, is_known: Sequence[bool]) -> tuple[Any, list[bool]]:
    """``is_known`` is for the last inputs. Those before are constants. Also gives the outputs'."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    flags = [*[True] * (len(inputs) - len(is_known)), *is_known]
    known = {var for var, flag in zip(inputs, flags, strict=True) if flag}

    def has_value(atom: Any) -> bool:
        return isinstance(atom, Literal) or atom in known

    def visit(eqn: Any) -> Any:
        operands = list(map(has_value, eqn.invars))
        if all(operands) and folding.can_fold(eqn):
            known.update(eqn.outvars)
            return eqn
        if eqn.primitive.name in _PRODUCTS and any(operands):
            return frozen_weights.labelled(eqn, operands.index(True))
        if eqn.primitive.name in _ARITHMETIC and not any(operands):
            return frozen_weights.labelled_as_varying(eqn)
        if not (inner := known_inputs(eqn, operands)):
            return eqn
        name, params, new = compat.name_of(eqn), compat.params_of(eqn), {}
        for program, each in zip(calls.programs_in(name, params), inner, strict=True):
            new[id(program)], results = labelled(program, each)
            if name in CALLS:
                known.update(var for var, flag in zip(eqn.outvars, results, strict=True) if flag)

        def changed(program: Any) -> Any:
            old, consts = compat.split_program(program)
            is_same = new.get(id(old), old) is old
            return program if is_same else compat.program_like(program, new[id(old)], consts)

        after = compat.map_programs(changed, params)
        return eqn if after is params else compat.with_params(eqn, after)

    equations = list(map(visit, jaxpr.eqns))
    is_same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
    return jaxpr if is_same else jaxpr.replace(eqns=equations), list(map(has_value, jaxpr.outvars))
