"""The targets that read packed weights, called by name: a wrong call is an error, never a crash."""

import numpy as np
import pytest

from tests.support import call_target

ATTRIBUTES = {
    "version": 1,
    "window": [3],
    "strides": [1],
    "dilation": [1],
    "padding_low": [0],
    "padding_high": [0],
    "activation": 0,
    "clamp": [-np.inf, np.inf],
    "block": 8,
}
CHANNELS, SCALE, ZERO = ((20,), "f4"), ((), "f4"), ((), "i4")
TERMS = [CHANNELS, CHANNELS, SCALE, ZERO, SCALE, ZERO, SCALE, ZERO]
BLOCKS, BYTES = ((2, 3, 4, 8), "f4"), ((2, 4, 20), "i1")
# Each target's operands, then its result, and the first value that it makes of ones.
VALID = {
    "packed_conv": (
        [((2, 1, 6, 8), "f4"), ((1, 2, 3, 5, 16, 1), "f4"), CHANNELS, BLOCKS, BLOCKS],
        17,
    ),
    "quantized_conv": ([((2, 6, 5), "u1"), ((1, 2, 3, 2, 16, 4), "i1"), *TERMS, BYTES, BYTES], 2),
    "quantized_conv, depthwise from floats": (
        [((2, 6, 20), "f4"), ((3, 1, 20), "i1"), *TERMS, CHANNELS, BYTES, BYTES],
        5,
    ),
}


def call(target, arrays, **attributes):
    *operands, result = (np.ones(*array) for array in arrays)
    return call_target(target, operands, [result], ATTRIBUTES | attributes)[0]


@pytest.mark.parametrize("name", VALID)
def test_wrong_buffers(name):
    (arrays, value), target = VALID[name], name.split(",")[0]
    assert call(target, arrays).flat[0] == value
    wrong_calls = [arrays[:2] + arrays[-1:], arrays[:-1] + arrays[-2:]]
    for index, (shape, dtype) in enumerate(arrays):
        wrong_shapes = [(*shape[:axis], 40, *shape[axis + 1 :]) for axis in range(len(shape))]
        changes = [(shape, "i2"), *((wrong, dtype) for wrong in wrong_shapes or [(0,)])]
        wrong_calls += [[*arrays[:index], change, *arrays[index + 1 :]] for change in changes]
    for wrong in wrong_calls:
        with pytest.raises((RuntimeError, ValueError), match=f"jax_mkl_{target}: "):
            call(target, wrong)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"block": 4}, "block must be 0, 8 or 16"),
        ({"block": 16}, "channels of"),
        ({"block": 0}, "leading axes"),
        ({"window": [2]}, "not packed for this window"),
        ({"window": [1] * 4}, "at most 3"),
        ({"padding_low": [-1]}, "another size"),
    ],
)
def test_wrong_attributes(wrong, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call("packed_conv", VALID["packed_conv"][0], **wrong)


SUMS = ((2, 4, 20), "i4")
PACKED = VALID["quantized_conv"][0][:-2]
PLAIN = {"groups": 1, "filter_first": 0, "method": 0, "bias": 0, "residual": 0}
PLAIN_BYTES = [PACKED[0], ((3, 5, 20), "i1")]


@pytest.mark.parametrize(
    ("target", "arrays", "attributes", "message"),
    [
        ("quantized_conv", [*PACKED, BYTES], {"tap_sums": 1}, "expected 11 operands"),
        ("quantized_conv", [*PACKED, ((2, 20), "i4"), BYTES], {"tap_sums": 1}, "sums of the"),
        ("quantized_conv", [*PACKED, ((3, 20), "i1"), BYTES], {"tap_sums": 1}, "sums of the"),
        ("quantized_conv", [*PACKED, BYTES], {"bounded_pairs": 2}, "bounded_pairs must be"),
        ("quantized_conv", [*PACKED, SUMS, SUMS], {}, "takes no residual"),
        ("conv", [*PLAIN_BYTES, BYTES], PLAIN, "give int32"),
        ("conv", [*PLAIN_BYTES, CHANNELS, SUMS], PLAIN | {"bias": 1}, "no epilogue"),
        (
            "conv_input_grad",
            [((2, 2, 20), "u1"), PLAIN_BYTES[1], ((2, 68, 5), "i4")],
            PLAIN | {"strides": [65]},
            "strides up to 64",
        ),
    ],
)
def test_wrong_calls_for_sums(target, arrays, attributes, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(target, arrays, **attributes)
