"""A graph whose equations are edited and written out again, with no tracing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from jax_mkl.core import compat
from jax_mkl.rewrite import calls
from jax_mkl.rewrite.graph import Graph, Node, Value

# Once no derivative will be taken, these only call their programs.
_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call", "closed_call", "eval_jaxpr"})


class Program(Graph):
    def __init__(self, jaxpr: Any, inlines: Callable[[Any], bool]) -> None:
        super().__init__(jaxpr, inlines)
        self._jaxpr = jaxpr
        self.is_changed = False

    def define(
        self,
        origin: Node,
        primitive: Primitive,
        params: Mapping[str, Any],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        """Let a new equation, from the same source line as ``origin``, define ``outputs``."""
        former = [value.producer for value in outputs if value.producer]
        outvars = [Var(value.aval) for value in outputs]
        eqn = origin.eqn.replace(primitive=primitive, params=dict(params), outvars=outvars)
        position = max(node.position for node in (origin, *former))
        self._link(Node(primitive.name, [*inputs], [*outputs], eqn, origin.scope, position))
        self._release(former)
        self.is_changed = True

    def change_params(self, node: Node, params: Mapping[str, Any]) -> None:
        node.eqn, self.is_changed = node.eqn.replace(params=dict(params)), True

    def to_jaxpr(self) -> Any:
        jaxpr = self._jaxpr
        names = dict(zip(self.inputs, (*jaxpr.constvars, *jaxpr.invars), strict=True))
        taken, eqns = set(names.values()), []

        def atom(value: Value) -> Any:
            return names[value] if value.literal is None else Literal(value.literal, value.aval)

        for node in self.schedule():
            # Effects can name variables, so these are kept unless a program is inlined twice.
            outvars = [Var(var.aval) if var in taken else var for var in node.eqn.outvars]
            taken.update(outvars)
            pairs = zip(node.outputs, outvars, strict=True)
            names.update((value, var) for value, var in pairs if value.producer is node)
            source = node.eqn.source_info.replace(name_stack=node.scope)
            invars = list(map(atom, node.inputs))
            eqns.append(node.eqn.replace(invars=invars, outvars=outvars, source_info=source))
        return jaxpr.replace(eqns=eqns, outvars=list(map(atom, self.outputs)))

    def _program_to_inline(self, eqn: JaxprEqn) -> Any:
        if compat.has_side_effects(eqn):
            return None
        if eqn.primitive.name not in _CALLS:
            return super()._program_to_inline(eqn)
        (jaxpr,) = calls.programs_in(eqn.primitive.name, eqn.params)
        takes_all = len(eqn.invars) == len(jaxpr.constvars) + len(jaxpr.invars)
        return jaxpr if takes_all and self._inlines(jaxpr) else None
