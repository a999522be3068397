"""Joining our own ops, in a program that is about to be compiled.

This comes after every transformation, so it sees the gradient beside the forward pass and needs no
derivative of its own: each step computes the same values in fewer passes over memory.
"""

from collections.abc import Sequence
from typing import Any

from jax_mkl.core import compat
from jax_mkl.ops.conv.fused import LAYERS
from jax_mkl.ops.norm import channel_passes as passes
from jax_mkl.rewrite import calls
from jax_mkl.rewrite.fusion import concatenations, layers, sums
from jax_mkl.rewrite.fusion.program import Program

_ANCHORS = frozenset(op.primitive for op in (*LAYERS, passes.moments, passes.input_grad))


def fuse(jaxpr: Any, consts: Sequence[Any]) -> tuple[Any, list[Any]] | None:
    """The fused program and its constants, or None if there is nothing to fuse."""
    fused = _fused(jaxpr)
    return None if fused is None else (fused, list(consts))


@compat.cache_while_alive
def _fused(jaxpr: Any) -> Any:
    if not _holds_anchors(jaxpr):
        return None
    program = Program(jaxpr, _holds_anchors)
    concatenations.share_moments(program)
    sums.absorb(program)
    layers.take_tallies(program)
    layers.take_prologues(program)
    for node in program.schedule():
        if any(map(_fused, calls.programs_in(node.eqn.primitive.name, node.eqn.params))):
            program.change_params(node, calls.with_programs(node.name, node.params, _held))
    return program.to_jaxpr() if program.is_changed else None


def _held(program: Any) -> Any:
    jaxpr, consts = compat.split_program(program)
    fused = _fused(jaxpr)
    return program if fused is None else compat.program_like(program, fused, consts)


@compat.cache_while_alive
def _holds_anchors(jaxpr: Any) -> bool:
    return any(
        eqn.primitive in _ANCHORS
        or any(map(_holds_anchors, calls.programs_in(eqn.primitive.name, eqn.params)))
        for eqn in jaxpr.eqns
    )
