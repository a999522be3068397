"""Reorders and slices keep every bit: of denormals, signalling NaNs and large integers too."""

import jax
import numpy as np
import pytest

import jax_mkl
from jax_mkl.sweep.reorder import Reorder
from tests.support import run

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["onednn", "native", "xla"], indirect=True),
]


def test_a_blocked_slice_keeps_a_denormal_and_a_signalling_nan():
    bits = np.resize(np.array([0x0001, 0x7F81, 0x3F80], np.uint16), (2, 8, 8, 32))

    def cut(x):
        blocked = jax_mkl.reorder(x, "NHWC", "nChw16c")
        return jax_mkl.to_plain(jax_mkl.slice(blocked, (0, 1, 1, 0), (2, 5, 5, 16)))

    found = np.asarray(run(cut, bits.view("bfloat16")))
    np.testing.assert_array_equal(found.view(np.uint16), bits[:, 1:6, 1:6, :16])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int32", "int8"])
@pytest.mark.parametrize(
    ("shape", "begin", "end"),
    [
        ((2, 32, 8, 8), (0, 0, 1, 1), (2, 16, 6, 6)),
        ((3, 21, 16, 9), (1, 0, 0, 2), (3, 11, 16, 9)),
        ((3, 21, 16, 9), (0, 5, 3, 0), (2, 20, 9, 9)),
        # One channel into blocks is a single long step, on which oneDNN divides by zero.
        ((301, 1, 11, 13), (0, 0, 0, 1), (300, 1, 11, 13)),
    ],
)
def test_any_bits_survive(backend, shape, begin, end, dtype):
    case = Reorder(dtype, shape, "NHWC", "NCHW", 16, begin, end)
    experiment = case.experiment(np.random.default_rng(0))
    results = jax.device_get(run(experiment.function, *experiment.operands))
    for name, expected in experiment.expected.items():
        changed = expected.wrong_elements(results[name])
        if dtype == "bfloat16" and backend == "xla":  # XLA may turn one NaN into another.
            changed &= ~(np.isnan(np.float32(results[name])) & np.isnan(np.float32(expected.value)))
        assert not changed.any(), name
