"""Following a cell's units back through the ops that only move elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_mkl.rewrite.graph import IDENTITIES, VIEWS, Node, Value
from jax_mkl.rewrite.patterns.polynomials import UnreadableError

MOVES = VIEWS | IDENTITIES | {"slice", "split", "unstack"}


@dataclass(frozen=True)
class Place:
    """Where a value has the element for each example and each unit."""

    # For each axis of the batch, the value's own, or None if it is the same along that axis.
    batch: tuple[int | None, ...]
    # For each unit, an index into the value's other axes, taken as one.
    columns: tuple[int, ...]

    def other_axes(self, value: Value) -> list[int]:
        return [axis for axis in range(len(value.shape)) if axis not in self.batch]

    def one_example(self, value: Value) -> tuple[int, ...]:
        """The value's shape with a batch of one."""
        shape = tuple(1 if axis in self.batch else n for axis, n in enumerate(value.shape))
        if any(map(jax.export.is_symbolic_dim, shape)):
            raise UnreadableError
        return shape

    def covers(self, value: Value) -> bool:
        """Whether the value is a state: the batch, and all units in their order on one axis."""
        widths = [n for n in self.one_example(value) if n != 1]
        count = len(self.columns)
        return None not in self.batch and widths == [count] and self.columns == (*range(count),)


def before_move(value: Value, place: Place) -> Place:
    """The place in the operand of the node, one of ``MOVES``, that makes ``value``."""
    node = value.producer
    assert node is not None
    operand, params = node.inputs[0], node.params
    if len(node.inputs) != 1:
        raise UnreadableError
    if node.name in IDENTITIES:
        return place
    if node.name == "broadcast_in_dim":
        return broadcast_from(operand, value, place, params["broadcast_dimensions"])
    if node.name == "transpose":
        order = params["permutation"]
        batch = tuple(None if axis is None else int(order[axis]) for axis in place.batch)
        return _moved(place, batch, _numbered(operand, batch).transpose(order))
    if node.name in VIEWS:
        if params.get("dimensions") is not None and node.name == "reshape":
            raise UnreadableError
        return Place(tuple(_before_reshape(operand, value, a) for a in place.batch), place.columns)
    return _before_cut(node, value, place)


def broadcast_from(
    operand: Value, value: Value, place: Place, axes: Sequence[int] | None = None
) -> Place:
    """``axes`` are where the operand's lie in ``value``. An elementwise op leaves them in place."""
    if operand.shape == value.shape and axes is None:
        return place
    axes = range(len(operand.shape)) if axes is None else axes
    own = {int(axis): index for index, axis in enumerate(axes) if operand.shape[index] != 1}
    batch = tuple(None if axis is None else own.get(axis) for axis in place.batch)
    numbers, shape = _numbered(operand, batch), place.one_example(value)
    aligned = [numbers.shape[own[axis]] if axis in own else 1 for axis in range(len(shape))]
    in_order = numbers.transpose(np.argsort(axes))  # A broadcast may also permute the axes.
    return _moved(place, batch, np.broadcast_to(in_order.reshape(aligned), shape))


def _before_cut(node: Node, value: Value, place: Place) -> Place:
    (operand,), params, index = node.inputs, node.params, node.outputs.index(value)
    cuts: list[Any] = [slice(None)] * len(operand.shape)
    batch = place.batch
    if node.name == "slice":
        strides = params["strides"] or [1] * len(cuts)
        cuts = list(map(slice, params["start_indices"], params["limit_indices"], strides))
    elif node.name == "split":
        start = sum(params["sizes"][:index])
        cuts[params["axis"]] = slice(start, start + params["sizes"][index])
    else:
        cuts[params["axis"]] = index
        batch = tuple(None if a is None else a + (a >= params["axis"]) for a in batch)
    for before, after in zip(batch, place.batch, strict=True):
        if before is not None and after is not None:
            if operand.shape[before] != value.shape[after]:
                raise UnreadableError
            cuts[before] = slice(None)
    return _moved(place, batch, _numbered(operand, batch)[tuple(cuts)])


def _before_reshape(operand: Value, value: Value, axis: int | None) -> int | None:
    if axis is None:
        return None
    outer = math.prod(value.shape[:axis])
    for own, size in enumerate(operand.shape):
        if size == value.shape[axis] and math.prod(operand.shape[:own]) == outer:
            return own
    raise UnreadableError


def _numbered(value: Value, batch: tuple[int | None, ...]) -> np.ndarray:
    shape = Place(batch, ()).one_example(value)
    return np.arange(math.prod(shape)).reshape(shape)


def _moved(place: Place, batch: tuple[int | None, ...], numbers: np.ndarray) -> Place:
    return Place(batch, tuple(np.ravel(numbers)[list(place.columns)].tolist()))
