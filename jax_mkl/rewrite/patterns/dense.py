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
_SPLIT = "it is split across devices along an axis other than its input's first"


def _may_be_split_unseen(aval: Any) -> bool:
    """XLA multiplies shard by shard along any axis, where a custom call would gather most."""
    mesh = aval.sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _objection(eqn: Any, index: int) -> str | None:
    """Why operand ``index`` of a ``dot_general`` is not the weights of a layer worth taking."""
    (contracted, batch), precision = eqn.params["dimension_numbers"], eqn.params["precision"]
    w, x, dtype = eqn.invars[index].aval, eqn.invars[1 - index].aval, eqn.outvars[0].aval.dtype
    if batch[0]:
        return "there is no kernel for a batch of products"
    if w.ndim != 2 or len(contracted[0]) != 1:
        return "a kernel takes only a product with a matrix, summed over one axis"
    if dtype not in KERNEL_FLOATS:
        return f"there is no kernel for {dtype}"
    if not w.dtype == x.dtype == dtype:
        return "the operands and the result differ in type"
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "a named algorithm sets the types that it is computed in"
    if _may_be_split_unseen(x) or _may_be_split_unseen(w):
        return "an automatic mesh may split it along any axis"
    (axis,) = contracted[1 - index]
    if any(sharding.spec_of(w)) or sharding.spec_of(x)[axis]:
        return _SPLIT
    if any(map(jax.export.is_symbolic_dim, w.shape)):
        return "the matrix has a symbolic size"
    if min(w.shape) < _NARROWEST:
        return f"a matrix with fewer than {_NARROWEST} rows or columns does not fill a vector"
    rows, weights = element_count(x) // x.shape[axis], math.prod(w.shape)
    if not costs.is_large_product(rows, weights):
        return f"{rows} rows by {weights} weights do not pay for a call"
    return None


def possible_weights(eqn: Any) -> list[int]:
    """The operands of a ``dot_general`` that could be the weights of a layer worth taking."""
    return [index for index in (1, 0) if not _objection(eqn, index)]


def why_left(node: Node, backend: Backend) -> str:
    """For a ``dot_general`` that was not replaced."""
    if backend == "xla":
        return 'backend("xla") is in force'
    if not (indices := possible_weights(node.eqn)):
        likeliest = max((1, 0), key=lambda i: len(node.inputs[i].shape) == 2)
        return str(_objection(node.eqn, likeliest))
    if any(any(sharding.spec_of(node.inputs[1 - index].aval)) for index in indices):
        return _SPLIT
    return "it sums over an axis that is not the last in memory, so would need a transpose"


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
