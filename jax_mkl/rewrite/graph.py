"""A jaxpr as a graph in which a kernel can take over the definition of some values."""

import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jax_mkl.core import compat
from jax_mkl.core.blocked import is_real_dtype

# An array's axes from the outermost in memory to the innermost.
Order = tuple[int, ...]

# These change the type or the shape of their one operand, and leave its elements alone.
VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
IDENTITIES = frozenset({"copy", "pvary"})

_FOLDED: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "gt": operator.gt,
    "max": np.maximum,
    "sqrt": np.sqrt,
    **dict.fromkeys([*VIEWS, *IDENTITIES, "convert_element_type"], lambda value: value),
}


def names_an_algorithm(precision: Any) -> bool:
    """Such a ``precision`` sets the types that a product is computed in."""
    return isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


@dataclass(eq=False, repr=False)
class Value:
    aval: Any
    producer: "Node | None" = None
    users: list["Node"] = field(default_factory=list)
    literal: Any = None
    # What every element is, if the program itself says so.
    constant: float | None = None
    # The order in which it will probably be held. Only speed depends on this.
    order: Order | None = None
    number: int = field(default_factory=itertools.count().__next__)  # Sorts values by age.

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def sole_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 else None


class Kernel(ABC):
    """A match: our ops, in place of one or more equations.

    Each kind is a frozen dataclass of its operands and options. So a later pass can read a match,
    and install a changed copy that does more.
    """

    @property
    @abstractmethod
    def op(self) -> str: ...

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Value]: ...

    @property
    @abstractmethod
    def outputs(self) -> Sequence[Value]: ...

    @property
    def fused(self) -> Sequence[str]:
        """What it does besides its op."""
        return ()

    @property
    def advice(self) -> str | None:
        """What the program could change so that more is fused."""
        return None

    @abstractmethod
    def run(self, environment: Any) -> None:
        """Take the inputs from an ``Environment``, and put the outputs there."""


@dataclass(frozen=True)
class Refusal:
    """What a node was taken for, and why it stays with XLA."""

    op: str
    inputs: Sequence[Value]
    reason: str


@dataclass(eq=False, repr=False)
class Node:
    name: str  # The primitive's, unless the node has been recognised as something else.
    inputs: list[Value]
    outputs: list[Value]
    eqn: Any  # For a kernel, the equation that it is reported as.
    scope: Any  # The name stack, with those of inlined calls.
    position: int
    has_effects: bool = False
    follows: "Node | None" = None  # The previous node with effects.
    kernel: Kernel | None = None
    # Does what the equation does, to an array of any shape.
    elementwise: Callable[..., Any] | None = None
    declined: Refusal | None = None
    # It has been through a rewrite, or derives from an equation that has, and stays as it is.
    is_settled: bool = False

    @property
    def params(self) -> dict[str, Any]:
        return compat.params_of(self.eqn)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def other_input(self, value: Value) -> Value:
        return self.inputs[1] if self.inputs[0] is value else self.inputs[0]

    def prerequisites(self) -> Iterator["Node"]:
        yield from (value.producer for value in self.inputs if value.producer)
        if self.follows:
            yield self.follows


class Graph:
    """Holds only the nodes that an output or an effect needs. Plain ``jit`` calls are inlined."""

    def __init__(self, jaxpr: Any, inlines: Callable[[Any], bool] = lambda _: True) -> None:
        self._nodes: dict[Node, None] = {}
        self._inlines = inlines
        self._last_effect: Node | None = None
        self.is_expanded = False
        # Which nodes a match may start from.
        self.offers: Callable[[Node], bool] = lambda _: True
        self.inputs = [Value(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
        self.outputs = self._add(jaxpr, self.inputs, None)
        self._end = Node("output", self.outputs, [], None, None, len(self._nodes), has_effects=True)
        for value in self.outputs:
            value.users.append(self._end)
        self._release(list(self._nodes))

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes)

    def named(self, *names: str) -> Iterator[Node]:
        """In program order. Nodes that are replaced on the way are left out."""
        nodes = list(self._nodes)
        return (node for node in nodes if node.name in names and node in self and self.offers(node))

    def schedule(self) -> list[Node]:
        """Program order, but for what a kernel's other outputs need earlier."""
        done: dict[Node, None] = {}
        stack = sorted(self._nodes, key=lambda node: -node.position)
        while stack:
            waiting = [node for node in stack[-1].prerequisites() if node not in done]
            if waiting:
                stack += waiting
            else:
                done[stack.pop()] = None
        return list(done)

    def install(self, origin: Node, kernel: Kernel) -> None:
        """Let ``kernel`` define its outputs. Whatever else is still read keeps its definition.

        It is reported as the equation of ``origin``.
        """
        inputs, outputs = list(kernel.inputs), list(kernel.outputs)
        former = [value.producer for value in outputs if value.producer]
        position = max(node.position for node in former)
        node = Node("kernel", inputs, outputs, origin.eqn, origin.scope, position)
        node.kernel = kernel
        self._link(node)
        self._release(former)

    def expand(
        self, node: Node, function: Callable[..., Sequence[Any]], operands: Sequence[Value]
    ) -> list[Node]:
        """Put the equations of ``function`` in place of a node without effects, and give them.

        This must come before any kernel is installed, since those keep the values that they read.
        """
        with node.eqn.ctx.manager:
            jaxpr, consts = compat.trace(function, [value.aval for value in operands])
        pairs = zip((*jaxpr.constvars, *jaxpr.invars), consts, strict=False)
        inputs = [*(Value(var.aval, literal=const) for var, const in pairs), *operands]
        before = list(self._nodes)
        for old, new in zip(node.outputs, self._add(jaxpr, inputs, node.scope), strict=True):
            for user in old.users:
                user.inputs[user.inputs.index(old)] = new
            new.users += old.users
            old.users = []
        added, index = list(self._nodes)[len(before) :], before.index(node)
        self._nodes = dict.fromkeys([*before[:index], *added, *before[index:]])
        self._release([node, *added])
        for position, each in enumerate(self._nodes):
            each.position = position
        self._end.position, self.is_expanded = len(self._nodes), True
        return [each for each in added if each in self]

    def _link(self, node: Node) -> None:
        self._nodes[node] = None
        for value in node.inputs:
            value.users.append(node)
        for value in node.outputs:
            value.producer = node

    def _release(self, nodes: list[Node]) -> None:
        while nodes:
            node = nodes.pop()
            needed = any(value.users and value.producer is node for value in node.outputs)
            if node in self and not needed and not node.has_effects:
                del self._nodes[node]
                for value in node.inputs:
                    value.users.remove(node)
                nodes += node.prerequisites()

    def _add(self, jaxpr: Any, inputs: Sequence[Value], outer_scope: Any) -> list[Value]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any) -> Value:
            return _literal(atom) if isinstance(atom, Literal) else values[atom]

        for eqn in jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            scope = eqn.source_info.name_stack
            scope = scope if outer_scope is None else outer_scope + scope
            if (inlined := self._program_to_inline(eqn)) is not None:
                results = self._add(inlined, operands, scope)
            else:
                results = self._add_equation(eqn, operands, scope)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _program_to_inline(self, eqn: JaxprEqn) -> Any:
        jaxpr = eqn.params["jaxpr"].jaxpr if compat.is_plain_jit(eqn) else None
        return jaxpr if jaxpr is not None and self._inlines(jaxpr) else None

    def _add_equation(self, eqn: JaxprEqn, operands: list[Value], scope: Any) -> list[Value]:
        results = [Value(var.aval) for var in eqn.outvars]
        node = Node(compat.name_of(eqn), operands, results, eqn, scope, len(self._nodes))
        if compat.has_side_effects(eqn):
            node.has_effects, node.follows, self._last_effect = True, self._last_effect, node
        elif node.name in _FOLDED and all(value.constant is not None for value in operands):
            node.output.constant = _fold(node)
        self._link(node)
        return results


def depends_on(values: Iterable[Value], sources: Iterable[Value]) -> bool:
    """Whether one of ``values`` has to wait for one of ``sources``."""
    wanted = {value.producer for value in sources}
    stack = [value.producer for value in values if value.producer]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if node in wanted:
            return True
        fresh = set(node.prerequisites()) - seen
        seen |= fresh
        stack += fresh
    return False


def _literal(atom: Literal) -> Value:
    value = Value(atom.aval, literal=atom.val)
    if value.shape == () and value.dtype is not None and is_real_dtype(value.dtype):
        value.constant = float(np.asarray(atom.val, value.dtype))
    return value


def _fold(node: Node) -> float | None:
    # Integer arithmetic wraps and truncates in ways of its own.
    if not (node.output.is_float or node.name == "gt" or node.name in VIEWS | IDENTITIES):
        return None
    with np.errstate(all="ignore"):
        exact = _FOLDED[node.name](*(np.array(value.constant) for value in node.inputs))
        return float(np.asarray(exact).astype(node.output.dtype))
