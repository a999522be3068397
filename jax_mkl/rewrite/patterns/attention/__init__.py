"""Attention: a softmax of one product that is a factor of another, with all that lies between."""

from typing import Any

import numpy as np

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import KERNEL_FLOATS, is_ruled_out
from jax_mkl.rewrite.graph import Graph, Node, Refusal, Value, names_an_algorithm
from jax_mkl.rewrite.patterns.attention.formula import Formula, RefusedError, formula_of
from jax_mkl.rewrite.patterns.attention.kernel import OP, AttentionMatch
from jax_mkl.rewrite.patterns.attention.layout import layout_of
from jax_mkl.rewrite.patterns.attention.modifiers import modifiers_of
from jax_mkl.rewrite.patterns.attention.softmax import is_jaxs_softmax

_READ_ELSEWHERE = (
    "something else reads its scores or its weights, as a derivative that was taken does"
)
# The named algorithms that say no more than the operands' type does.
_PLAIN_ALGORITHMS = {
    "float32": "F32_F32_F32",
    "bfloat16": "BF16_BF16_F32",
    "float16": "F16_F16_F32",
}


def takes_exponentials(name: str, params: dict[str, Any]) -> bool:
    return name == "exp" or is_jaxs_softmax(name, params)


def replace_all(graph: Graph, backend: Backend) -> None:
    if not any(takes_exponentials(node.name, node.params) for node in graph):
        return
    for node in graph.named("dot_general"):
        match = ask(node, backend)
        # What only the inside of JAX's softmax computes is not there to be read.
        if match and all(value.producer in graph for value in match.inputs if value.producer):
            graph.install(node, match)


def ask(product: Node, backend: Backend) -> AttentionMatch | None:
    """The kernel for the attention that ends in this product. A refusal is noted on the node."""
    try:
        formula = formula_of(product)
        return _kernel(formula, backend) if formula else None
    except RefusedError as error:
        product.declined = Refusal(OP, product.inputs, error.args[0])
        return None


def _kernel(formula: Formula, backend: Backend) -> AttentionMatch:
    match = AttentionMatch(formula, layout_of(formula, modifiers_of(formula)))
    interior, is_private = _interior(match)
    _check_types(match, interior)
    if is_ruled_out(route := match.route(backend)):
        raise RefusedError(route.reason)  # type: ignore[union-attr]
    if backend == "auto" and (objection := match.layout.objection()):
        raise RefusedError(objection)
    # Last, since it holds of all that was left for another reason and then differentiated.
    if not is_private:
        raise RefusedError(_READ_ELSEWHERE)
    return match


def _interior(match: AttentionMatch) -> tuple[set[Value], bool]:
    """The values from the scores to the result, and whether nothing else needs them.

    If something does, XLA computes them anyway, and the op could only add to the work.
    """
    (result,), scores = match.outputs, match.formula.products[0].output
    assert result.producer is not None
    found, stack, is_private = {scores}, [scores], True
    while stack:
        for user in stack.pop().users:
            if user.has_effects or user.position > result.producer.position:
                is_private = False
            else:
                fresh = set(user.outputs) - found - {result}
                found |= fresh
                stack += fresh
    return found, is_private and found.isdisjoint(match.inputs)


def _check_types(match: AttentionMatch, interior: set[Value]) -> None:
    arrays = [each.array.value for each in match.layout.arrays]
    floats = [value for value in interior if value.is_float]
    for value in (*arrays, *floats):
        if value.dtype not in KERNEL_FLOATS:
            raise RefusedError(f"there is no kernel for {value.dtype}")
    is_half = any(value.dtype != np.float32 for value in arrays)
    if not is_half and any(value.dtype != np.float32 for value in floats):
        raise RefusedError("it rounds the scores or the weights of float32 operands to 16 bits")
    for node in match.formula.products:
        precision = node.params["precision"]
        if names_an_algorithm(precision):
            plain = {_PLAIN_ALGORITHMS.get(value.dtype.name) for value in node.inputs}
            if plain != {getattr(precision, "name", "")}:
                raise RefusedError("a named algorithm sets the types that it is computed in")
