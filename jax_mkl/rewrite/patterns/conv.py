"""A convolution, with the padding before it."""

from typing import Any

import jax
import numpy as np
from jax import lax

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined, is_ruled_out
from jax_mkl.ops.conv import primitives
from jax_mkl.ops.conv.general import Recognized, channels_last, recognize
from jax_mkl.ops.conv.geometry import Winograd
from jax_mkl.rewrite.graph import Graph, Node, Value
from jax_mkl.rewrite.layouts import permuted, permuted_type
from jax_mkl.rewrite.patterns import single
from jax_mkl.rewrite.patterns.layer import Product, replace_layer


def replace_all(graph: Graph, backend: Backend, fuses: bool, winograd: Winograd) -> None:
    for node in graph.named("conv_general_dilated"):
        rule = single.ask(node, backend, winograd=winograd)
        found = recognize(*(value.aval for value in node.inputs), **node.params, winograd=winograd)
        if isinstance(found, Declined):
            continue
        is_wanted = rule is not None or _has_faster_gradient(found, backend)
        is_layer = is_wanted and found.op is not primitives.filter_grad
        if not (is_layer and _replace_layer(graph, node, backend, fuses, winograd)) and rule:
            single.replace(graph, node, rule)


def _has_faster_gradient(found: Recognized, backend: Backend) -> bool:
    """Then the op is worth binding even where its forward pass lowers to lax."""
    if backend != "auto" or found.op is not primitives.forward:
        return False
    (y,) = found.op.results(*found.operands, **found.params)
    params: dict[str, Any] = {"geometry": found.geometry, "bias": False}
    route = primitives.filter_grad.choose(found.operands[0], y, backend=backend, **params)
    return not is_ruled_out(route)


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


def _replace_layer(
    graph: Graph, node: Node, backend: Backend, fuses: bool, winograd: Winograd
) -> bool:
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
        "winograd": winograd,
    }
    found = recognize(permuted_type(x.aval, x_order), w.aval, **{**node.params, **changes})
    if not isinstance(found, Recognized) or found.op is primitives.filter_grad:
        return False

    product = Product(
        op=found.op,
        name=found.op.name,
        geometry=found.geometry,
        x=x,
        w=w,
        x_order=x_order,
        y_order=y_order,
        outputs_axis=numbers.rhs_spec[0],
        prepare=found.prepare,
        fused=("padding",) * (x is not node.inputs[0]),
    )
    replace_layer(graph, node, product, backend, fuses)
    return True
