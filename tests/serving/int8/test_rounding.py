"""Rounding weights, which is NumPy's work alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_mkl.serving.int8.rounding import rounded

KINDS = {
    "normal": lambda w: w,
    "alike": np.ones_like,
    "negative": lambda w: -np.abs(w) - 3,
    "heavy tails": lambda w: w**5,
    "sparse": lambda w: w * (w > 1),
    "zeros": np.zeros_like,
    "huge": lambda w: np.sign(w) * np.finfo(np.float32).max,
    "tiny": lambda w: w * np.float32(1e-38),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@given(
    st.tuples(st.sampled_from([1, 2, 3, 9, 25]), st.integers(1, 70), st.integers(1, 70)),
    st.sampled_from(sorted(KINDS)),
    st.booleans(),
    st.integers(0, 9),
)
def test_pairs_are_bounded_and_each_weight_goes_to_a_neighbour(shape, kind, knows_means, seed):
    w = KINDS[kind](normal(*shape, seed=seed))
    codes, scales = rounded(w, True, knows_means)
    assert np.all(np.isfinite(scales) & (scales > 0))
    assert np.abs(w / scales.astype(np.float64) - codes).max() < 1
    assert not codes[w == 0].any()
    padded = np.pad(codes.astype(int), [(0, 0), (0, shape[1] % 2), (0, 0)])
    pairs = padded.reshape(shape[0], -1, 2, shape[2])
    assert pairs.clip(min=0).sum(2).max() <= 128
    assert pairs.clip(max=0).sum(2).min() >= -128


def test_weights_without_pairs_use_the_whole_byte():
    codes, _ = rounded(np.ones((9, 2, 4), np.float32), False, True)
    assert codes.min() >= 120


def test_few_weights_get_the_scale_that_fits_them():
    w = normal(1, 8, 500)
    codes, scales = rounded(w, False, True)
    least = np.abs(w).max((0, 1)) / 127
    plain = np.rint(w / least) * least
    assert np.square(codes * scales - w).sum() < 0.7 * np.square(plain - w).sum()


@pytest.mark.parametrize(("shape", "axes"), [((9, 32, 40), 0), ((1, 600, 40), (0, 1))])
def test_errors_cancel_over_inputs_that_are_alike(shape, axes):
    w = normal(*shape)
    codes, scales = rounded(w, True, False)
    ours, nearest = ((each - w / scales).sum(axes) for each in (codes, np.rint(w / scales)))
    assert ours.std() < 0.5 * nearest.std()


def test_blocks_of_outputs_are_rounded_as_they_would_be_alone():
    w = normal(1, 4096, 150)
    whole, part = rounded(w, True, True), rounded(w[..., 100:], True, True)
    np.testing.assert_array_equal(whole[0][..., 100:], part[0])
    np.testing.assert_array_equal(whole[1][100:], part[1])
