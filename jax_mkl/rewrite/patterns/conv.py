"""A convolution, with the padding before it and all that its kernel can apply after it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined, element_count
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.general import Replacement, recognize
from jax_mkl.ops.conv.geometry import Winograd
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Order, Value
from jax_mkl.rewrite.layouts import Environment, permuted, permuted_type
from jax_mkl.rewrite.patterns import single
from jax_mkl.rewrite.patterns.epilogue import Aligned, Epilogue, arithmetic_on

# Folding a scale costs a pass over the weights at each call, and saves one over the result.
_FEW_WEIGHTS = 2**16
_NOT_FOLDED = (
    "A batch norm or a scale is not folded into weights that are in a half type, or much larger "
    "than the result: XLA applies it, with what follows, in one pass."
)


def channels_last(spec: Sequence[int]) -> Order:
    return tuple(map(int, (spec[0], *spec[2:], spec[1])))


@contextmanager
def allowing(graph: Graph, winograd: Winograd) -> Iterator[None]:
    """Meanwhile each convolution has one more parameter, which ``recognize`` reads."""
    stock = {node: node.eqn for node in graph.named("conv_general_dilated")}
    for node, eqn in stock.items():
        node.eqn = eqn.replace(params={**eqn.params, "winograd": winograd})
    yield
    for node, eqn in stock.items():
        node.eqn = eqn


def replace_all(graph: Graph, backend: Backend, fuses: bool) -> None:
    for node in graph.named("conv_general_dilated"):
        rule = single.ask(node, backend)
        found = recognize(*(value.aval for value in node.inputs), **node.params)
        if isinstance(found, Declined):
            continue
        is_wanted = rule is not None or _has_faster_gradient(found, backend)
        is_layer = is_wanted and found.op is not primitives.filter_grad
        if not (is_layer and _replace_layer(graph, node, backend, fuses)) and rule:
            single.replace(graph, node, rule)


def _has_faster_gradient(found: Replacement, backend: Backend) -> bool:
    """Then the op is worth binding even where its forward pass lowers to lax."""
    if backend != "auto" or found.op is not primitives.forward:
        return False
    (y,) = found.op.results(*found.operands, **found.params)
    params: dict[str, Any] = {"geometry": found.geometry, "bias": False}
    route = primitives.filter_grad.choose(found.operands[0], y, backend=backend, **params)
    return not isinstance(route, Declined)


@dataclass(frozen=True)
class _ChannelStep:
    """Arithmetic with one number for each channel: a bias, or a part of a frozen batch norm."""

    name: str
    operand: Value

    @property
    def scales(self) -> bool:
        return self.name in ("mul", "div")


def _folds(node: Node) -> bool:
    weights = node.inputs[1]
    is_cheap = element_count(weights.aval) <= max(_FEW_WEIGHTS, 2 * element_count(node.output.aval))
    # Scaled weights would be rounded again in a half type.
    return bool(is_cheap and weights.dtype == np.float32)


def _channel_steps(node: Node) -> tuple[list[_ChannelStep], Aligned]:
    channel, folds = node.params["dimension_numbers"].out_spec[1], _folds(node)
    steps, here = [], Aligned.itself(node.output)
    while found := arithmetic_on(here, ["add", "sub", "mul", "div"] if folds else ["add"]):
        user, other, result = found
        source = other.before_views()
        if set(source.axes.values()) - {channel}:
            break
        steps.append(_ChannelStep(user.name, source.value))
        here = result
    return steps, here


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


def _without_zero_padding(node: Node) -> tuple[Value, Any]:
    """The input from before a ``pad`` that the convolution can do itself, and the new padding."""
    x, padding = node.inputs[0], node.params["padding"]
    pad, spec = x.producer, node.params["dimension_numbers"].lhs_spec
    if pad is None or pad.name != "pad" or pad.inputs[1].constant != 0:
        return x, padding
    config = permuted(pad.params["padding_config"], spec)
    numbers = [number for entry in (*config, *padding) for number in entry]
    if (
        any(map(jax.export.is_symbolic_dim, numbers))
        or min(numbers) < 0
        or any(np.ravel(config[:2]))
        or any(interior for _, _, interior in config)
        or any(step != 1 for step in node.params["lhs_dilation"])
    ):
        return x, padding
    sides = zip(config[2:], padding, strict=True)
    return pad.inputs[0], tuple((own[0] + low, own[1] + high) for own, (low, high) in sides)


def _replace_layer(graph: Graph, node: Node, backend: Backend, fuses: bool) -> bool:
    numbers = node.params["dimension_numbers"]
    x, padding = _without_zero_padding(node) if fuses else (node.inputs[0], node.params["padding"])
    w = node.inputs[1]
    x_order, y_order = channels_last(numbers.lhs_spec), channels_last(numbers.out_spec)
    rank = len(x_order)
    spec = (0, rank - 1, *range(1, rank - 1))
    changes = {
        "dimension_numbers": lax.ConvDimensionNumbers(spec, numbers.rhs_spec, spec),
        "padding": padding,
        "out_sharding": None,
    }
    found = recognize(permuted_type(x.aval, x_order), w.aval, **{**node.params, **changes})
    if not isinstance(found, Replacement) or found.op is primitives.filter_grad:
        return False

    steps, result = _channel_steps(node) if fuses else ([], Aligned.itself(node.output))
    epilogue = Epilogue(result)
    if fuses:
        epilogue.take_residual()
        epilogue.take_activation()
        if not _folds(node) and (scaled := arithmetic_on(epilogue.result, ["sub", "mul", "div"])):
            epilogue.advice = _NOT_FOLDED if len(scaled[1].before_views().axes) == 1 else None
    y_shape = permuted(node.output.shape, y_order)

    def run(environment: Environment) -> None:
        scale, bias = _fold(steps, environment)
        weights = environment.take(w)
        if scale is not None:
            weights = weights * jnp.expand_dims(scale, numbers.rhs_spec[1:])
        y = primitives.apply_filter(
            found.op,
            *found.prepare(environment.take(x, x_order), weights),
            None if bias is None else jnp.broadcast_to(bias, y_shape[-1:]),
            epilogue.residual.take(environment, y_order, y_shape) if epilogue.residual else None,
            epilogue.activation,
            geometry=found.geometry,
            backend=backend,
        )
        epilogue.result.put(environment, y, y_order)

    fused = ["padding"] * (x is not node.inputs[0])
    if any(step.scales for step in steps):
        fused.append("folded batch norm" if len(steps) > 1 else "scale")
    elif steps:
        fused.append("bias")
    kernel = Kernel(found.op.name, run, [*fused, *epilogue.fused], epilogue.advice)
    inputs = [x, w, *(step.operand for step in steps), *epilogue.inputs]
    graph.replace(node, kernel, inputs, [epilogue.result.value])
    return True
