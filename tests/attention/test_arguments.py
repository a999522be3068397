"""Arguments as people type them, wrong ones, and wrong calls of the targets."""

import jax
import numpy as np
import pytest

import jax_mkl
from tests.attention.support import assert_close, normal, sequences
from tests.support import call_target

QUERY, KEY, VALUE = sequences()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": QUERY[0, 0]}, ValueError, r"must be \(..., length, heads, size\), got query"),
        ({"query": QUERY[:1]}, ValueError, "the same batch axes and size"),
        ({"key": KEY[..., :7]}, ValueError, "the same batch axes and size"),
        ({"value": VALUE[:, 1:]}, ValueError, "may differ only in their last axis"),
        ({"query": QUERY[:, :, :3]}, ValueError, "heads must be a multiple"),
        ({"key": KEY * 1j}, TypeError, "key must have a real dtype"),
        (
            {"bias": np.ones((24, 20))},
            ValueError,
            r"bias must .* \(2, 4, 20, 24\), got shape \(24,",
        ),
        ({"mask": np.ones((2, 24), bool)}, ValueError, "mask must broadcast"),
        ({"mask": np.ones((3, 2, 1, 1, 1), bool)}, ValueError, "mask must broadcast"),
        ({"mask": np.ones(24)}, TypeError, "mask must be boolean, got float32"),
        ({"scale": np.ones(2)}, ValueError, "scale must be one number"),
        ({"scale": "big"}, TypeError, "scale must be an array"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"batch's shape \(2,\), got \(3,\)"),
        ({"key_value_seq_lengths": np.ones(2)}, TypeError, "must be made of integers"),
        ({"local_window_size": (1, 2, 3)}, ValueError, r"an int or \(left, right\)"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size must be made of integers"),
    ],
)
def test_a_bad_argument_is_named_while_tracing(change, error, message):
    arguments = {"query": QUERY, "key": KEY, "value": VALUE, **change}
    with pytest.raises(error, match=f"dot_product_attention: .*{message}"):
        jax.eval_shape(lambda: jax_mkl.dot_product_attention(**arguments))


@pytest.mark.parametrize("form", [np.int64, list])
def test_lengths_beyond_32_bits_count_as_the_end_or_as_zero(form, native, quick_compiles):
    def attend(function, queries, keys):
        return function(QUERY, KEY, VALUE, query_seq_lengths=queries, key_value_seq_lengths=keys)

    found = attend(jax_mkl.dot_product_attention, form([2**31, 5 - 2**32]), form([2**32 + 3, 9]))
    assert_close(found, attend(jax.nn.dot_product_attention, np.int32([20, 0]), np.int32([24, 9])))


def test_several_batch_axes_narrow_lengths_and_a_value_of_another_size(native, quick_compiles):
    query, key, value = sequences(batch=(6,))
    lengths, bias = np.uint8([3, 200, 9, 1, 24, 7]), normal(5, 24)
    expected = jax.jit(jax.nn.dot_product_attention)(
        query, key, value, bias, key_value_seq_lengths=np.int32(lengths)
    )
    *arrays, lengths = (
        a.reshape(2, 3, *a.shape[1:]) for a in (query, key, value[..., :5], lengths)
    )
    found = jax.jit(jax_mkl.dot_product_attention)(*arrays, bias, key_value_seq_lengths=lengths)
    assert_close(found, expected[..., :5].reshape(2, 3, 20, 4, 5))


ATTRIBUTES = {
    "version": 1,
    "given": [1] * 5,
    "heads_first": [0] * 4,
    "window": (9, 9),
    "scale": 1.0,
    "fill": -1e9,
    "keep_scale": 1.0,
    "bias_last": 1,
}
BIAS, WORKSPACE = np.ones((1, 4, 1, 24), np.float32), np.ones((2, 4, 20, 2), np.float32)
GIVEN = [QUERY, KEY, VALUE, BIAS, *[np.ones((2, 1, 20, 24), np.uint8)] * 2, *[np.int32([5, 9])] * 2]


@pytest.mark.wrong_calls
@pytest.mark.parametrize(
    ("target", "operands", "results"),
    [
        ("attention", GIVEN, [QUERY, WORKSPACE]),
        ("attention_backward", [QUERY, QUERY, WORKSPACE, *GIVEN], GIVEN[:4]),
    ],
)
def test_every_buffer_of_a_target_is_checked(target, operands, results):
    assert np.isfinite(call_target(target, operands, results, ATTRIBUTES)[0]).all()
    arrays, count = [*operands, *results], len(operands)
    for index, array in enumerate(arrays):
        changed = [*arrays[:index], array[..., 1:], *arrays[index + 1 :]]
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{target}: "):
            call_target(target, changed[:count], changed[count:], ATTRIBUTES)
