"""The targets, called by name with buffers and attributes that the ops would never give."""

import jax
import numpy as np
import pytest

from tests.support import call_target

FULL, VECTOR = np.ones((2, 3, 4), np.float32), np.ones(4, np.float32)
ATTRIBUTES = {
    "version": 1,
    "axes": (2, 0),
    "activation": 0,
    "clamp": (0.0, 6.0),
    "from_output": 0,
    "addend_start": 0,
    "centred": 1,
    "epsilon": 1e-5,
}
# The operands and results of a valid call, with all that is optional.
TARGETS = {
    "norm_moments": ([FULL], [VECTOR] * 2),
    "norm_affine": ([FULL, *[VECTOR] * 3, FULL], [FULL]),
    "norm_grad_sums": ([FULL, FULL, *[VECTOR] * 3, FULL], [VECTOR, VECTOR, FULL]),
    "norm_input_grad": ([FULL, FULL, *[VECTOR] * 5, FULL], [FULL]),
    "row_norm": ([FULL, VECTOR, VECTOR], [FULL]),
    "row_norm_backward": ([FULL, FULL, VECTOR], [FULL, VECTOR, VECTOR]),
    "exp_sum": ([FULL, FULL[..., :1]], [FULL[..., :1]]),
    "exp_sum_backward": ([FULL, *[FULL[..., :1]] * 2], [FULL]),
    "softmax": ([FULL], [FULL]),
    "softmax_backward": ([FULL, FULL], [FULL]),
}


def _assert_refused(target, operands, results, message, **changes):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{target}: .*{message}"):
        call_target(target, operands, results, ATTRIBUTES | changes)


@pytest.mark.parametrize("target", TARGETS)
def test_every_buffer_is_checked(target):
    operands, results = TARGETS[target]
    assert all(
        np.isfinite(result).all() for result in call_target(target, operands, results, ATTRIBUTES)
    )
    arrays, count = [*operands, *results], len(operands)
    for index, array in enumerate(arrays):
        # A sum takes rows of any length.
        shorter = array[1:] if target == "exp_sum" else array[..., 1:]
        for wrong in (shorter, array.astype(np.int8)):
            changed = [*arrays[:index], wrong, *arrays[index + 1 :]]
            _assert_refused(target, changed[:count], changed[count:], "must be")
    _assert_refused(target, [*operands, FULL], results, "expected")
    _assert_refused(target, [np.float32(1)] * count, results, "must have at least")


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("norm_moments", {"axes": (2, 1)}, "at least 4 axes"),
        ("norm_moments", {"axes": (-1, 0)}, "axes must be from 0"),
        ("norm_moments", {"axes": (1, 0)}, "first 1 axes of x"),
        ("norm_affine", {"activation": 9}, "activation must be from 0 to 8"),
        ("norm_affine", {"clamp": (1.0, np.nan)}, "low <= high"),
        ("norm_grad_sums", {"activation": 3, "from_output": 1}, "needs a clamp"),
        ("norm_input_grad", {"activation": 3}, "must be a clamp"),
        ("norm_input_grad", {"addend_start": 1}, "must be long enough"),
        ("row_norm", {"epsilon": 1}, "epsilon must hold 1 floats"),
    ],
)
def test_attributes_are_checked(target, changes, message):
    _assert_refused(target, *TARGETS[target], message, **changes)


def test_a_scale_with_too_many_axes_is_refused():
    _assert_refused("row_norm", [FULL, FULL[None], FULL[None]], [FULL], "from 1 to 3 axes")


@pytest.mark.parametrize("target", TARGETS)
def test_sums_over_no_rows(target):
    operands, results = ([a[:0] if a.ndim > 1 else a for a in side] for side in TARGETS[target])
    for result in call_target(target, operands, results, ATTRIBUTES):
        np.testing.assert_array_equal(result, np.nan if target == "norm_moments" else 0)
