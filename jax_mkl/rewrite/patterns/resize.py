"""Resizes, in the order in which their input is held.

A stock resize takes one axis at a time. Each step is a product with a matrix of weights, a gather
of the nearest pixels, or a broadcast that a reshape merges into the axis. The weights and indices
are evaluated, so the method need not be known. Steps along different axes then become one op.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_mkl.core import sharding
from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import nominal_shape
from jax_mkl.core.routing import KERNEL_FLOATS, Declined, element_count, is_ruled_out
from jax_mkl.ops.resize.matrix import Matrix
from jax_mkl.ops.resize.primitive import Matrices, matrices_for, resize_op, transposed
from jax_mkl.ops.resize.rules import MOST_ENTRIES, is_narrow
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Order, Refusal, Value, names_an_algorithm
from jax_mkl.rewrite.layouts import ELEMENTWISE, Environment, full_order, long_axes, permuted
from jax_mkl.rewrite.patterns import tables
from jax_mkl.rewrite.patterns.epilogue import Aligned

# The primitives that a step ends in.
STEPS = ("dot_general", "gather", "reshape")
# The widest filter, Lanczos's of radius 5, spans this many pixels of the coarser side.
_WIDEST_FILTER = 11
# Weights that were rounded to bfloat16 add up to 1 only roughly.
_ROUNDING = 0.02
_CROPS = ("slice", "dynamic_slice")
_OUTER = (((), ()), ((), ()))


@dataclass(frozen=True)
class Resize(Kernel):
    """The source times a sparse matrix along each of some axes."""

    source: Value
    result: Aligned  # With the source's axes. It also knows those resized to one pixel.
    by_axis: dict[int, Matrix]
    backend: Backend
    steps: tuple[Node, ...]

    @property
    def op(self) -> str:
        return "resize"

    @property
    def inputs(self) -> list[Value]:
        return [self.source]

    @property
    def outputs(self) -> list[Value]:
        return [self.result.value]

    def source_order(self, held: Order | None) -> Order:
        """A resize can make a unit axis long, so its place is kept where that is known."""
        shape = self.source.shape
        return held if held and len(held) == len(shape) else full_order(shape, held)

    def matrices(self, order: Order) -> Matrices:
        return matrices_for({order.index(axis): m for axis, m in self.by_axis.items()}, len(order))

    def objection(self, order: Order) -> str | None:
        """Why XLA is better at the forward pass, if that only copies pixels."""
        each, reader = self.by_axis.values(), self.result.value.sole_user
        if reader and reader.name in _CROPS and all(matrix.selects for matrix in each):
            return "XLA copies only the pixels that the crop keeps"
        if not all(matrix.repeats for matrix in each):
            return None
        if reader and reader.name in ELEMENTWISE:
            return "XLA repeats the pixels within the op that reads them"
        channels = order[max(map(order.index, self.by_axis)) + 1 :]
        pixel = permuted(nominal_shape(self.source.aval), channels)
        if is_narrow(pixel) and all(step.name == "reshape" for step in self.steps):
            return "XLA's broadcast is faster for pixels with few channels"
        return None

    def run(self, environment: Environment) -> None:
        order = self.source_order(environment.order_of(self.source))
        x = environment.take(self.source, order)
        (y,) = resize_op(
            x, matrices=self.matrices(order), objection=self.objection(order), backend=self.backend
        )
        self.result.put(environment, y, order)


def is_anchor(eqn: Any) -> bool:
    """Coordinates, or a broadcast that repeats the pixels of an axis."""
    if eqn.primitive.name != "broadcast_in_dim":
        return tables.is_coordinate(eqn)
    x, wide = eqn.invars[0].aval, eqn.outvars[0].aval
    kept = {eqn.params["broadcast_dimensions"][axis] for axis in long_axes(x.shape)}
    repeated = set(long_axes(wide.shape)) - kept
    return len(kept) > 1 and wide.dtype in KERNEL_FLOATS and any(a - 1 in kept for a in repeated)


def replace_all(graph: Graph, backend: Backend) -> None:
    found: dict[Value, Resize] = {}
    for node in graph.named(*STEPS, "transpose"):
        if node.output.dtype not in KERNEL_FLOATS or not element_count(node.output.aval):
            continue
        if node.name == "transpose":
            if (earlier := found.get(node.inputs[0])) and node.inputs[0].sole_user:
                found[node.output] = _past_transpose(earlier, node)
        elif step := next(_READERS[node.name](node, backend), None):
            earlier = found.get(step.source) if step.source.sole_user else None
            found[node.output] = (earlier and _joined(earlier, step)) or step
    # The longest comes first. It takes its steps out of the graph, or leaves them all to XLA.
    left: set[Node] = set()
    for resize in reversed(found.values()):
        if (last := resize.steps[-1]) not in graph or last in left or _is_best_fused(resize):
            continue
        if (reason := _refusal(resize)) is None:
            graph.install(last, resize)
            continue
        left.update(resize.steps)
        for node in resize.steps:
            if node.name != "reshape":
                node.declined = Refusal("resize", resize.inputs, reason)


def _is_best_fused(resize: Resize) -> bool:
    """XLA does one repeat within the op that reads it, and most are not of pixels at all."""
    return len(resize.by_axis) == 1 and resize.steps[0].name == "reshape"


def _refusal(resize: Resize) -> str | None:
    """A gradient may yet be taken, and a kernel for that is enough. Each op chooses again."""
    if any(sharding.spec_of(resize.source.aval)[min(resize.by_axis) :]):
        return "it is split across devices along an axis other than its batch"
    x, matrices = resize.source.aval, resize.matrices(resize.source_order(None))
    route = resize_op.choose(x, backend=resize.backend, matrices=matrices)
    if not (isinstance(route, Declined) and is_ruled_out(route)):
        return None
    (y,) = resize_op.results(x, matrices=matrices)
    gradient = resize_op.choose(y, backend=resize.backend, matrices=transposed(matrices))
    return route.reason if is_ruled_out(gradient) else None


def _past_transpose(resize: Resize, transpose: Node) -> Resize:
    new = list(transpose.params["permutation"]).index
    axes = {new(axis): ours for axis, ours in resize.result.axes.items()}
    return replace(resize, result=Aligned(transpose.output, axes))


def _joined(first: Resize, second: Resize) -> Resize | None:
    ours = first.result.axes
    if any(axis not in ours or ours[axis] in first.by_axis for axis in second.by_axis):
        return None
    axes = {new: ours[axis] for new, axis in second.result.axes.items() if axis in ours}
    return replace(
        first,
        result=Aligned(second.result.value, axes),
        by_axis=first.by_axis | {ours[axis]: matrix for axis, matrix in second.by_axis.items()},
        steps=first.steps + second.steps,
    )


def _step(node: Node, x: Value, by_axis: dict[int, Matrix], place: int, backend: Backend) -> Resize:
    """The result has the resized axes from ``place`` on, and the others in their order."""
    axes = [axis for axis in range(len(x.shape)) if axis not in by_axis]
    axes[place:place] = by_axis
    return Resize(x, Aligned(node.output, dict(enumerate(axes))), by_axis, backend, (node,))


def _products(node: Node, backend: Backend) -> Iterator[Resize]:
    contracted, batch = node.params["dimension_numbers"]
    is_named = names_an_algorithm(node.params["precision"])
    if batch[0] or is_named or any(value.dtype != node.output.dtype for value in node.inputs):
        return
    for index in (0, 1):
        factors, x = _factors(node.inputs[index]), node.inputs[1 - index]
        pairs = sorted(zip(contracted[index], contracted[1 - index], strict=True))
        # One axis of each matrix is summed over.
        is_one_each = [summed // 2 for summed, _ in pairs] == list(range(len(factors)))
        if is_one_each and all(len(factor.shape) == 2 for factor in factors):
            by_axis = {
                int(axis): matrix
                for factor, (summed, axis) in zip(factors, pairs, strict=True)
                if (matrix := _weights(factor, int(summed) % 2))
            }
            if len(by_axis) == len(factors):
                yield _step(node, x, by_axis, index * (len(x.shape) - len(factors)), backend)


def _factors(table: Value) -> list[Value]:
    """For an image of one pixel, ``einsum`` starts with the outer product of the matrices."""
    node = table.producer
    if node is None or node.name != "dot_general" or node.params["dimension_numbers"] != _OUTER:
        return [table]
    return [factor for operand in node.inputs for factor in _factors(operand)]


def _weights(table: Value, summed: int) -> Matrix | None:
    """If the table is the matrix of a resize, or of its gradient."""
    recipe = tables.recipe_of(table)
    if not (recipe and tables.is_cut_off(recipe)):
        return None
    if not (entries := tables.nonzeros(recipe, _WIDEST_FILTER * max(table.shape))):
        return None
    places, weights = entries
    sizes = table.shape[summed], table.shape[1 - summed]
    matrix = Matrix.of_taps(sizes, places[1 - summed], places[summed], weights.astype(np.float64))
    return matrix if _interpolates(matrix) or _interpolates(matrix.transposed) else None


def _interpolates(matrix: Matrix) -> bool:
    """Whether each output is a weighted mean of neighbouring inputs, or lies outside them all."""
    counts = matrix.counts[matrix.counts > 0]
    ends = np.cumsum(counts)
    spans = matrix.inputs[ends - 1] + 1 - matrix.inputs[ends - counts]
    sums = np.bincount(matrix.outputs, matrix.weights)[matrix.outputs]
    is_banded = 0 < spans.sum() <= _WIDEST_FILTER * max(matrix.input_size, matrix.output_size)
    return bool(is_banded and np.all(np.abs(sums - 1) < _ROUNDING))


def _gathers(node: Node, backend: Backend) -> Iterator[Resize]:
    (x, table), numbers = node.inputs, node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims or len(table.shape) != 2:
        return
    axis = int(numbers.start_index_map[0])
    size, whole = x.shape[axis], (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if tuple(numbers.collapsed_slice_dims) != (axis,) or tuple(node.params["slice_sizes"]) != whole:
        return
    recipe = _is_short(size) and _is_short(table.shape[0]) and tables.recipe_of(table)
    if not (recipe and tables.rounds_alike_anywhere(recipe)):
        return
    if entries := tables.nonzeros(recipe, table.shape[0]):
        indices = np.zeros(table.shape[0], np.int64)
        indices[entries[0][0]] = entries[1]
        if _are_nearest(indices, size):
            (place,) = set(range(len(x.shape))) - set(map(int, numbers.offset_dims))
            yield _step(node, x, {axis: Matrix.selecting(size, indices)}, place, backend)


def _is_short(length: Any) -> bool:
    """The matrix of a longer axis takes much memory, only to be left to XLA."""
    return not jax.export.is_symbolic_dim(length) and length <= MOST_ENTRIES


def _are_nearest(indices: np.ndarray, size: int) -> bool:
    """Whether they ascend evenly over the whole axis, under any rule for corners and rounding."""
    step = size / len(indices)
    offsets = indices + 0.5 - (np.arange(len(indices)) + 0.5) * step
    ascend = np.all(np.diff(indices, prepend=0, append=size - 1) >= 0)
    return bool(ascend and np.all(np.abs(offsets) <= step + 1))


def _repeats(node: Node, backend: Backend) -> Iterator[Resize]:
    """Each long axis of the result is one of the source's, merged with its copies if it has any."""
    wide = node.inputs[0]
    if not wide.producer or wide.producer.name != "broadcast_in_dim" or node.params["dimensions"]:
        return
    source = Aligned.itself(wide).before_views()
    ours = {axis: own for own, axis in source.axes.items()}
    copies: dict[int, Any] = {}  # By the source's axes, in the order of the result's.
    for axis in long_axes(wide.shape):
        if axis in ours:
            copies[ours[axis]] = 1
        elif copies and not jax.export.is_symbolic_dim(wide.shape[axis]):
            copies[next(reversed(copies))] *= wide.shape[axis]
        else:
            return
    shape, result = source.value.shape, node.output
    axes = long_axes(result.shape)
    repeated = {axis: count for axis, count in copies.items() if count != 1}
    if (
        repeated
        and [result.shape[axis] for axis in axes] == [shape[a] * n for a, n in copies.items()]
        and all(_is_short(shape[axis] * count) for axis, count in repeated.items())
    ):
        by_axis = {
            axis: Matrix.selecting(shape[axis], np.arange(shape[axis]).repeat(count))
            for axis, count in repeated.items()
        }
        aligned = Aligned(result, dict(zip(axes, copies, strict=True)))
        yield Resize(source.value, aligned, by_axis, backend, (node,))


_READERS = {"dot_general": _products, "gather": _gathers, "reshape": _repeats}
