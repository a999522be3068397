"""Joins each depthwise layer with the layers that widen and narrow the channels around it."""

from typing import Any

import jax
import numpy as np

from jax_mkl.core import compat
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.chain import conv_chain
from jax_mkl.ops.conv.fused import Stage
from jax_mkl.ops.conv.packed import packed_conv
from jax_mkl.rewrite.fusion.applications import Application, application_of, applications
from jax_mkl.rewrite.fusion.program import Program
from jax_mkl.rewrite.graph import Node

# With more, a layer that has a window may be better off with Winograd's algorithm.
_MOST_STEM_INPUTS = 8


def chained(closed: Any) -> Any:
    """The program, open or closed, with chains. It is the same object if there are none."""
    jaxpr, consts = compat.split_program(closed)
    program = Program(jaxpr, lambda _: False)
    for node, layer in applications(program, primitives.forward):
        if _is_depthwise(layer) and len(nodes := _with_neighbours(node, layer)) > 1:
            _join(program, nodes)
    for node in program:
        if (params := compat.map_programs(chained, node.eqn.params)) is not node.eqn.params:
            program.change_params(node, params)
    return compat.program_like(closed, program.to_jaxpr(), consts) if program.is_changed else closed


def _can_join(layer: Application) -> bool:
    geometry = layer.params["geometry"]
    is_plain = geometry.rank == 2 and not geometry.instance_axes and not layer.params.get("block")
    if any(map(jax.export.is_symbolic_dim, geometry.input_spatial)):
        return False
    is_ours = layer.backend in ("auto", "native") and layer.route() is not None
    return is_plain and layer.operands[0].dtype == np.float32 and is_ours


def _is_depthwise(layer: Application) -> bool:
    channels = layer.operands[0].shape[-1], layer.results[0].shape[-1]
    return _can_join(layer) and channels[0] == channels[1] == layer.params["geometry"].groups > 1


def _is_pointwise(layer: Application) -> bool:
    window = layer.params["geometry"].window
    return window.size == 1 and set(window.strides) == {1} and set(window.padding) == {(0, 0)}


def _with_neighbours(node: Node, depthwise: Application) -> list[Node]:
    (source, *_), (result,) = depthwise.operands, depthwise.results
    nodes = [node]
    before = application_of(source.producer, packed_conv)
    if before and source.producer and source.sole_user and _can_join(before):
        is_thin = _is_pointwise(before) or before.operands[0].shape[-1] <= _MOST_STEM_INPUTS
        if is_thin and not before.params["epilogue"].residual:
            nodes.insert(0, source.producer)
    after = application_of(result.sole_user, packed_conv)
    reads_it = after and after.operands[0] is result and not depthwise.params["epilogue"].residual
    if after and result.sole_user and reads_it and _can_join(after) and _is_pointwise(after):
        nodes.append(result.sole_user)
    return nodes


def _join(program: Program, nodes: list[Node]) -> None:
    layers = [*filter(None, (application_of(n, packed_conv, primitives.forward) for n in nodes))]
    stages = tuple(Stage.of(layer.op, len(layer.operands), **layer.params) for layer in layers)
    operands = layers[0].operands[0], *(value for each in layers for value in each.operands[1:])
    last = layers[-1]
    Application(conv_chain, operands, last.results, last.backend, {"layers": stages}).install(
        program, nodes[-1]
    )
