"""`quantize` and `dequantize` against NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_mkl import dequantize, quantize


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from([np.int8, np.uint8]),
    st.sampled_from([None, 0, -1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_halves_limits_and_nan(dtype, axis, traced, seed):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    shape = {None: (), 0: (40, 1), -1: (1, 35)}[axis]
    scale = np.float32(rng.uniform(0.01, 3, shape))
    zero = np.int32(rng.integers(limits.min, limits.max + 1, shape))
    x = np.float32(rng.integers(-600, 600, (40, 35)) / 2) * scale
    x[0, :3] = np.nan, np.inf, -np.inf
    expected = np.clip(np.rint(np.where(np.isnan(x), 0, x) / scale) + zero, limits.min, limits.max)

    def both(x, scale, zero):
        q = quantize(x, scale, zero, dtype, axis=axis)
        return q, dequantize(q, scale, zero, axis=axis)

    terms = np.squeeze(scale), np.squeeze(zero)
    q, y = jax.jit(both)(x, *terms) if traced else jax.jit(lambda x: both(x, *terms))(x)
    np.testing.assert_array_equal(q, expected.astype(dtype), strict=True)
    np.testing.assert_array_equal(y, np.float32(expected - zero) * scale, strict=True)


def test_the_gradient_of_a_scale():
    assert jax.jit(jax.grad(lambda s: dequantize(np.int8([3, 9]), s, 1).sum()))(0.5) == 10


@pytest.mark.parametrize("function", [quantize, dequantize])
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        *[({"scale": bad}, "scale must be positive") for bad in (0, -1, np.nan, np.inf, 1e-50)],
        ({"scale": np.float32([1, 0, 1]), "axis": 1}, "scale must be positive"),
        ({"scale": np.ones(3)}, "needs an axis"),
        ({"scale": np.ones(3), "axis": 0}, r"have shape \(2,\)"),
        ({"axis": 2}, "axis must be from -2 to 1"),
        ({"zero_point": 0.5}, "zero_point must be an integer"),
        ({"zero_point": 2**40}, "zero_point must be from -128 to 127"),
        ({"zero_point": 10**400}, "zero_point must be from -128 to 127"),
        ({"scale": 10**400}, "scale must be positive and finite"),
    ],
)
def test_wrong_arguments(function, wrong, message):
    with pytest.raises((TypeError, ValueError), match=f"{function.__name__}: .*{message}"):
        jax.eval_shape(lambda x: function(x, **{"scale": 1} | wrong), np.ones((2, 3), np.int8))


def test_wrong_dtypes():
    with pytest.raises(TypeError, match="quantize: dtype must be int8 or uint8"):
        quantize(np.ones(2), 1, dtype="float32")
    with pytest.raises(TypeError, match="dequantize: q must be int8 or uint8"):
        dequantize(np.ones(2), 1)
