"""An equation of one of our ops as data, which can be changed and installed again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from jax_mkl.core.backend import Backend, is_forced
from jax_mkl.core.custom_call import preferring
from jax_mkl.core.primitive import OPS, Op
from jax_mkl.core.routing import Route, element_count
from jax_mkl.rewrite.fusion.program import Program
from jax_mkl.rewrite.graph import Node, Value


@dataclass(frozen=True)
class Application:
    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    backend: Backend
    params: Mapping[str, Any]

    def install(self, program: Program, origin: Node) -> None:
        params = {**self.params, "backend": self.backend}
        program.define(origin, self.op.primitive, params, self.operands, self.results)

    def with_term(self, term: Value, result: Value, **params: Any) -> "Application":
        """With one more operand, and another result."""
        return replace(
            self,
            operands=(*self.operands, term),
            results=(result,),
            params={**self.params, **params},
        )

    def route(self) -> Route | None:
        """Its custom call, if it has one. Timings have no say, so that they change no program."""
        arrays = (*self.operands, *self.results)
        if self.backend == "xla" or not all(element_count(value.aval) for value in arrays):
            return None
        with preferring(self.backend):
            route = self.op.route(*(value.aval for value in self.operands), **self.params)
        is_taken = isinstance(route, Route) and (is_forced(self.backend) or not route.objection)
        return route if isinstance(route, Route) and is_taken else None


def application_of(node: Node | None, *ops: Op) -> Application | None:
    """If the node applies one of these ops."""
    if node is None or node.eqn is None or (op := OPS.get(node.eqn.primitive)) not in ops:
        return None
    params = dict(node.params)
    return Application(op, (*node.inputs,), (*node.outputs,), params.pop("backend"), params)


def applications(program: Program, *ops: Op) -> Iterator[tuple[Node, Application]]:
    """In program order. Those that are replaced on the way are left out."""
    for node in program.schedule():
        if node in program and (found := application_of(node, *ops)):
            yield node, found
