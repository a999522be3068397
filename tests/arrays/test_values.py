"""Each op and its gradient against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jax_mkl
from tests.arrays import checks
from tests.arrays.checks import assert_blocked, assert_close, assert_same, sample, with_vjp
from tests.support import run

pytestmark = pytest.mark.kernel

few = settings(max_examples=settings().max_examples // 3, suppress_health_check=list(HealthCheck))
REDUCTIONS = [(jax_mkl.reduce_min, np.min), (jax_mkl.reduce_max, np.max)]
CHANNELS = (1, 3, 16, 17, 35)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def shared_gradient(x, y, dy, axes):
    tied = x == y
    with np.errstate(all="ignore"):
        return tied * (dy.astype(np.float64) / tied.sum(axes, keepdims=True))


def check_reductions(problems):
    """Each is (which reduction, x, axes). They make one program, to save compile time."""
    arguments, functions, expected = [], [], []
    for (ours, numpy), x, axes in problems:
        function = partial(ours, axis=axes, keepdims=True)
        floats = jnp.issubdtype(x.dtype, jnp.floating)
        wide = x.astype(np.float64) if floats else x if x.dtype in checks.DTYPES else x.astype(int)
        y = numpy(wide, axes, keepdims=True)
        dy = sample(y.shape, x.dtype, 1)
        arguments.append((dy, x))
        both = with_vjp(function) if floats else lambda *_: ()
        functions.append(lambda dy, x, f=function, both=both: (f(x), *both(dy, x)))
        expected.append((y.astype(x.dtype), shared_gradient(wide, y, dy, axes) if floats else None))
    results = run(lambda args: [f(*a) for f, a in zip(functions, args, strict=True)], arguments)
    for (alone, *rest), (y, dx) in zip(results, expected, strict=True):
        assert_same(alone, y)
        if rest:
            assert_same(rest[0], y)
            assert rest[1].dtype == y.dtype
            assert_close(rest[1], dx, float(jnp.finfo(y.dtype).eps))


@checks.each_route
@few
@given(st.data())
def test_reductions_over_any_axes(backend, x64, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=1, max_size=4))
    shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(st.sampled_from([4, 16, 35, 130]))
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    x = sample(shape, data.draw(st.sampled_from(checks.DTYPES)))
    check_reductions([(data.draw(st.sampled_from(REDUCTIONS)), x, tuple(axes))])


@checks.each_route
def test_reductions_of_every_dtype(backend, x64):
    check_reductions(
        (REDUCTIONS[(index + turn) % 2], sample((3, 70, 3), dtype), axes)
        for index, dtype in enumerate(checks.EVERY_DTYPE)
        for turn, axes in enumerate([(1,), (0, 2)][: 1 + (backend == "onednn")])
    )


def test_reductions_that_are_split_into_parts_and_tiles(onednn):
    shapes = {
        (300_001,): (0,),
        (70_001, 3): (0,),
        (2, 3001, 80): (1,),
        (5, 30_011): (0,),
        (7, 3, 9001): (0, 2),
        (9, 2, 5, 3, 33, 17): (0, 2, 4),
    }
    problems = []
    for index, (shape, axes) in enumerate(shapes.items()):
        x = np.random.default_rng(index).integers(0, 5000, shape)
        problems += [(REDUCTIONS[index % 2], x.astype(t), axes) for t in (np.float32, np.int16)]
    check_reductions(problems)


def test_nan_and_infinity_in_reductions(backend):
    small = [[2, 8, np.nan, 5, 6], [np.inf] * 5, [-np.inf] * 5]
    problems = [(which, np.array(small, np.float32), (1,)) for which in REDUCTIONS]
    for index, channels in enumerate(CHANNELS):
        x = np.full((4, 4099, channels), (np.inf, -np.inf)[index % 2], np.float32)
        x[0, 0], x[1, 2000], x[2, -1, -1] = np.nan, np.nan, np.nan
        problems.append((REDUCTIONS[index % 2], x, (1,)))
    check_reductions(problems)


def test_int32_is_exact(backend):
    def everything(x):
        there = jax_mkl.reorder(x, "NHWC", "nChw16c")
        return [
            jax_mkl.reduce_min(jnp.stack([x, x]), 0),
            jax_mkl.add(x - 1, 1, activation=(16777217, 2147483647)),
            jax_mkl.slice(jnp.concatenate([x, x], 2), (0, 0, 2, 0), x.shape),
            jax_mkl.reorder(there, "nChw16c", "NCHW").transpose(0, 2, 3, 1),
        ]

    values = np.array([16777217, 2147483647], np.int32)
    inputs = [np.resize(values, (2, 4 * count, 2, count)) for count in CHANNELS]
    for x, results in zip(inputs, run(lambda xs: list(map(everything, xs)), inputs), strict=True):
        for result in results:
            assert_same(result, x)


@checks.each_route
def test_copies_keep_every_bit(backend, x64):
    def copies(x):
        there = jax_mkl.reorder(x, "NCW", "nCw8c")
        cut = jax_mkl.slice(x, (0, 1, 2), (-1, -1, 17))
        return jax_mkl.reorder(x, "NCW", "NWC"), there, jax_mkl.to_plain(there), cut

    inputs = [sample((2, 19, 24), dtype) for dtype in checks.EVERY_DTYPE]
    # As float32 these are denormals and signalling NaNs.
    inputs.append(np.resize(np.array([1, 0x7F800001, -1, -(2**31)], np.int32), (2, 32, 32)))
    for x, results in zip(inputs, run(lambda xs: list(map(copies, xs)), inputs), strict=True):
        assert_same(results[0], x.transpose(0, 2, 1))
        assert_blocked(results[1], x, "NCW", 8)
        assert_same(results[2], x)
        assert_same(results[3], x[:, 1:, 2:19])


@st.composite
def images(draw):
    letters = draw(st.sampled_from(["NCW", "NCHW", "NCDHW"]))
    plain = "".join(draw(st.permutations(letters)))
    channels = draw(st.sampled_from([*CHANNELS, 8, 48]))
    shape = [channels if letter == "C" else draw(st.integers(1, 5)) for letter in plain]
    return np.random.default_rng(0).random(shape, np.float32) + 1, plain


@st.composite
def boxes(draw, shape):
    begin = [draw(st.integers(0, n - 1) | st.just((n - 1) // 16 * 16)) for n in shape]
    size = [draw(st.integers(1, n - b) | st.just(-1)) for n, b in zip(shape, begin, strict=True)]
    where = tuple(slice(b, None if n < 0 else b + n) for b, n in zip(begin, size, strict=True))
    return begin, size, where


@pytest.mark.parametrize("backend", ["onednn", "native", "xla"], indirect=True)
@few
@given(images(), st.sampled_from([8, 16]), st.data())
def test_reorders_and_slices(backend, image, block, data):
    x, plain = image
    other = "".join(data.draw(st.permutations(plain)))
    begin, size, where = data.draw(boxes(x.shape))
    there, reblocked = checks.blocked(x, plain, block), checks.blocked(x, plain, 24 - block)
    cut = with_vjp(lambda a: jax_mkl.slice(a, begin, size))
    dy, dx = -x[where], np.zeros_like(x)
    dx[where] = dy

    def everything(x, there, dy, blocked_dy):
        return {
            "plain": jax_mkl.reorder(x, plain, other),
            "block": with_vjp(lambda a: jax_mkl.reorder(a, plain, there.layout))(there, x),
            "unblock": with_vjp(jax_mkl.to_plain)(x, there),
            "other": jax_mkl.reorder(there, there.layout, other),
            "reblock": jax_mkl.reorder(there, there.layout, reblocked.layout),
            "cut": cut(dy, x),
            "cut blocks": cut(blocked_dy, there),
        }

    # A whole slice is its input, with whatever that has in its padding.
    spoil = checks.dirty if dy.shape != x.shape else lambda a: a
    got = run(everything, x, spoil(there), dy, spoil(checks.blocked(dy, plain, block)))
    for key in ("plain", "other"):
        assert_same(got[key], checks.transposed(x, plain, other))
    for result, back in (got["block"], got["unblock"][::-1]):
        assert_blocked(result, x, plain, block)
        assert_same(back, x)
    assert_blocked(got["reblock"], x, plain, 24 - block)
    for index, expected in enumerate([x[where], dx]):
        assert_same(got["cut"][index], expected)
        assert_blocked(got["cut blocks"][index], expected, plain, block)


def test_large_copies(owner):
    def copies(x):
        there = jax_mkl.reorder(x, "NCHW", "nChw16c")
        return jax_mkl.reorder(x, "NCHW", "HNWC"), jax_mkl.slice(there, (1, 5, 0, 1), (-1,) * 4)

    # oneDNN can take the first, but only our own loop the second.
    for x in (sample((3, 70, 61, 67), dtype) for dtype in (np.int32, np.int16)):
        turned, cut = run(copies, x)
        assert_same(turned, x.transpose(2, 0, 3, 1))
        assert_blocked(cut, x[1:, 5:, :, 1:], "NCHW")


@checks.each_route
@few
@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=5, max_side=4),
    st.sampled_from([(), (1,), (16,), (35,)]),
    st.sampled_from(checks.FLOATS),
    st.sampled_from([None, "relu", "relu6", "relu_n1_to_1", (-2, 3)]),
)
def test_add_broadcasts(backend, x64, shapes, last, dtype, activation):
    x, y = (sample((*s, *last), dtype, i) for i, s in enumerate(shapes.input_shapes))
    named = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}
    low, high = named.get(activation, activation)
    total = x.astype(float) + y.astype(float)
    dy = sample(total.shape, dtype, 2)
    z, *gradients = run(with_vjp(partial(jax_mkl.add, activation=activation)), dy, x, y)
    assert_same(z, np.clip(total, low, high).astype(dtype))
    passed = dy.astype(float) * ((low < total) & (total < high))
    for operand, gradient in zip((x, y), gradients, strict=True):
        own = (1,) * (total.ndim - operand.ndim) + operand.shape
        summed = passed.sum(tuple(axis for axis, n in enumerate(own) if n == 1))
        assert_same(gradient, summed.reshape(operand.shape).astype(dtype))


@checks.each_route
def test_add_of_integers_wraps_and_then_clamps(backend, x64):
    pairs = [
        (sample((3, 70), dtype), sample(shape, dtype, 1))
        for dtype in checks.INTEGERS
        for shape in ((70,), (3, 1))
    ]
    both = lambda x, y: (jax_mkl.add(x, y), jax_mkl.add(y, x, activation=(5, 2**40)))  # noqa: E731
    results = run(lambda pairs: [both(*pair) for pair in pairs], pairs)
    for (x, y), (total, clamped) in zip(pairs, results, strict=True):
        assert_same(total, x + y)
        assert_same(clamped, np.clip(x + y, 5, min(2**40, np.iinfo(x.dtype).max)))


def test_large_add_keeps_nan(backend):
    x, y = sample((3, 5, 20_001)), sample((5, 1), seed=1)
    x[::2, :, ::1000] = np.nan
    assert_same(run(partial(jax_mkl.add, activation="relu6"), x, y), np.clip(x + y, 0, 6))
