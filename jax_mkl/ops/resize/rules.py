"""Where XLA resizes faster than a call does."""

import math
from collections.abc import Sequence

from jax_mkl.core.custom_call import Shaped, nominal_shape
from jax_mkl.core.routing import element_count, size_objection
from jax_mkl.ops.resize.matrix import Matrix

# A call's attributes are compiled as text. They have an entry for each tap and for each output.
MOST_ENTRIES = 2**21
_FEWEST_ELEMENTS = 2**10
_FEWEST_COPIED_ELEMENTS = 2**16
# Each call reads its attributes, and an entry takes as long as copying several elements.
_FEWEST_COPIES_PER_ENTRY = 8
_NARROWEST = 16
_SHORTEST_ROW = 8
_SHORTEST_COPIED_ROW = 32
_STEEP_SHRINKAGE = 4


def is_narrow(shape: Sequence[int]) -> bool:
    """Whether such a pixel is so short that the kernel transposes it, which a copy need not do."""
    return math.prod(shape) < _NARROWEST


def objection(x: Shaped, y: Shaped, by_axis: dict[int, Matrix]) -> str | None:
    """Axes are counted from the end."""
    each, larger = by_axis.values(), max(x, y, key=element_count)
    entries = sum(len(matrix.weights) + matrix.output_size for matrix in each)
    if entries > MOST_ENTRIES:
        return f"a call with {entries} weights and outputs would be slow to compile"
    copies = all(matrix.selects for matrix in each)
    is_gradient_of_copy = all(matrix.transposed.selects for matrix in each)
    fewest = _FEWEST_COPIED_ELEMENTS if copies or is_gradient_of_copy else _FEWEST_ELEMENTS
    if reason := size_objection(y if copies else larger, fewest):
        return reason

    last = by_axis[max(by_axis)]
    pixel = nominal_shape(x)[len(x.shape) + max(by_axis) + 1 :]
    before, after = (size * math.prod(pixel) for size in (last.input_size, last.output_size))
    if max(before, after) < _SHORTEST_ROW:
        return "XLA is faster on rows of a few elements"
    is_long = element_count(larger) < _FEWEST_COPIES_PER_ENTRY * entries
    if is_long and (copies or is_gradient_of_copy):
        return "XLA is faster on a few long signals"
    picks_few = after < _SHORTEST_COPIED_ROW or after * _STEEP_SHRINKAGE <= before
    if copies and picks_few and is_narrow(pixel):
        return "XLA is faster at picking a few pixels with few channels"
    return None
