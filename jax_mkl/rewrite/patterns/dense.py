"""A large product with a matrix of weights, which is a convolution with no spatial axes.

XLA multiplies nearly as fast, but it transposes the activations for the weights' gradient, and
applies the bias and the activation in passes of their own.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jax_mkl.core import sharding
from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import KERNEL_FLOATS, element_count
from jax_mkl.ops.conv import costs, primitives
from jax_mkl.ops.conv.geometry import DENSE
from jax_mkl.rewrite.graph import Graph, Node
from jax_mkl.rewrite.layouts import long_axes, permuted
from jax_mkl.rewrite.patterns.layer import Product, has_bias, replace_layer

# Fewer channels leave our vectors partly empty.
_NARROWEST = 16


def _may_be_split_unseen(aval: Any) -> bool:
    """XLA multiplies shard by shard along any axis, where a custom call would gather most."""
    mesh = aval.sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def possible_weights(eqn: Any) -> list[int]:
    """The operands of a ``dot_general`` that could be the weights of a layer worth taking."""
    (contracted, batch), precision = eqn.params["dimension_numbers"], eqn.params["precision"]
    avals, dtype = [var.aval for var in eqn.invars], eqn.outvars[0].aval.dtype
    # A named algorithm sets the types that the product is computed in.
    is_named = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_named or batch[0] or len(contracted[0]) != 1 or dtype not in KERNEL_FLOATS:
        return []
    if any(map(_may_be_split_unseen, avals)):
        return []

    def is_layer(x: Any, w: Any, axis: int) -> bool:
        if w.ndim != 2 or not w.dtype == x.dtype == dtype:
            return False
        is_split = any(sharding.spec_of(w)) or sharding.spec_of(x)[axis]
        if is_split or any(map(jax.export.is_symbolic_dim, w.shape)) or min(w.shape) < _NARROWEST:
            return False
        return costs.is_large_product(element_count(x) // x.shape[axis], math.prod(w.shape))

    return [i for i in (1, 0) if is_layer(avals[1 - i], avals[i], contracted[1 - i][0])]


def product_of(node: Node) -> Product | None:
    """Of two matrices, the weights are the one that a bias fits, or that is not computed."""

    def likelihood(product: Product) -> tuple[bool, bool]:
        return has_bias(node, product), product.w.producer is None

    return max(_readings(node), key=likelihood, default=None)


def _readings(node: Node) -> Iterator[Product]:
    contracted, _ = node.params["dimension_numbers"]
    for index in possible_weights(node.eqn):
        w, x = node.inputs[index], node.inputs[1 - index]
        (axis,), (summed,) = contracted[1 - index], contracted[index]
        held = long_axes(x.shape, x.order)
        if held[-1] != axis:
            continue  # It would have to be transposed.
        # Only the first axis stays split across devices, so a unit axis must not take its place.
        rows = [*held[:-1], *(a for a in range(len(x.shape)) if a not in held)]
        if any(permuted(sharding.spec_of(x.aval), rows[1:])):
            continue
        # The result has the left operand's other axes, and then the right one's.
        first_row, channel = (0, len(rows)) if index else (1, 0)
        yield Product(
            # Weights that are (out, in) are those of the layer that this is the gradient of.
            op=primitives.input_grad if summed else primitives.forward,
            name="dense",
            geometry=replace(DENSE, precision=node.params["precision"]),
            x=x,
            w=w,
            x_order=(*rows, int(axis)),
            y_order=(*(first_row + sorted(rows).index(a) for a in rows), channel),
            outputs_axis=1 - summed,
        )


def replace_all(graph: Graph, backend: Backend, fuses: bool) -> None:
    for node in graph.named("dot_general"):
        if backend != "xla" and (product := product_of(node)):
            replace_layer(graph, node, product, backend, fuses)
