"""Tracing a program again without the part that no argument affects."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jax_mkl.core import compat
from jax_mkl.rewrite import calls
from jax_mkl.rewrite.graph import Graph, Node, Value
from jax_mkl.serving import folding, recurrent
from jax_mkl.serving.known import Known, Store
from jax_mkl.serving.labelling import CALLS, known_inputs


class Layers(Protocol):
    """How the ops that have known weights are computed."""

    def for_scope(self, scope: "Scope") -> Callable[[Node], Sequence[Any] | None]:
        """Sees one program whole. The function gives a node's results, or None to leave it."""


class _Flat(Graph):
    """No derivative follows, so every call is inlined."""

    def _program_to_inline(self, eqn: JaxprEqn) -> Any:
        name, params = compat.name_of(eqn), compat.params_of(eqn)
        if name not in CALLS or "mapped_axes" in params:
            return None
        (jaxpr,) = calls.programs_in(name, params)
        return jaxpr if len(eqn.invars) == len(jaxpr.constvars) + len(jaxpr.invars) else None


class Staging:
    def __init__(self, store: Store, layers: Layers) -> None:
        self.store, self.layers = store, layers
        self.used: dict[Known, None] = {}

    def array(self, operand: Any) -> Any:
        """An operand as an array or a tracer. A known one becomes a constant of the trace."""
        if not isinstance(operand, Known):
            return operand
        if operand.step and folding.is_repetition(operand):
            return operand.step.operation.run(*map(self.array, operand.step.operands))[0]
        self.used[operand] = None
        return self.store.array(operand)

    def run(self, program: Any, *operands: Any) -> list[Any]:
        """Each operand is a tracer or a ``Known``."""
        jaxpr, consts = compat.split_program(program)
        scope = Scope(self, _Flat(jaxpr), [*map(self.store.constant, consts), *operands])
        emit = self.layers.for_scope(scope)
        for node in scope.nodes:
            names = source_info_util.current_name_stack() + node.scope
            origin = source_info_util.user_context(node.eqn.source_info.traceback, name_stack=names)
            with origin, node.eqn.ctx.manager:
                results = emit(node)
                results = self._run_node(node, scope) if results is None else results
            scope.values.update(zip(node.outputs, results, strict=True))
        return list(map(scope.array, scope.graph.outputs))

    def _run_node(self, node: Node, scope: "Scope") -> Sequence[Any]:
        if folding.gives_nothing(node.eqn):  # An empty batch must not unpack the weights.
            return [ad.zeros_like_aval(value.aval) for value in node.outputs]
        operands = [scope.values[value] for value in node.inputs]
        if results := recurrent.with_packed_weights(node, operands, self):
            return results
        inner = known_inputs(node.eqn, [isinstance(each, Known) for each in operands])
        if not any(map(any, inner)):
            return compat.bind(node.eqn, list(map(self.array, operands)), node.params)
        enter = {"scan": self._scan, "while": self._while, "cond": self._cond}.get(node.name)
        if enter:
            return enter(node.params, operands)
        (program,) = filter(compat.is_program, node.params.values())
        return self.run(program, *operands)

    # Bodies close over their known operands, so that what they compute from those leaves them.

    def _scan(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        fixed, carried = compat.scan_counts(params)

        def body(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(params["jaxpr"], *operands[:fixed], *carry, *inputs)
            return results[:carried], results[carried:]

        arrays = list(map(self.array, operands[fixed:]))
        options = {name: params[name] for name in ("reverse", "unroll")}
        # Without scanned arrays it needs the length, which it otherwise takes only as a number.
        options["length"] = None if arrays[carried:] else params["length"]
        carry, stacks = lax.scan(body, arrays[:carried], arrays[carried:], **options)
        return [*carry, *stacks]

    def _while(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]
        start = list(map(self.array, operands[end:]))

        def goes_on(carry: list[Any]) -> Any:
            return self.run(params["cond_jaxpr"], *operands[:middle], *carry)[0]

        def body(carry: list[Any]) -> list[Any]:
            results = self.run(params["body_jaxpr"], *operands[middle:end], *carry)
            if not compat.split_program(params["cond_jaxpr"])[0].outvars[0].aval.shape:
                return results
            # Under `vmap`, each example has a condition of its own.
            active = goes_on(carry)
            return [
                jnp.where(jnp.expand_dims(active, range(active.ndim, new.ndim)), new, old)
                for new, old in zip(map(jnp.asarray, results), carry, strict=True)
            ]

        return list(lax.while_loop(lambda carry: jnp.any(goes_on(carry)), body, start))

    def _cond(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        branches = [partial(self.run, branch, *operands[1:]) for branch in params["branches"]]
        if params.get("branches_platforms"):  # It must stay the choice that lowering makes.
            platforms = zip(params["branches_platforms"], branches, strict=True)
            return next(run for names, run in platforms if names is None or "cpu" in names)()
        return list(lax.switch(self.array(operands[0]), branches))


class Scope:
    """One program: its known values, and the ``nodes`` that are left to run, in order."""

    def __init__(self, staging: Staging, graph: Graph, operands: Sequence[Any]) -> None:
        self.staging, self.graph = staging, graph
        self.values: dict[Value, Any] = dict(zip(graph.inputs, operands, strict=True))
        waiting = graph.schedule()[::-1]
        folded = set()
        while waiting:
            node = waiting.pop()
            if node not in graph:
                continue
            inputs = list(map(self.known, node.inputs))
            if all(inputs) and node.name in folding.PLACEMENTS:
                self.values[node.output] = inputs[0]
                folded.add(node)
            elif all(inputs) and folding.can_fold(node.eqn):
                operation, avals = folding.operation_of(node.eqn), [v.aval for v in node.outputs]
                results = staging.store.derive(operation, *filter(None, inputs), avals=avals)
                self.values.update(zip(node.outputs, results, strict=True))
                folded.add(node)
            elif folding.is_stack_of_layers(node.eqn, list(map(bool, inputs))):
                waiting += graph.expand(node, partial(_unrolled, node.params), node.inputs)[::-1]
        for value in graph.outputs:
            self.known(value)
        self.nodes = [node for node in graph.schedule() if node not in folded]

    def known(self, value: Value) -> Known | None:
        if value.literal is not None and value not in self.values:
            self.values[value] = self.staging.store.literal(value.literal, value.aval)
        found = self.values.get(value)
        return found if isinstance(found, Known) else None

    def array(self, value: Value) -> Any:
        return self.staging.array(self.values[value])


def _unrolled(params: dict[str, Any], *operands: Any) -> list[Any]:
    fixed, carried = compat.scan_counts(params)
    jaxpr, consts = compat.split_program(params["jaxpr"])
    carry, stacks = operands[fixed : fixed + carried], operands[fixed + carried :]
    layers, steps = list(zip(*map(jnp.unstack, stacks), strict=True)), {}
    for index in sorted(range(len(layers)), reverse=params["reverse"]):
        with jax.named_scope(str(index)):
            results = compat.evaluate(jaxpr, [*consts, *operands[:fixed], *carry, *layers[index]])
        carry, steps[index] = tuple(results[:carried]), results[carried:]
    return [*carry, *map(jnp.stack, zip(*map(steps.__getitem__, sorted(steps)), strict=True))]
