"""Reading the values that are computed from one array as polynomials."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax import lax

from jax_mkl.rewrite.graph import IDENTITIES, VIEWS, Node, Value
from jax_mkl.rewrite.patterns import polynomials as algebra
from jax_mkl.rewrite.patterns.epilogue import is_widening
from jax_mkl.rewrite.patterns.polynomials import Axes, Polynomial, UnreadableError

SUMS = frozenset({"reduce_sum", "psum", "psum_invariant"})
_ARITHMETIC = frozenset(
    "add sub mul div neg square integer_pow pow sqrt rsqrt max select_n".split()  # noqa: SIM905
)
# Flax stacks its two moments, to send them in one collective.
_STACKING = frozenset({"concatenate", "stack", "slice"})
_READABLE = SUMS | _ARITHMETIC | _STACKING | VIEWS | IDENTITIES


def is_readable(node: Node) -> bool:
    """``stop_gradient``, custom derivatives and casts that round are not, among all else."""
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return False
    return (node.name in _READABLE and len(node.outputs) == 1) or is_widening(node)


class Reader:
    """Numbers the axes of ``x``, in parts fine enough to describe its ``reshaped`` form too.

    A value is read for given ``Axes``, which say where in ``x`` its elements are taken to lie.
    These are handed down to its operands, and must arrive at ``x`` as its own. An axis that holds
    only a negative number ``~i`` is read at position ``i``.
    """

    def __init__(self, x: Value, reshaped: Sequence[Any], last_position: int) -> None:
        self.x = x
        self.sizes = _common_parts(x.shape, reshaped)
        self.axes = self._regroup(range(len(self.sizes)), x.shape)
        self.known: dict[tuple[Value, Axes], Polynomial] = {}
        # The values that are looked into, with a guess at their axes.
        self.derived: dict[Value, Axes] = {x: self.axes}
        for node in _readable_from(x, last_position):
            self.derived[node.output] = self._guess_axes(node)

    def read(self, value: Value, axes: Axes) -> Polynomial:
        if (value, axes) not in self.known:
            self.known[value, axes] = self._read(value, axes)
        return self.known[value, axes]

    def _read(self, value: Value, axes: Axes) -> Polynomial:
        node = value.producer
        if value is self.x:
            if axes != self.axes:
                raise UnreadableError
            return algebra.power(algebra.Input())
        if value.constant is not None:
            return algebra.constant(value.constant)
        if node and is_readable(node) and (node.name in VIEWS | IDENTITIES or is_widening(node)):
            try:
                inner = self._axes_before(node, axes)
            except UnreadableError:
                if value in self.derived:
                    raise
            else:
                return self.read(node.inputs[0], inner)
        if not value.is_float:
            raise UnreadableError
        if node is None or value not in self.derived:
            if any(index < 0 for axis in axes for index in axis):
                raise UnreadableError
            return algebra.power(algebra.Parameter(value, axes))
        # Arithmetic in a half type rounds too coarsely to be called the same as ours.
        if value.dtype.itemsize < 4:
            raise UnreadableError
        if node.name in SUMS:
            return self._read_sum(node, axes)
        if node.name in _STACKING:
            return self._read_stacked(node, axes)
        return _arithmetic(node, lambda operand: self.read(operand, _broadcast(operand, axes)))

    def _axes_before(self, node: Node, axes: Axes) -> Axes:
        operand = node.inputs[0]
        if node.name == "transpose":
            order = list(node.params["permutation"])
            return tuple(axes[order.index(axis)] for axis in range(len(order)))
        if node.name == "broadcast_in_dim":
            return _broadcast(operand, tuple(axes[a] for a in node.params["broadcast_dimensions"]))
        if node.name in VIEWS:
            return self._regroup([index for axis in axes for index in axis], operand.shape)
        return axes

    def _read_sum(self, node: Node, axes: Axes) -> Polynomial:
        operand = node.inputs[0]
        if node.params.get("axis_index_groups") is not None:
            raise UnreadableError
        summed, names = _summed_axes(node)
        kept, guess = iter(axes), self.derived[operand]
        inner = tuple(guess[a] if a in summed else next(kept) for a in range(len(operand.shape)))
        indices = [index for axis in inner for index in axis]
        over = [index for axis in summed for index in inner[axis]]
        count = math.prod(operand.shape[axis] for axis in summed)
        if (
            len(set(indices)) < len(indices)
            or jax.export.is_symbolic_dim(count)
            or count != math.prod(self.sizes[index] for index in over)
        ):
            raise UnreadableError
        count *= math.prod(map(lax.axis_size, names))
        everything = frozenset([*over, *map(algebra.Named, names)])
        mean = algebra.mean(self.read(operand, inner), everything)
        return algebra.multiply(mean, algebra.constant(count))

    def _read_stacked(self, node: Node, axes: Axes) -> Polynomial:
        if node.name == "slice":
            (operand,), starts = node.inputs, node.params["start_indices"]
            picked = []
            for axis, start, before, after in zip(
                axes, starts, operand.shape, node.output.shape, strict=True
            ):
                if before != after and (after != 1 or jax.export.is_symbolic_dim(start)):
                    raise UnreadableError
                picked.append(axis if before == after else (~int(start),))
            return self.read(operand, tuple(picked))
        axis = node.params["axis" if node.name == "stack" else "dimension"]
        is_one_each = node.name == "stack" or all(part.shape[axis] == 1 for part in node.inputs)
        if not is_one_each or len(axes[axis]) != 1 or axes[axis][0] >= 0:
            raise UnreadableError
        unit: Axes = () if node.name == "stack" else ((),)
        return self.read(node.inputs[~axes[axis][0]], (*axes[:axis], *unit, *axes[axis + 1 :]))

    def _regroup(self, indices: Sequence[int], shape: Sequence[Any]) -> Axes:
        rest, axes = list(indices), []
        for size in shape:
            axis: list[int] = []
            while math.prod(self.sizes[index] for index in axis) != size:
                if not rest or rest[0] < 0:
                    raise UnreadableError
                axis.append(rest.pop(0))
            axes.append(tuple(axis))
        if rest:
            raise UnreadableError
        return tuple(axes)

    def _guess_axes(self, node: Node) -> Axes:
        """A wrong guess can only make a value unreadable. Unknown axes are empty."""
        rank = len(node.output.shape)
        known = [self.derived[value] for value in node.inputs if value in self.derived]
        axes = known[0]
        if node.name in SUMS:
            return tuple(axis for a, axis in enumerate(axes) if a not in _summed_axes(node)[0])
        if node.name == "transpose":
            return tuple(axes[a] for a in node.params["permutation"])
        if node.name == "broadcast_in_dim":
            moved = dict(zip(node.params["broadcast_dimensions"], axes, strict=True))
            return tuple(moved.get(a, ()) for a in range(rank))
        if node.name == "stack":
            return (*axes[: node.params["axis"]], (), *axes[node.params["axis"] :])
        if node.name in VIEWS:
            try:
                return self._regroup([index for axis in axes for index in axis], node.output.shape)
            except UnreadableError:
                return ((),) * rank
        return tuple(
            max((axes[a] for axes in known if axes), key=len, default=()) for a in range(rank)
        )


def _arithmetic(node: Node, read: Callable[[Value], Polynomial]) -> Polynomial:
    name, operands = node.name, node.inputs
    if name == "select_n":
        if operands[0].constant not in (0, 1):
            raise UnreadableError
        return read(operands[1 + int(operands[0].constant)])
    first = read(operands[0])
    if name == "neg":
        return algebra.subtract({}, first)
    exponents = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "integer_pow": node.params.get("y")}
    if name in exponents or name == "pow":
        return _raised(first, exponents.get(name, operands[-1].constant))
    second = read(operands[1])
    if name == "add":
        return algebra.add([*first.items(), *second.items()])
    if name == "sub":
        return algebra.subtract(first, second)
    if name == "max":
        # Libraries keep a variance from being rounded below 0. Ours never is.
        if (first and second) or algebra.as_spread(first or second).epsilon:
            raise UnreadableError
        return first or second
    if not (first and second):
        raise UnreadableError  # Zero times an infinity is not zero.
    return algebra.multiply(first, second if name == "mul" else algebra.reciprocal(second))


def _raised(base: Polynomial, exponent: float | None) -> Polynomial:
    if exponent in (0.5, -0.5):
        return algebra.power(algebra.as_spread(base), 1 if exponent == 0.5 else -1)
    if exponent == -1:
        return algebra.reciprocal(base)
    if exponent == 2:
        return algebra.multiply(base, base)
    raise UnreadableError


def _broadcast(operand: Value, axes: Axes) -> Axes:
    """The axes of an operand that is broadcast to ``axes``."""
    return tuple(() if size == 1 else axes[a] for a, size in enumerate(operand.shape))


def _summed_axes(node: Node) -> tuple[list[int], list[Hashable]]:
    """``vmap`` turns a collective's named axis into a numbered one."""
    axes = node.params["axes"]
    names = [axis for axis in axes if not hasattr(axis, "__index__")]
    return [int(axis) for axis in axes if axis not in names], names


def _readable_from(x: Value, last_position: int) -> list[Node]:
    found: dict[Node, None] = {}
    stack = [x]
    while stack:
        for node in stack.pop().users:
            if node not in found and node.position <= last_position and is_readable(node):
                found[node] = None
                stack.append(node.output)
    return sorted(found, key=lambda node: node.position)


def _common_parts(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """The coarsest shape of which both merge neighbouring axes."""
    rests = [[size for size in reversed(shape) if size != 1] for shape in (first, second)]
    parts = []
    while all(rests):
        sizes = [rest.pop() for rest in rests]
        if sizes[0] == sizes[1]:
            parts.append(sizes[0])
            continue
        if any(map(jax.export.is_symbolic_dim, sizes)) or max(sizes) % min(sizes):
            raise UnreadableError
        parts.append(min(sizes))
        rests[sizes.index(max(sizes))].append(max(sizes) // min(sizes))
    return parts
