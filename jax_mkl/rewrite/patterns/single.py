"""Applying the single-op rules that ``enable`` also uses."""

from typing import Any

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Refusal
from jax_mkl.rewrite.layouts import Environment, long_axes
from jax_mkl.rewrite.rules import RULES, Replacement


def ask(node: Node, backend: Backend, *avals: Any, **changes: Any) -> Replacement | None:
    """The rule's answer for the node, or for a variant of it. A refusal is noted on the node."""
    avals = avals or tuple(value.aval for value in node.inputs)
    answer = RULES[node.eqn.primitive](*avals, backend=backend, **{**node.params, **changes})
    if isinstance(answer, Declined):
        node.declined = Refusal(node.name, node.inputs, answer.reason)
        return None
    return answer


def replace(graph: Graph, node: Node, replacement: Replacement) -> None:
    def run(environment: Environment) -> None:
        (result,) = replacement(*map(environment.take, node.inputs))
        environment.put_result(node.output, result, long_axes(node.output.shape))

    graph.replace(node, Kernel(replacement.op.name, run), node.inputs, node.outputs)
