"""The targets, called by name with buffers and attributes that the ops would never give."""

import jax
import numpy as np
import pytest

from tests.support import call_target

FULL, ROW = np.ones((2, 3, 4), np.float32), np.ones((2, 1, 4), np.float32)
ATTRIBUTES = {
    "version": 1,
    "largest": 0,
    "clamp": (0.0, 6.0),
    "size": (3, 4),
    "source_axes": (0, 1),
    "source_begin": (0, 0),
    "target_axes": (0, 1),
    "target_begin": (0, 0),
}
# The operands and results of a valid call.
TARGETS = {
    "reorder": ([FULL], [FULL]),
    "add": ([FULL, ROW], [FULL]),
    "reduce_extreme": ([FULL], [ROW, ROW]),
    "reduce_extreme_backward": ([ROW, FULL, ROW], [FULL]),
}


def _error(target, operands, results, **changes):
    """What the call is refused with, or "" if it runs."""
    try:
        call_target(target, operands, results, ATTRIBUTES | changes)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        return str(error)
    return ""


@pytest.mark.parametrize("target", TARGETS)
def test_every_buffer_is_checked(target):
    operands, results = TARGETS[target]
    assert not _error(target, operands, results)
    arrays = [*operands, *results]
    for index, array in enumerate(arrays):
        for wrong in (array[..., 1:], array[0], array.astype(np.int8)):
            changed = [wrong if i == index else other for i, other in enumerate(arrays)]
            assert "must" in _error(target, changed[: len(operands)], changed[len(operands) :])
    assert "expected" in _error(target, operands * 2, results)
    assert "must" in _error(target, *([a > 0 for a in side] for side in (operands, results)))


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("reorder", {"size": (3, 5)}, "inside the source"),
        ("reorder", {"size": (-1, 4)}, "size must be from 0"),
        ("reorder", {"source_begin": (2**63 - 1, 0)}, "inside the source"),
        ("reorder", {"target_begin": (0, 1)}, "inside the target"),
        ("reorder", {"target_axes": (1, 0)}, "inside the target"),
        ("reorder", {"target_axes": (1, 1)}, "must name every axis"),
        ("reorder", {"source_axes": (0, 2)}, "source_axes must be from 0 to 1"),
        ("reorder", {"source_axes": (0, 1, 0, 1)}, "must have 2 entries"),
        ("add", {"clamp": (1.0, np.nan)}, "low <= high"),
        ("reduce_extreme", {"largest": 2}, "largest must be from 0 to 1"),
    ],
)
def test_attributes_are_checked(target, changes, message):
    assert message in _error(target, *TARGETS[target], **changes)


def test_odd_blocks_and_empty_reductions_are_refused():
    assert "a block must divide" in _error(
        "reorder", [FULL[..., :3]], [FULL], source_axes=(0, 1, 1)
    )
    assert "must not be empty" in _error("reduce_extreme", [FULL[:, :0]], [ROW])
