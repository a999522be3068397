"""Arguments as people type them, and bad ones, also to the targets themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.recurrent.support import HIDDEN, STEPS, examples, sample, weights
from tests.support import call_target

X, H, _ = examples(2)


def arguments(op, **changes):
    return {"x": X, **dict(zip(("w_input", "w_hidden"), weights(op), strict=False)), **changes}


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        (
            "lstm",
            {"x": X[0, 0]},
            ValueError,
            r"x must be \(..., time, features\), got shape \(3,\)",
        ),
        ("lstm", {"x": X * 1j}, TypeError, "x must have a real dtype"),
        ("lstm", {"w_hidden": sample(20, 5)}, ValueError, r"w_hidden .* 4 \* hidden.*\(20, 5\)"),
        ("gru", {"w_hidden": sample(5, 20)}, ValueError, r"w_hidden .* 3 \* hidden.*\(5, 20\)"),
        ("gru", {"w_input": sample(15, 3)}, ValueError, r"w_input .* \(3, 15\) .* got \(15, 3\)"),
        ("gru", {"w_input": None}, TypeError, "w_input must be an array"),
        ("lstm", {"bias": sample(5)}, ValueError, r"bias must have shape \(20,\).* got \(5,\)"),
        ("gru", {"bias_hidden": sample(2, 15)}, ValueError, "bias_hidden must have shape"),
        ("lstm", {"state": H}, TypeError, r"state must be a pair \(h, c\), got an array"),
        ("lstm", {"state": (H, None)}, TypeError, r"state\[1\] must be an array"),
        ("lstm", {"state": (H, H.T)}, ValueError, r"state\[1\] must have shape \(2, 5\)"),
        ("gru", {"state": (H,)}, TypeError, "state must be an array, got a tuple"),
        ("gru", {"lengths": [1, 2, 3]}, ValueError, r"lengths must have shape \(2,\).* got \(3,\)"),
        ("gru", {"lengths": [1.0, 2.0]}, TypeError, "lengths must be made of integers, got float"),
        ("gru", {"lengths": [True, False]}, TypeError, "lengths must be made of integers"),
        ("gru", {"lengths": [1, [2]]}, TypeError, "lengths must be made of integers"),
        ("gru", {"lengths": "all"}, TypeError, "lengths must"),
        ("gru", {"reverse": "yes"}, TypeError, "reverse must be True or False, got 'yes'"),
    ],
)
def test_a_bad_argument_is_named(op, changes, error, message):
    with pytest.raises(error, match=f"^{op}: {message}"):
        getattr(jax_mkl, op)(**arguments(op, **changes))


def test_lengths_in_any_form_and_beyond_their_range(native):
    forms = [
        (2, [2, 2]),
        ((1, 3), [1, 3]),
        ([jnp.int32(3), 0], [3, 0]),
        (np.array([2**32 + 1, -(2**32) + 1]), [STEPS, 0]),
        (jnp.array([2**32 - 1, 1], np.uint32), [STEPS, 1]),
        (jnp.array([-128, 127], np.int8), [0, STEPS]),
    ]

    @jax.jit
    def taken():
        return [jax_mkl.gru(**arguments("gru", lengths=form))[0].any(-1) for form, _ in forms]

    assert [steps.sum(-1).tolist() for steps in taken()] == [counts for _, counts in forms]


@pytest.mark.parametrize(
    ("x", "w", "state", "result"),
    [
        ("int32", "int32", 0, "float32"),
        ("bfloat16", "bfloat16", 0.0, "bfloat16"),
        ("bfloat16", "float32", 0.0, "float32"),
        ("bfloat16", "bfloat16", np.zeros(HIDDEN, np.float32), "float32"),
    ],
)
def test_dtypes_promote_and_states_broadcast(x, w, state, result):
    matrices = [matrix.astype(w) for matrix in weights("lstm")[:2]]
    y, last = jax.eval_shape(lambda: jax_mkl.lstm(X.astype(x), *matrices, state=[state, state]))
    assert [array.dtype for array in (y, *last)] == [result] * 3
    assert [array.shape for array in (y, *last)] == [(2, STEPS, HIDDEN), *[(2, HIDDEN)] * 2]


WIDE, NARROW, MASK = sample(2, STEPS, 20), sample(2, STEPS, 5), np.ones((2, STEPS), np.uint8)
W, BIAS = weights("lstm")[1:]
FLAGS = dict.fromkeys(("version", "reverse", "holds", "cell_states", "workspace"), 1)
ATTRIBUTES = {"cell": 0, "inner_axes": 0, **FLAGS}
# The operands and results of a valid call, with all that is optional.
TARGETS = {
    "recurrence": ([WIDE, MASK, H, H, W, BIAS], [NARROW, H, H, NARROW, WIDE, NARROW, NARROW]),
    "recurrence_backward": ([WIDE, MASK, *[NARROW] * 3, H, H, NARROW, W], [WIDE, H, H]),
}


def assert_refused(target, operands, results, message, **changes):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{target}: .*{message}"):
        call_target(target, operands, results, ATTRIBUTES | changes)


@pytest.mark.wrong_calls
@pytest.mark.parametrize("target", TARGETS)
def test_every_buffer_and_attribute_of_a_target_is_checked(target):
    operands, results = TARGETS[target]
    assert all(np.isfinite(r).all() for r in call_target(target, operands, results, ATTRIBUTES))
    arrays, count = [*operands, *results], len(operands)
    for index, array in enumerate(arrays):
        for wrong in (array[1:], array.astype(np.int8)):
            changed = [*arrays[:index], wrong, *arrays[index + 1 :]]
            assert_refused(target, changed[:count], changed[count:], "must be")
    assert_refused(target, [], results, "missing")
    assert_refused(target, operands, results[:-1], "expected")
    assert_refused(target, operands, results, "cell must be from 0 to 1", cell=2)
    assert_refused(target, operands, results, "only an LSTM", cell=1)
    assert_refused(target, operands, results, "a time axis", inner_axes=2)
