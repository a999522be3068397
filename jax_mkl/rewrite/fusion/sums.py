"""Where a value is used twice, its two gradients are added by the kernel that makes one of them."""

from dataclasses import replace

import jax

from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.norm import channel_passes as passes
from jax_mkl.rewrite.fusion.applications import Application, application_of
from jax_mkl.rewrite.fusion.program import Program
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.rewrite.layouts import permuted


def absorb(program: Program) -> None:
    for node in program.named("add_any"):
        if node.inputs[0].aval != node.inputs[1].aval:
            continue
        if biased := _as_bias(node):
            biased[1].install(program, biased[0])
            continue
        # The later term, so that no kernel has to wait and keep its operands alive.
        made = max(node.inputs, key=lambda value: value.producer.position if value.producer else -1)
        total = made.sole_user and _adding(made, node.other_input(made), node.output)
        if total and made.producer and total.route():
            total.install(program, made.producer)


def _as_bias(total: Node) -> tuple[Node, Application] | None:
    """The gradient of a mean over the pixels is a bias, to a layer with each example's weights."""
    for made, term in (total.inputs, total.inputs[::-1]):
        layer = application_of(made.producer, primitives.input_grad)
        spread = term.producer
        if not (layer and made.sole_user and spread and spread.name == "broadcast_in_dim"):
            continue
        axes = (*range(layer.params["geometry"].instance_axes), len(made.shape) - 1)
        (bias,) = spread.inputs
        is_bias = (
            bias.shape == permuted(made.shape, axes)
            and tuple(spread.params["broadcast_dimensions"]) == axes
        )
        if is_bias and layer.params["epilogue"] == Epilogue():
            biased = layer.with_term(bias, total.output, epilogue=Epilogue(bias=True))
            return (made.producer, biased) if made.producer and biased.route() else None
    return None


def _adding(made: Value, term: Value, total: Value) -> Application | None:
    if layer := application_of(made.producer, primitives.forward, primitives.input_grad):
        epilogue = layer.params["epilogue"]
        if epilogue.residual or epilogue.activation:
            return None
        return layer.with_term(term, total, epilogue=replace(epilogue, residual=True))
    norm = application_of(made.producer, passes.input_grad)
    if norm is None or "addend_start" in norm.params:
        return None
    whole, start = _before_split(term) if norm.params["channels"].after == 0 else (term, 0)
    return norm.with_term(whole, total, addend_start=start)


def _before_split(part: Value) -> tuple[Value, int]:
    """The gradient of a concatenation of channels, and where this part of it starts."""
    node = part.producer
    if node is None or node.name != "split" or node.params["axis"] != len(part.shape) - 1:
        return part, 0
    if jax.export.is_symbolic_dim(node.inputs[0].shape[-1]):
        return part, 0
    return node.inputs[0], int(sum(node.params["sizes"][: node.outputs.index(part)]))
