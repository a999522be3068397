"""Inputs that break naive uses of oneDNN, with the right results written out."""

import functools
import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_mkl
from tests.pool.checks import (
    CHANNELS,
    FLOATS,
    KERNELS,
    LAYOUTS,
    Problem,
    assert_same,
    check,
    each_backend,
    each_route,
    sample,
    value_and_vjp,
)
from tests.pool.strategies import arrange
from tests.support import run

pytestmark = pytest.mark.usefixtures("backend")

nan, inf, lowest = np.nan, np.inf, np.finfo(np.float32).min

# The op, one channel of one image, the keywords, the result, and the gradient of its sum.
CASES = {
    "NaN wins": ("max_pool", [1, nan, 2], {"window_shape": 3}, [nan], [0, 1, 0]),
    "-inf is a value": (
        "max_pool",
        [-inf, -inf, 1, 1],
        {"window_shape": 2, "strides": 2},
        [-inf, 1],
        [1, 0, 1, 0],
    ),
    "a window of padding alone": (
        "max_pool",
        [1, 2],
        {"window_shape": 2, "strides": 2, "padding": (2, 2)},
        [-inf, 2, -inf],
        [0, 1],
    ),
    "padding is not zero": (
        "max_pool",
        np.full((2, 2), -1),
        {"window_shape": 2, "strides": 2, "padding": 1},
        np.full((2, 2), -1),
        np.ones((2, 2)),
    ),
    "the lowest float beats padding": (
        "max_pool",
        np.full((2, 2), lowest),
        {"window_shape": 2, "padding": 1},
        np.full((3, 3), lowest),
        [[4, 2], [2, 1]],
    ),
    "a tie goes to the top left": (
        "max_pool",
        np.zeros((2, 2)),
        {"window_shape": 2},
        [[0]],
        [[1, 0], [0, 0]],
    ),
    "an average counts padding": (
        "avg_pool",
        [1, 2, 3, 4, 5],
        {"window_shape": 2, "strides": 2, "padding": (2, 3)},
        [0, 1.5, 3.5, 2.5, 0],
        [0.5] * 5,
    ),
    "an average does not count the overhang": (
        "avg_pool",
        np.arange(9).reshape(3, 3),
        {"window_shape": 2, "strides": 2, "ceil_mode": True},
        [[2, 3.5], [6.5, 8]],
        [[0.25, 0.25, 0.5], [0.25, 0.25, 0.5], [0.5, 0.5, 1]],
    ),
}


def spread(image, batch, channels, dtype="float32", data_format="channels_last"):
    """The same image in every channel of a batch."""
    image = np.asarray(image, jnp.dtype(dtype))
    shape = arrange([batch], image.shape, channels, data_format)
    return np.broadcast_to(image[..., None] if data_format == "channels_last" else image, shape)


def check_images(op, keywords, x, y, dx, forms):
    """Pool one image in several forms, which are `spread`'s arguments, in one program."""

    def compute(inputs):
        results = []
        for (x, dy), form in zip(inputs, forms, strict=True):
            layout = form.get("data_format", "channels_last")
            pool = functools.partial(getattr(jax_mkl, op), **keywords, data_format=layout)
            results.append((pool(x), *value_and_vjp(pool, x, dy)))
        return results

    inputs = [(spread(x, **form), spread(np.ones_like(y), **form)) for form in forms]
    for form, results in zip(forms, run(compute, inputs), strict=True):
        for actual, expected in zip(results, (y, y, dx), strict=True):
            assert_same(actual, spread(expected, **form), what=str(form))


def forms_of(channels, image_size, **rest):
    """A single image, and a batch that is large enough for several threads."""
    many = 200_000 // (channels * image_size) + 1
    return [{"batch": batch, "channels": channels, **rest} for batch in (1, many)]


def every_form(backend, image_size, **rest):
    """Our kernels depend on the channel count. XLA's code, which is slow to compile, does not.

    "auto" only picks among what the other backends test in full.
    """
    if backend in ("auto", "xla"):
        return [forms_of(3, image_size, **rest)[0], forms_of(17, image_size, **rest)[1]]
    return [form for channels in CHANNELS for form in forms_of(channels, image_size, **rest)]


@each_backend
@pytest.mark.parametrize("name", CASES)
def test_case(name, backend, quick_compiles):
    op, x, keywords, y, dx = CASES[name]
    check_images(op, keywords, x, y, dx, every_form(backend, np.size(x)))


@each_backend
def test_half_types_sum_in_float32(backend):
    forms = every_form(backend, 1024, dtype="bfloat16")
    x, dx = np.ones((32, 32)), np.full((32, 32), 1 / 1024)
    check_images("avg_pool", {"window_shape": 32}, x, [[1]], dx, forms)


@each_route
def test_half_types_sum_gradients_in_float32(quick_compiles):
    # Counting in bfloat16 stops at 256.
    forms = [{"batch": 2, "channels": 17, "dtype": "bfloat16"}]
    keywords = {"window_shape": 32, "padding": 31}
    check_images("max_pool", keywords, [[1]], np.ones((32, 32)), [[1024]], forms)
    check_images("avg_pool", keywords, [[1024]], np.ones((32, 32)), [[1]], forms)
    for op in ("adaptive_max_pool", "adaptive_avg_pool"):
        check_images(op, {"output_size": 1024}, [1], np.ones(1024), [1024], forms)


@each_route
def test_float16_sums_do_not_overflow(quick_compiles):
    forms = [{"batch": 2, "channels": 17, "dtype": "float16"}]
    x, dx = np.full((2, 2), 32768), np.full((2, 2), 0.25)
    for op in ("avg_pool", "l2_pool"):
        check_images(op, {"window_shape": 2}, x, [[32768]], dx, forms)


@each_backend
@pytest.mark.parametrize("window", [(15, 17), (16, 16), (257,)], ids=math.prod)
def test_the_gradient_reaches_the_end_of_a_large_window(window, backend, quick_compiles):
    peak = np.zeros(window)
    peak.flat[-1] = 1
    forms = every_form(backend, peak.size)
    forms += [{"batch": 2, "channels": 17, "dtype": dtype} for dtype in FLOATS[1:]]
    y = np.ones([1] * len(window))
    check_images("max_pool", {"window_shape": window}, peak, y, peak, forms)


@each_route
@pytest.mark.parametrize("dtype", FLOATS)
def test_padding_never_beats_a_real_element(dtype, quick_compiles):
    problems = []
    for op, sign in [("max_pool", -1), ("min_pool", 1)]:
        x = np.full((2, 4, 4, 17), sign * ml_dtypes.finfo(dtype).max, dtype)
        x[1] = sign * inf
        geometry = {"window_shape": (3, 3), "strides": 2, "padding": 1}
        problems.append(Problem(op, x, geometry, with_tangent=False))
    check(*problems)


@each_backend
@pytest.mark.parametrize(("size", "order"), [(6, LAYOUTS), (7, LAYOUTS[::-1])])
def test_one_layout_does_not_get_the_plan_of_the_other(size, order, quick_compiles):
    x = sample((2, size, size, size))
    for data_format in order:
        geometry = {"window_shape": (2, 2), "strides": 2, "data_format": data_format}
        check(*(Problem(op, x, geometry, with_tangent=False) for op in ("max_pool", "avg_pool")))


@each_backend
@pytest.mark.parametrize("op", ["max_pool", "min_pool", "avg_pool", "l2_pool"])
def test_a_window_wider_than_the_input_gives_nothing(op):
    pool = functools.partial(getattr(jax_mkl, op), window_shape=(1, 3), strides=2)
    x, empty = sample((3, 1, 1, 64)), np.zeros((3, 1, 0, 64), np.float32)
    y, dx = run(functools.partial(value_and_vjp, pool), x, empty)
    assert_same(y, empty)
    assert_same(dx, np.zeros_like(x))


@functools.cache
def large_problem(op, channels, data_format):
    """Images of several tiles each, all ordinary but for a few places far inside."""
    side = math.isqrt(60_000 // channels) | 1
    x = sample((3, side, side, channels))
    middle, last = side // 2, channels - 1
    x[0, middle, middle + 1, last] = nan
    x[1, -9:-4, 3:8, last // 2] = -inf if op == "max_pool" else inf
    if op == "max_pool":
        x[2, middle : middle + 5, :3, last] = lowest
    if data_format == "channels_first":
        x = np.moveaxis(x, -1, 1)
    geometry = {"window_shape": (3, 3), "strides": 2, "padding": 1, "data_format": data_format}
    return Problem(op, x, geometry, with_tangent=False)


@each_backend
@pytest.mark.parametrize("data_format", LAYOUTS)
def test_one_odd_value_far_inside_a_large_input(data_format, backend):
    counts = CHANNELS if backend in ("onednn", "native") and data_format == LAYOUTS[0] else [3, 35]
    check(*(large_problem("max_pool", channels, data_format) for channels in counts))


@each_route
@pytest.mark.parametrize("op", ["min_pool", "avg_pool", "l2_pool"])
def test_the_other_pools_of_a_large_input(op, quick_compiles):
    check(large_problem(op, 17, "channels_last"), large_problem(op, 3, "channels_first"))


@each_route
def test_a_clamp_keeps_nan_and_has_no_slope_at_its_bounds(quick_compiles):
    x, y = [nan, -inf, -1, 0, 3, 6, 7, inf], [nan, 0, 0, 0, 3, 6, 6, 6]
    keywords = {"window_shape": 1, "activation": "relu6"}
    for op in ("max_pool", "min_pool", "avg_pool"):
        check_images(op, keywords, x, y, np.equal(x, 3), [{"batch": 1, "channels": 17}])


@each_route
def test_l2_has_no_slope_at_zero(quick_compiles):
    keywords = {"window_shape": 2, "strides": 2}
    forms = [{"batch": 1, "channels": 17}]
    check_images("l2_pool", keywords, [0, 0, 2, -2], [0, 2], [0, 0, 0.5, -0.5], forms)


@each_route
def test_an_infinite_cotangent_reaches_only_the_winner():
    pool = functools.partial(jax_mkl.max_pool, window_shape=2, strides=2, activation="relu")
    x, dy = spread([-1, -2, 1, 2, 4, 3], 8, 17), spread([nan, inf, nan], 8, 17)
    _, dx = run(functools.partial(value_and_vjp, pool), x, dy)
    assert_same(dx, spread([0, 0, 0, inf, nan, 0], 8, 17))


@each_route
def test_nan_survives_a_window_over_the_whole_image():
    # Some versions of XLA drop NaN from a reduction of 4,096 elements or more.
    x = np.ones((1, 128, 64, 1), np.float32)
    x[0, 50, 7] = nan
    results = run(lambda x: [jax_mkl.max_pool(x, (128, 64)), jax_mkl.min_pool(x, (128, 64))], x)
    assert np.isnan(results).all()


@pytest.mark.parametrize("backend", KERNELS, indirect=True)
def test_signed_zeros_beside_a_nan_are_the_same_on_every_run():
    x = np.random.default_rng(0).choice(np.array([-1, 0.0, -0.0], np.float32), (8, 56, 56, 32))
    x[4, 25, 5, 5] = nan
    runs = {np.asarray(jax_mkl.max_pool_forward(x, 3, 2)[0]).tobytes() for _ in range(40)}
    assert len(runs) == 1
