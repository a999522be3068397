"""`resize` against NumPy and stock JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mkl
from jax_mkl.ops.resize.filters import matrix_of
from jax_mkl.sweep.oracles import resize as oracle
from jax_mkl.sweep.resize import Resize, draw
from tests.rewrite.comparing import assert_close, normal, with_gradients
from tests.support import call_target, custom_calls, run

pytestmark = pytest.mark.usefixtures("quick_compiles")
each_route = pytest.mark.parametrize("backend", ["native", "xla"], indirect=True)


def check(case):
    experiment = case.experiment(np.random.default_rng(0))
    results = run(experiment.function, *experiment.operands)
    assert {result.dtype.name for result in results.values()} == {case.dtype}
    assert list(experiment.faults(jax.tree.map(np.asarray, results))) == []


@pytest.mark.parametrize("method", oracle.METHODS[1:])
@settings(max_examples=settings().max_examples // 2)
@given(st.integers(1, 60), st.integers(1, 60), st.booleans(), st.booleans())
def test_the_weights_and_what_they_cover(method, before, extra, antialias, align_corners):
    for sizes in [(before, before + extra), (before + extra, before), (3 * before, before)]:
        ours = matrix_of(*sizes, method, antialias, align_corners)
        dense = np.zeros(sizes[::-1])
        dense[ours.outputs, ours.inputs] = ours.weights
        expected = oracle.matrix(*sizes, method, antialias, align_corners)
        np.testing.assert_allclose(dense, expected, rtol=0, atol=1e-11)
        np.testing.assert_array_equal(dense != 0, expected != 0)


@pytest.mark.parametrize("method", oracle.METHODS)
def test_as_stock_jax(native, method):
    """Up on one axis while down on the other, without antialias, and from and to one pixel."""
    sizes = [((7, 3), (3, 7), True), ((7, 3), (3, 3), False)]
    sizes += [((1, 7), (5, 1), True)] * (method in ("nearest", "linear"))
    images = [normal(2, *before, 3) for before, _, _ in sizes]

    def each(resize):
        return with_gradients(
            lambda xs: [
                resize(x, after, flag) for x, (_, after, flag) in zip(xs, sizes, strict=True)
            ]
        )

    ours = each(lambda x, size, flag: jax_mkl.resize(x, size, method, antialias=flag))
    stock = each(lambda x, size, flag: jax.image.resize(x, (2, *size, 3), method, flag))
    assert_close(run(ours, images), jax.jit(stock)(images), 2e-6)


@pytest.mark.parametrize(("before", "after"), [(2, 41), (82, 41), (94, 47)])
def test_nearest_breaks_ties_as_stock_jax(before, after):
    x = np.arange(before, dtype=np.int32).reshape(1, -1, 1)
    expected = jax.image.resize(x, (1, after, 1), "nearest")
    np.testing.assert_array_equal(jax_mkl.resize(x, after, "nearest"), expected, strict=True)


def test_align_corners(backend):
    def resized(values, size, method):
        x = jnp.array(values).reshape(1, -1, 1)
        return jax_mkl.resize(x, size, method, align_corners=True).ravel()

    np.testing.assert_allclose(resized([0.0, 3.0], 4, "linear"), [0, 1, 2, 3], rtol=1e-6)
    assert resized([5.0, 6.0, 7.0], 1, "linear").tolist() == [5]
    assert resized([0.0, 3.0], 3, "nearest").tolist() == [0, 3, 3]


def test_align_corners_is_the_recipe_of_scale_and_translate(native):
    x, scale = normal(2, 9, 4, 3), np.array([3 / 8, 10 / 3], np.float32)
    stock = partial(jax.image.scale_and_translate, shape=(2, 4, 11, 3), spatial_dims=(1, 2))
    expected = jax.jit(partial(stock, scale=scale, translation=(1 - scale) / 2, method="cubic"))(x)
    assert_close(jax_mkl.resize(x, (4, 11), "cubic", align_corners=True), expected, 2e-6)


@pytest.mark.kernel
@settings(max_examples=settings().max_examples * 3 // 5)
@given(st.integers(0, 2**32))
def test_random_resizes(native, seed):
    check(draw(np.random.default_rng(seed), 0.05))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "case",
    [
        Resize("cubic", "float32", 1, 3, (70, 900), (150, 1900)),
        Resize("linear", "bfloat16", 2, 19, (90, 300), (25, 410)),
        Resize("lanczos3", "float16", 70, 3, (5, 6), (11, 13), channels_last=False),
        Resize("nearest", "float32", 2, 300, (45, 35), (15, 7)),
        Resize("nearest", "bfloat16", 3, 70, (5, 6), (15, 12)),
        Resize("linear", "float32", 2, 9000, (40,), (3,), antialias=False),
        Resize("area", "bfloat16", 2, 5, (4, 9, 6), (9, 4, 20)),
    ],
    ids=[
        "many tiles",
        "odd channels",
        "many images",
        "picked rows",
        "repeated rows",
        "long rows",
        "two calls",
    ],
)
def test_each_way_through_the_kernel(native, case):
    check(case)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", ["nearest", "lanczos3"])
def test_the_formula(method, dtype):
    with jax_mkl.backend("xla"):
        check(Resize(method, dtype, 2, 3, (4, 9, 5), (8, 3, 7)))


@each_route
@pytest.mark.parametrize("channels", [1, 17])
def test_a_nan_reaches_only_the_outputs_that_weigh_it(backend, channels):
    case = Resize("cubic", "float32", 2, channels, (6, 27), (18, 9))
    x, dy = normal(*case.shape(case.before)), normal(*case.shape(case.after))
    x[0, 2, 13, 0] = x[0, -1, -1, -1] = dy[1, 0, 0, 0] = dy[1, 7, 4, 0] = np.nan

    def both(x, dy):
        y, pullback = jax.vjp(lambda x: jax_mkl.resize(x, case.after, "cubic"), x)
        return y, *pullback(dy)

    y, dx = run(both, x, dy)
    covers = {axis: weights != 0 for axis, weights in case.matrices().items()}
    np.testing.assert_array_equal(np.isnan(y), oracle.apply(covers, np.isnan(x)) > 0)
    np.testing.assert_array_equal(np.isnan(dx), oracle.gradient(covers, np.isnan(dy)) > 0)


@pytest.mark.kernel
@pytest.mark.parametrize("channels", [1, 3, 4, 8, 12, 16, 24, 32, 48, 64])
def test_nearest_copies_every_bit(native, channels):
    x = np.resize(np.array([1e-42, -0.0, np.inf, np.nan, 1], np.float32), (1, 4, 6, channels))
    y = np.asarray(run(lambda x: jax_mkl.resize(x, (8, 12), "nearest"), x))
    np.testing.assert_array_equal(y.view(np.uint32), x.repeat(2, 1).repeat(2, 2).view(np.uint32))


@pytest.mark.parametrize("method", ["nearest", "linear"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float64", "complex64"])
def test_other_dtypes_are_left_to_lax(dtype, method):
    x = (np.abs(normal(2, 5, 3)) * 40 * (1 + 1j if dtype == "complex64" else 1)).astype(dtype)
    with jax.enable_x64(True):
        y = jax_mkl.resize(x, 9, method)
        assert y.dtype == jax.eval_shape(lambda x: jax.image.resize(x, (2, 9, 3), method), x).dtype
        assert not custom_calls(lambda x: jax_mkl.resize(x, 9, method), x)
    expected = oracle.apply({1: oracle.matrix(5, 9, method)}, x)
    np.testing.assert_allclose(y, expected, rtol=1e-12 if y.dtype == np.float64 else 1e-6)


@pytest.mark.kernel
def test_a_large_result_in_memory_that_is_mapped(native):
    """That is where the kernel writes past the cache."""
    x = normal(2, 16, 16, 64)

    def twice(x):
        def step(_, x):
            return None, jax_mkl.resize(x, (192, 192))[:, ::7, ::5]

        return jax.lax.scan(step, None, jnp.stack([x, x]))[1][1]

    weights = oracle.matrix(16, 192, "linear")
    expected = oracle.apply({1: weights[::7], 2: weights[::5]}, x)
    np.testing.assert_allclose(run(twice, x), expected, atol=1e-5)


@pytest.mark.wrong_calls
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [0, 0, 2, 1]}, "must ascend from 0 and lie below 2"),
        ({"indices": [0, 1, 0, 1]}, "must ascend"),
        ({"indices": [-1, 0, 1, 1]}, "must ascend"),
        ({"counts": [1, 2, 2]}, "must add up"),
        ({"counts": [1, -1, 1]}, "must add up"),
        ({"counts": [1, 2]}, "an entry for each output"),
        ({"counts": [1, 2, 0]}, "longer than the result needs"),
        ({"weights": [1.0]}, "must hold 4 floats"),
        ({"channel_axes": 0}, "may differ only in"),
        ({"channel_axes": 3}, "may differ only in"),
    ],
)
def test_a_call_with_a_wrong_matrix_is_refused(change, message):
    attributes = {"version": 1, "spatial_rank": 1, "channel_axes": 1, "counts": [1, 2, 1]}
    attributes |= {"indices": [0, 0, 1, 1], "weights": [1, 0.5, 0.5, 1]}
    x, y = np.ones((1, 2, 1), np.float32), np.ones((1, 3, 1), np.float32)
    with pytest.raises((RuntimeError, ValueError), match=message):
        call_target("resize", [x], [y], attributes | change)
