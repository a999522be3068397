"""Windows that lie mostly in the padding cost no more than their real elements do."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_mkl
from jax_mkl.sweep.draws import Sliding
from jax_mkl.sweep.pool import Pool
from tests.pool.checks import POOLS, each_backend
from tests.support import run

LARGEST = 2**31 - 1
X = np.random.default_rng(0).normal(size=(1, 8, 16)).astype(np.float32)
WHOLE = {
    "max_pool": lambda x: x.max(1, keepdims=True),
    "min_pool": lambda x: x.min(1, keepdims=True),
    "avg_pool": lambda x: x.mean(1, keepdims=True),
    "l2_pool": lambda x: (x * x).mean(1, keepdims=True) ** 0.5,
}


def value_and_gradient(function):
    return lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x))


@each_backend
@pytest.mark.parametrize("op", POOLS)
@pytest.mark.parametrize(
    ("options", "outputs"),
    [
        ({"window_shape": LARGEST, "padding": "SAME"}, 8),
        ({"window_shape": 2**30, "strides": 2**28, "padding": (2**30 - 8, 2**30 - 8)}, 4),
    ],
    ids=["same", "far apart"],
)
def test_every_window_holds_the_whole_input(backend, op, options, outputs):
    extra = {"count_include_pad": False} if op == "avg_pool" else {}
    found = run(value_and_gradient(lambda x: getattr(jax_mkl, op)(x, **options, **extra)), X)
    expected = value_and_gradient(lambda x: WHOLE[op](x).repeat(outputs, 1))(X)
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@each_backend
@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_a_huge_dilation_leaves_the_middle_tap(backend, op):
    def pool(x):
        return getattr(jax_mkl, op)(x, 3, padding="SAME", dilation=2**29)

    share = 1 if op == "max_pool" else 1 / 3
    y, dx = run(value_and_gradient(pool), X)
    np.testing.assert_allclose(y, X * share, rtol=1e-6)
    np.testing.assert_allclose(dx, np.full_like(X, share), rtol=1e-6)


@each_backend
@pytest.mark.parametrize("op", ["max_pool", "min_pool"])
def test_nan_reaches_every_window_that_holds_it(backend, op):
    x = X.copy()
    x[0, 3] = np.nan
    y = run(lambda x: getattr(jax_mkl, op)(x, 64, padding=(63, 63)), x)
    np.testing.assert_array_equal(np.isnan(y).all((0, 2)), [3 <= at < 67 for at in range(71)])


def test_gathering_two_axes_takes_the_memory_of_one():
    x = jax.ShapeDtypeStruct((8, 16, 16, 64), np.float32)
    with jax_mkl.backend("xla"):
        pool = jax.jit(lambda x: jax_mkl.avg_pool(x, 80, padding=79)).lower(x).compile()
    memory = pool.memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 16 * memory.output_size_in_bytes


@st.composite
def padded_axes(draw):
    size, taps = draw(st.integers(1, 6)), draw(st.sampled_from([2, 3, 40, 90]))
    dilation = draw(st.sampled_from([1, 1, 2, 50])) if taps < 50 else 1
    extent = (taps - 1) * dilation + 1
    low = draw(st.integers(0, extent + 20))
    high = max(extent - size - low, 0) + draw(st.integers(0, 40))
    return size, taps, draw(st.sampled_from([1, 7, 30])), dilation, (low, high)


@pytest.mark.usefixtures("quick_compiles")
@given(
    st.sampled_from(POOLS),
    st.sampled_from(["float32", "float32", "int8"]),
    padded_axes(),
    st.sampled_from([(4, 2, 2, 1, (0, 1)), (2, 40, 9, 1, (39, 39))]),
    st.booleans(),
    st.sampled_from(["channels_last", "channels_first"]),
)
def test_the_formulas_agree_with_numpy(op, dtype, axis, other, first, data_format):
    axes = [axis, other][:: 1 if first else -1]
    options = {"ceil_mode": False, "data_format": data_format}
    dtype = "float32" if op == "l2_pool" else dtype
    case = Pool(op, dtype, 2, 3, Sliding(*zip(*axes, strict=True)), options, {})
    experiment = case.experiment(np.random.default_rng(0))
    with jax_mkl.backend("xla"):
        results = jax.device_get(run(experiment.function, *experiment.operands))
    assert list(experiment.faults(results)) == []
