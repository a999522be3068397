"""Moving the passes of batch and group norm into the layers on either side of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from jax_mkl.core.activation import Activation
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.fused import LAYERS, SEPARATE, Stage, Stages, fused_conv
from jax_mkl.ops.norm import channel_passes as passes
from jax_mkl.rewrite.fusion.applications import Application, application_of, applications
from jax_mkl.rewrite.fusion.program import Program
from jax_mkl.rewrite.graph import Node, Value, depends_on

# Each reader of a prologue computes it again.
_MOST_READERS = 4


def take_tallies(program: Program) -> None:
    for node, tally in applications(program, passes.moments, passes.grad_sums):
        read, *others = tally.operands
        layer = _layer_beside(read.producer, tally)
        if layer is None or layer.params["stages"].tally or depends_on(others, [read]):
            continue
        if _is_filter_grad(layer) or (len(tally.results) > 2 and not read.sole_user):
            continue
        tally, follower = _clamping_once(node, tally)
        first, second, *replaced = tally.results
        operands, results = [*layer.operands, *others], (*(replaced or [read]), first, second)
        if read.producer and (fused := _with(layer, operands, results, tally=_stage(tally))):
            fused.install(program, read.producer)
            if follower:
                follower[1].install(program, follower[0])


def _clamping_once(
    node: Node, sums: Application
) -> tuple[Application, tuple[Node, Application] | None]:
    """In cache, writing a clamp's gradient costs less than working it out again later."""
    dy = sums.operands[0]
    others = [user for user in dy.users if user is not node]
    is_lone = sums.op is passes.grad_sums and sums.params["activation"] and len(others) == 1
    after = application_of(others[0], passes.input_grad) if is_lone else None
    if after is None or after.operands[:5] != sums.operands or dy in after.operands[1:]:
        return sums, None
    if any(after.params[name] != sums.params[name] for name in ("activation", "channels")):
        return sums, None
    g = Value(dy.aval)
    sums = replace(sums, results=(*sums.results, g), params={**sums.params, "keeps_g": True})
    plain = {**after.params, "activation": Activation()}
    return sums, (others[0], replace(after, operands=(g, *after.operands[1:]), params=plain))


def take_prologues(program: Program) -> None:
    """Only where every reader can, for otherwise the array is stored all the same."""
    for _, prologue in applications(program, passes.affine, passes.input_grad):
        readers = list(prologue.results[0].users)
        if "addend_start" in prologue.params or len(readers) > _MOST_READERS:
            continue
        fused = [layer for reader in readers if (layer := _with_prologue(reader, prologue))]
        if len(fused) == len(readers):
            for reader, layer in zip(readers, fused, strict=True):
                layer.install(program, reader)


def _with_prologue(reader: Node, prologue: Application) -> Application | None:
    (made,) = prologue.results
    layer = _layer_beside(reader, prologue)
    if layer is None or layer.operands.count(made) != 1:
        return None
    stages, index = layer.params["stages"], layer.operands.index(made)
    if index == 0 and not stages.source:
        role = "source"
    elif index == stages.factor_index and not stages.factor and _is_filter_grad(layer):
        role = "factor"
    else:
        return None
    operands = [*layer.operands[:index], *prologue.operands, *layer.operands[index + 1 :]]
    return _with(layer, operands, layer.results, **{role: _stage(prologue)})


def _layer_beside(node: Node | None, norm: Application) -> Application | None:
    """The node as a fused layer, if it is a layer that could take over this pass."""
    layer = application_of(node, fused_conv, *LAYERS)
    if layer is None or layer.backend != norm.backend or norm.params["channels"].after:
        return None
    if any(value.dtype != np.float32 for value in layer.operands):
        return None
    if layer.op is fused_conv:
        return layer
    if layer.params["geometry"].instance_axes:
        return None
    return replace(layer, op=fused_conv, params={"stages": Stages(_stage(layer))})


def _is_filter_grad(layer: Application) -> bool:
    return layer.params["stages"].layer.op is primitives.filter_grad


def _stage(application: Application) -> Stage:
    return Stage.of(application.op, len(application.operands), **application.params)


def _with(
    layer: Application, operands: list[Value], results: tuple[Value, ...], **added: Any
) -> Application | None:
    stages = replace(layer.params["stages"], **added)
    fused = replace(layer, operands=tuple(operands), results=results, params={"stages": stages})
    route = fused.route()
    return fused if route and not route.kernel.endswith(SEPARATE) else None
