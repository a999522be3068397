"""Evaluating a jaxpr with our kernels in place of what they match."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jax.extend import source_info_util

from jax_mkl.core import compat
from jax_mkl.core.backend import Backend, using
from jax_mkl.ops.conv.geometry import Winograd
from jax_mkl.rewrite import calls, layouts, patterns
from jax_mkl.rewrite.calls import Orders
from jax_mkl.rewrite.graph import Graph, Node
from jax_mkl.rewrite.layouts import Environment
from jax_mkl.rewrite.state import call_traced

# jax.numpy and jax.nn wrap pieces of our patterns in `jit`. None is longer than this.
_LONGEST_HELPER = 32


@dataclass(frozen=True)
class Rewriter:
    backend: Backend
    # Off in derivative rules: a fused op need not be linear in the tangents, as they must be.
    fuses: bool = True
    winograd: bool = False
    # Is shown every node that runs, in all nested programs, and gives a context to run it in.
    observer: Callable[[Node], AbstractContextManager[Any]] | None = None

    def for_tangents(self) -> "Rewriter":
        return replace(self, fuses=False)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return call_traced(function, args, {}, self.run)

    def run(self, jaxpr: Any, arrays: Sequence[Any]) -> list[Any]:
        """``arrays`` are the constants and then the arguments."""
        graph, environment = self._evaluate(jaxpr, arrays, (None,) * len(arrays))
        return [environment.take(value) for value in graph.outputs]

    def evaluate(
        self, jaxpr: Any, arrays: Sequence[Any], orders: Orders
    ) -> tuple[list[Any], Orders]:
        """As ``run``, with arrays that come and go in the given orders."""
        graph, environment = self._evaluate(jaxpr, arrays, orders)
        orders = tuple(
            None if order is None else layouts.full_order(value.shape, order)
            for value in graph.outputs
            for order in [environment.order_of(value)]
        )
        return list(map(environment.take, graph.outputs, orders)), orders

    def _evaluate(
        self, jaxpr: Any, arrays: Sequence[Any], orders: Orders
    ) -> tuple[Graph, Environment]:
        graph, environment = Graph(jaxpr, _is_worth_inlining), Environment()
        for value, array, order in zip(graph.inputs, arrays, orders, strict=True):
            value.order = order
            environment.put(value, array, order)
        patterns.apply(graph, self.backend, self.fuses, Winograd.of(self.winograd, self.backend))
        reads: Counter[Any] = Counter()
        for node in graph.schedule():
            scope = source_info_util.current_name_stack() + node.scope
            origin = source_info_util.user_context(node.eqn.source_info.traceback, name_stack=scope)
            with origin, node.eqn.ctx.manager, (self.observer or nullcontext)(node):
                self._run_node(node, environment)
            # Outside `jit` the arrays are real, and must not pile up.
            reads.update(node.inputs)
            for value in node.inputs:
                if reads[value] == len(value.users):
                    environment.forget(value)
        return graph, environment

    def _run_node(self, node: Node, environment: Environment) -> None:
        programs = calls.programs_in(node.name, node.params)
        if node.kernel:
            with using(self.backend):
                node.kernel.run(environment)
        elif programs and self.observer:
            # An observer that is new to the caches sees a program again each time it is called.
            calls.run_call(replace(self, observer=partial(self.observer)), node, environment)
        elif any(map(_has_candidates, programs)):
            calls.run_call(self, node, environment)
        else:
            _run_stock(node, environment)


def _run_stock(node: Node, environment: Environment) -> None:
    plan = layouts.arrange(node, environment.order_of)
    if plan is None:
        results = compat.bind(node.eqn, list(map(environment.take, node.inputs)), node.params)
    elif plan.operands is None:
        environment.relabel(node, plan.results)
        return
    else:
        order = plan.operands
        operands = [
            environment.take(value, order if value.shape else None) for value in node.inputs
        ]
        if node.elementwise:
            results = [node.elementwise(*operands)]
        else:
            results = compat.bind(node.eqn, operands, layouts.params_in_order(node, order))
    for value, result in zip(node.outputs, results, strict=True):
        environment.put(value, result, plan.results if plan else None)


@compat.cache_while_alive
def _has_candidates(jaxpr: Any) -> bool:
    return any(
        patterns.is_anchor(eqn)
        or any(map(_has_candidates, calls.programs_in(compat.name_of(eqn), compat.params_of(eqn))))
        for eqn in jaxpr.eqns
    )


def _is_worth_inlining(jaxpr: Any) -> bool:
    return len(jaxpr.eqns) <= _LONGEST_HELPER or _has_candidates(jaxpr)
