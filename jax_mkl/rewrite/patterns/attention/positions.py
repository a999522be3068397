"""Reading the conditions that compare positions as a window or a length, which need no array."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.rewrite.patterns.attention.axes import Axis, Factor, Placed, finest, size_of
from jax_mkl.rewrite.patterns.attention.masks import Condition
from jax_mkl.rewrite.patterns.attention.stored_positions import counts_from_zero

_MOST_STEPS = 8
# Sums of a few such numbers cannot overflow an int32.
_LARGEST = 2**26
# Each comparison as `sign * (first - second) >= gap`.
_COMPARISONS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}


@dataclass(frozen=True)
class _Sum:
    """A constant, plus the positions along some axes, each with a sign."""

    constant: int = 0
    positions: tuple[tuple[Axis, int], ...] = ()

    def plus(self, other: "_Sum", sign: int = 1) -> "_Sum":
        more = ((axis, sign * own) for axis, own in other.positions)
        return _Sum(self.constant + sign * other.constant, (*self.positions, *more))

    def steps(self) -> dict[Factor, Any]:
        """By how much it grows along each factor."""
        total: Counter[Factor] = Counter()
        for axis, sign in self.positions:
            total.update(_strides(finest(axis), sign))
        return {factor: step for factor, step in total.items() if step != 0}


@dataclass(frozen=True)
class Window:
    """Query ``i`` sees the keys from ``i - left`` to ``i + right``."""

    queries: Axis
    left: int | None = None
    right: int | None = None

    def narrowed(self, other: "Window") -> "Window | None":
        if finest(self.queries) != finest(other.queries):
            return None
        pairs = (self.left, other.left), (self.right, other.right)
        limits = (min((n for n in pair if n is not None), default=None) for pair in pairs)
        return Window(self.queries, *limits)

    def leaves_each_query_a_key(self, keys: Axis) -> bool:
        left, right = (math.inf if n is None else n for n in (self.left, self.right))
        excess = size_of(self.queries) - size_of(keys)
        if jax.export.is_symbolic_dim(excess):
            return False
        return bool(right >= 0 and left + right >= 0 and left >= excess)


@dataclass(frozen=True)
class Length:
    """The positions along ``axis`` that are below ``limit + offset``."""

    axis: Axis
    limit: Placed
    offset: int

    def of(self, limit: jax.Array) -> jax.Array:
        lowest, highest = -self.offset, size_of(self.axis) - self.offset
        return (jnp.clip(limit, lowest, highest) + self.offset).astype(np.int32)


def window_of(condition: Condition, keys: Axis) -> Window | None:
    if (sides := _sides(condition)) is None:
        return None
    larger, smaller, gap = sides
    upper, smaller = _sum_of(larger), smaller.source()
    is_distance = smaller.made_by == "abs"
    lower = _sum_of(smaller.operands[0] if is_distance else smaller)
    if upper is None or lower is None:
        return None
    window = _at_least_zero(upper.plus(lower, -1).plus(_Sum(-gap)), keys)
    if window and is_distance:
        other = _at_least_zero(upper.plus(lower).plus(_Sum(-gap)), keys)
        return other and window.narrowed(other)
    return window


def length_of(condition: Condition) -> Length | None:
    if (sides := _sides(condition)) is None:
        return None
    limit, position, gap = sides
    if (total := _sum_of(position)) is None or not (axis := _counted(total.steps(), 1)):
        return None
    return Length(axis, limit.source(), 1 - gap - total.constant)


def _sides(condition: Condition) -> tuple[Placed, Placed, int] | None:
    """Two arrays and a gap. It passes where the first exceeds the second by that or more."""
    here = condition.array
    if here.made_by not in _COMPARISONS or not _is_index(here.operands[0]):
        return None
    sign, gap = _COMPARISONS[here.made_by]
    if not condition.expected:
        sign, gap = -sign, 1 - gap
    larger, smaller = here.operands[::sign]
    return larger, smaller, gap


def _is_index(here: Placed) -> bool:
    return here.value.dtype in (np.int32, np.int64)


def _strides(axis: Axis, sign: int) -> dict[Factor, Any]:
    return {factor: sign * size_of(axis[place + 1 :]) for place, factor in enumerate(axis)}


def _counted(steps: dict[Factor, Any], sign: int) -> Axis | None:
    """The axis whose position, with this sign, has these steps."""
    axis: Axis = ()
    while len(axis) < len(steps):
        slower = [factor for factor, step in steps.items() if step == sign * size_of(axis)]
        if len(slower) != 1:
            return None
        axis = (*slower, *axis)
    return axis


def _at_least_zero(total: _Sum, keys: Axis) -> Window | None:
    steps, keys = total.steps(), finest(keys)
    of_keys = {factor: steps.pop(factor, 0) for factor in keys}
    for sign, side in [(1, "right"), (-1, "left")]:
        if of_keys == _strides(keys, -sign) and (queries := _counted(steps, sign)):
            return Window(queries, **{side: total.constant})
    return None


def _sum_of(here: Placed, depth: int = _MOST_STEPS) -> _Sum | None:
    here = here.source()
    value, name = here.value, here.made_by
    if not (depth and _is_index(here)):
        return None
    if value.constant is not None:
        return _Sum(int(value.constant)) if abs(value.constant) < _LARGEST else None
    if name == "iota":
        return _Sum(0, ((here.axes[here.node.params["dimension"]], 1),))
    if counts_from_zero(value):
        return _Sum(0, ((here.axes[0], 1),))
    if name == "cumsum" and here.node.inputs[0].constant == 1 and not here.node.params["reverse"]:
        return _Sum(1, ((here.axes[here.node.params["axis"]], 1),))
    if name not in ("add", "sub", "neg", "convert_element_type"):
        return None
    total = _Sum()
    signs = {"sub": (1, -1), "neg": (-1,)}.get(name, (1, 1))
    for operand, sign in zip(here.operands, signs, strict=False):
        if (term := _sum_of(operand, depth - 1)) is None:
            return None
        total = total.plus(term, sign)
    return total
