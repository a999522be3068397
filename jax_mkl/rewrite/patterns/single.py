"""Applying the single-op rules that ``enable`` also uses."""

from dataclasses import dataclass
from typing import Any

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Refusal, Value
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


@dataclass(frozen=True)
class Single(Kernel):
    """One equation, as its rule replaces it."""

    replacement: Replacement
    operands: tuple[Value, ...]
    result: Value

    @property
    def op(self) -> str:
        return self.replacement.op.name

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands

    @property
    def outputs(self) -> list[Value]:
        return [self.result]

    def run(self, environment: Environment) -> None:
        (array,) = self.replacement(*map(environment.take, self.operands))
        environment.put_result(self.result, array, long_axes(self.result.shape))


def replace(graph: Graph, node: Node, replacement: Replacement) -> None:
    graph.install(node, Single(replacement, tuple(node.inputs), node.output))
