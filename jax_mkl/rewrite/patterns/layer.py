"""A convolution or a dense layer, with all that its kernel can apply after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.backend import Backend
from jax_mkl.core.primitive import Op
from jax_mkl.core.routing import element_count
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.geometry import Geometry
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Order, Value
from jax_mkl.rewrite.layouts import Environment, permuted
from jax_mkl.rewrite.patterns.epilogue import Aligned, Epilogue, arithmetic_on

# Folding a scale costs a pass over the weights at each call, and saves one over the result.
_FEW_WEIGHTS = 2**16
_NOT_FOLDED = (
    "A batch norm or a scale is not folded into weights that are in a half type, or much larger "
    "than the result: XLA applies it, with what follows, in one pass."
)


@dataclass(frozen=True, kw_only=True)
class Product:
    """A stock equation as one of our ops."""

    op: Op
    name: str
    geometry: Geometry
    x: Value
    w: Value
    # The orders in which the op reads and writes, with the channels last.
    x_order: Order
    y_order: Order
    outputs_axis: int  # Of the weights.
    prepare: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]] = lambda x, w: (x, w)
    fused: Sequence[str] = ()


@dataclass(frozen=True)
class _ChannelStep:
    """Arithmetic with one number for each channel: a bias, or a part of a frozen batch norm."""

    name: str
    operand: Value

    @property
    def scales(self) -> bool:
        return self.name in ("mul", "div")


def _folds(weights: Value, result: Value) -> bool:
    is_cheap = element_count(weights.aval) <= max(_FEW_WEIGHTS, 2 * element_count(result.aval))
    # Scaled weights would be rounded again in a half type.
    return bool(is_cheap and weights.dtype == np.float32)


def _channel_steps(node: Node, channel: int, folds: bool) -> tuple[list[_ChannelStep], Aligned]:
    steps, here = [], Aligned.itself(node.output)
    while found := arithmetic_on(here, ["add", "sub", "mul", "div"] if folds else ["add"]):
        user, other, result = found
        source = other.before_views()
        if set(source.axes.values()) - {channel}:
            break
        steps.append(_ChannelStep(user.name, source.value))
        here = result
    return steps, here


def has_bias(node: Node, product: Product) -> bool:
    steps, _ = _channel_steps(node, product.y_order[-1], folds=False)
    return bool(steps)


def _fold(
    steps: Sequence[_ChannelStep], environment: Environment
) -> tuple[jax.Array | None, jax.Array | None]:
    """The steps as one scale followed by one bias."""
    scale = bias = None
    for step in steps:
        operand = jnp.asarray(
            environment.take(step.operand, shape=[math.prod(step.operand.shape)]),
            step.operand.dtype,
        )
        if step.scales:
            factor = operand if step.name == "mul" else 1 / operand
            scale = factor if scale is None else scale * factor
            bias = None if bias is None else bias * factor
        else:
            term = operand if step.name == "add" else -operand
            bias = term if bias is None else bias + term
    return scale, bias


def _describe(steps: Sequence[_ChannelStep]) -> list[str]:
    if not any(step.scales for step in steps):
        return ["bias"] if steps else []
    if [step.name for step in steps] == ["add", "mul"]:
        return ["bias", "scale"]
    if all(step.scales for step in steps):
        return ["scale"]
    is_norm = any(step.scales and element_count(step.operand.aval) > 1 for step in steps)
    return ["folded batch norm"] if is_norm else ["scale", "bias"]


@dataclass(frozen=True)
class Layer(Kernel):
    """``epilogue(steps(product))``, in one call."""

    product: Product
    steps: tuple[_ChannelStep, ...]
    epilogue: Epilogue
    shape: tuple[Any, ...]  # Of the result, as the op writes it.
    backend: Backend

    @property
    def op(self) -> str:
        return self.product.name

    @property
    def inputs(self) -> list[Value]:
        operands = (step.operand for step in self.steps)
        return [self.product.x, self.product.w, *operands, *self.epilogue.inputs]

    @property
    def outputs(self) -> list[Value]:
        return [self.epilogue.result.value]

    @property
    def fused(self) -> list[str]:
        return [*self.product.fused, *_describe(self.steps), *self.epilogue.fused]

    @property
    def advice(self) -> str | None:
        return self.epilogue.advice

    def run(self, environment: Environment) -> None:
        product, epilogue, order = self.product, self.epilogue, self.product.y_order
        scale, bias = _fold(self.steps, environment)
        weights = environment.take(product.w)
        if scale is not None:
            others = [axis for axis in range(weights.ndim) if axis != product.outputs_axis]
            weights = weights * jnp.expand_dims(scale, others)
        y = primitives.apply_filter(
            product.op,
            *product.prepare(environment.take(product.x, product.x_order), weights),
            None if bias is None else jnp.broadcast_to(bias, self.shape[-1:]),
            epilogue.residual.take(environment, order, self.shape) if epilogue.residual else None,
            epilogue.activation,
            geometry=product.geometry,
            backend=self.backend,
        )
        epilogue.result.put(environment, y, order)


def replace_layer(
    graph: Graph, node: Node, product: Product, backend: Backend, fuses: bool
) -> None:
    folds, unfused = _folds(product.w, node.output), Aligned.itself(node.output)
    steps, result = _channel_steps(node, product.y_order[-1], folds) if fuses else ([], unfused)
    epilogue = Epilogue(result)
    if fuses:
        epilogue = epilogue.with_residual().with_activation()
        if not folds and (scaled := arithmetic_on(epilogue.result, ["sub", "mul", "div"])):
            is_by_channel = len(scaled[1].before_views().axes) == 1
            epilogue = replace(epilogue, advice=_NOT_FOLDED if is_by_channel else None)
    shape = permuted(node.output.shape, product.y_order)
    graph.install(node, Layer(product, tuple(steps), epilogue, shape, backend))
