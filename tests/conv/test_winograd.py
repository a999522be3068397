"""The opt-in to Winograd's algorithm: its kernels against NumPy, and where the choice goes."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.ops.conv.geometry import Winograd
from tests.conv.oracle import Case, assert_close, random, stock_conv, with_gradients
from tests.conv.test_kernels import check

conv = partial(jax_mkl.conv, winograd=True)
X, W, BIAS = random((4, 6, 5, 3)), random((3, 3, 3, 3), 1), random(3, 2)


def winograd_calls(text):
    """For each convolution in a lowered program, whether it asks for Winograd's kernel."""
    methods = re.findall(r"method = \w+<(?:i64: )?(\d+)>", text)
    return [Winograd(int(method)) is not Winograd.NEVER for method in methods]


def run_winograd(function, *args):
    with jax_mkl.backend("native"):
        lowered = jax.jit(function).lower(*args)
    assert set(winograd_calls(lowered.as_text())) == {True}
    return lowered.compile()(*args)


def kernels(function, *args):
    return [row.kernel or "XLA" for row in jax_mkl.explain(function, *args)]


def directions(x, w, dy, **options):
    return (
        jax_mkl.conv(x, w, **options),
        jax_mkl.conv_input_grad(dy, w, x.shape, **options),
        jax_mkl.conv_filter_grad(x, dy, w.shape, **options),
    )


def check_winograd(case, filter_first=False):
    with jax_mkl.backend("native"):
        names = kernels(partial(directions, winograd=True, **case.options), *case.arrays())
    assert [name.split(":")[0] for name in names] == ["winograd_loops"] * 3
    check(case, "winograd", filter_first)


@st.composite
def fitting_cases(draw):
    window = (*draw(st.sampled_from([(), (), (), (3,), (1,), (2,)])), 3, 3)
    sides = st.sampled_from([1, 1, 0, 2, 7, -1, -2])
    padding = tuple((draw(sides), draw(sides)) for _ in window)
    extras = [st.integers(0, 3)] * (len(window) - 2) + [st.integers(0, 13)] * 2
    spatial = tuple(
        max(taps - sum(pair), 1) + draw(extra)
        for taps, pair, extra in zip(window, padding, extras, strict=True)
    )
    channels = st.sampled_from([16, 1, 3, 17, 35, 70])
    dtype = draw(st.sampled_from(["float32", "float32", "bfloat16", "float16"]))
    batch = draw(st.sampled_from([2, 1, 5]))
    return Case(batch, spatial, window, draw(channels), draw(channels), 1, 1, 1, padding, dtype)


@pytest.mark.kernel
@given(fitting_cases(), st.booleans())
def test_random_geometry(case, filter_first):
    check_winograd(case, filter_first)


LARGE = {
    "shared filter, several blocks": Case(3, (27, 29), (3, 3), 72, 130, padding=1),
    "shared filter, several chunks": Case(1, (4, 17, 16), (3, 3, 3), 90, 20, padding=1),
    "shared patches": Case(2, (7, 7), (3, 3), 200, 150, padding=1),
    "patches in rounds": Case(130, (1, 5), (3, 3), 520, 70, padding=1),
    "gradient in parts": Case(5, (30, 30), (3, 3), 20, 40, padding=1, dtype="bfloat16"),
}


@pytest.mark.kernel
@pytest.mark.parametrize("name", LARGE)
def test_sets_chunks_and_threads(name):
    check_winograd(LARGE[name])


@pytest.mark.kernel
def test_the_error_is_as_documented():
    case = Case(2, (16, 16), (3, 3), 64, 64, padding=1)
    results = run_winograd(partial(directions, winograd=True), *case.arrays())
    for got, want in zip(results, case.expected(*case.arrays()), strict=True):
        # A direct sum is below this range, and the points 1 and 2 are above it.
        assert 5e-7 < np.linalg.norm(got - want) / np.linalg.norm(want) < 1.3e-6


def grown(mask, pixels):
    """A mask of images, with every pixel up to that far from a marked one, in all channels."""
    padded = np.pad(mask.any(-1), [(0, 0), (pixels, pixels), (pixels, pixels)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * pixels + 1,) * 2, (1, 2))
    return windows.any((-1, -2))[..., None]


@pytest.mark.kernel
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinities_are_never_hidden_and_stay_within_their_tiles(value):
    # Image n has the value at pixel n, so that every position in a tile is tried.
    case = Case(90, (9, 10), (3, 3), 5, 4, padding=1)
    x, w, dy = case.arrays()
    for array in (x, dy):
        array.reshape(90, 90, -1)[range(90), range(90), 1] = value

    def everything(x, w, dy):
        return *directions(x, w, dy, winograd=True), conv(x, w, activation="relu6")

    y, dx, dw, clamped = map(np.asarray, run_winograd(everything, x, w, dy))
    with np.errstate(invalid="ignore"):
        expected = case.expected(x, w, dy)
    for got, want in zip((y, dx, dw), expected, strict=True):
        spoiled = ~np.isfinite(want)
        assert (np.isnan(got) | (got == want))[spoiled].all()
        reach = spoiled.any((0, 1)) if got is dw else grown(spoiled, 2)
        assert_close(np.where(reach, 0, got), np.where(reach, 0, want))
    assert_close(clamped, np.where(np.isnan(y), np.nan, np.clip(expected[0], 0, 6)))


def test_a_nan_that_is_cropped_away_reaches_nothing():
    x = random((1, 9, 9, 2))
    x[:, [0, -1]] = x[:, :, [0, -1]] = np.nan
    w, dy = random((3, 3, 2, 2), 1), random((1, 5, 5, 2), 2)
    results = run_winograd(partial(directions, padding=-1, winograd=True), x, w, dy)
    assert_close(results, Case(1, (9, 9), (3, 3), 2, 2, padding=-1).expected(x, w, dy))


def loss_of(layer):
    return lambda *operands: jnp.sum(jnp.sin(layer(*operands)))


def gradient_of(layer):
    return jax.grad(loss_of(layer), (0, 1, 2))


TRANSFORMATIONS = {
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "second order": lambda f: gradient_of(lambda *a: gradient_of(f)(*a)[1] / 50),
    "per-example gradients": lambda f: (
        lambda x, *a: jax.vmap(gradient_of(f), (0, None, None))(x[:, None], *a)
    ),
    "ensemble": lambda f: (
        lambda x, w, b: jax.vmap(gradient_of(f), (None, 0, None))(x, jnp.stack([w, -w]), b)
    ),
    "remat": lambda f: gradient_of(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_carry_the_choice(name):
    transform = TRANSFORMATIONS[name]
    expected = jax.jit(transform(stock_conv))(X, W, BIAS)
    assert_close(run_winograd(transform(conv), X, W, BIAS), expected)


def test_leading_batch_axes_and_channels_first():
    x, w = random((2, 3, 4, 6, 5)), random((7, 4, 3, 3), 1)
    options = {"data_format": "channels_first"}
    stock = with_gradients(jax.vmap(partial(stock_conv, **options), (0, None)))
    assert_close(run_winograd(with_gradients(partial(conv, **options)), x, w), jax.jit(stock)(x, w))


def test_a_split_batch_carries_the_choice():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    results = run_winograd(gradient_of(conv), x, W, BIAS)
    assert results[0].sharding.is_equivalent_to(x.sharding, x.ndim)
    assert_close(results, jax.jit(gradient_of(stock_conv))(X, W, BIAS))


def test_an_exported_program_and_its_gradient_carry_the_choice(native):
    program = jax_mkl.export(loss_of(conv))(X, W, BIAS)
    loaded = jax.export.deserialize(program.serialize(vjp_order=1))
    assert winograd_calls(loaded.vjp().mlir_module()) == [True] * 3
    assert_close(jax.grad(loaded.call, 1)(X, W, BIAS), jax.grad(loss_of(stock_conv), 1)(X, W, BIAS))


def block(x, w, bias):
    return jax.nn.relu(stock_conv(jnp.tanh(stock_conv(x, w)), w, bias) + x)


@pytest.mark.parametrize("inside", [False, True], ids=["grad outside", "grad inside"])
def test_accelerate(inside):
    fast = partial(jax_mkl.accelerate, winograd=True)
    gradient = fast(gradient_of(block)) if inside else gradient_of(fast(jax.jit(block)))
    assert_close(run_winograd(gradient, X, W, BIAS), jax.jit(gradient_of(block))(X, W, BIAS))


def test_accelerate_outside_jit_keeps_the_two_choices_apart(native):
    fast, plain = (jax_mkl.accelerate(block, winograd=flag) for flag in (True, False))
    first, second = fast(X, W, BIAS), plain(X, W, BIAS)
    assert_close(first, second)
    assert (first != second).any()


def test_explain_names_the_kernel_and_what_xla_keeps():
    def model(x, w):
        y = stock_conv(stock_conv(x, w, activation="relu"), w, strides=2)
        return stock_conv(y[:1, :1, :1, :1], w[:, :, :1, :1])

    operands = jnp.ones((4, 16, 16, 64)), jnp.ones((3, 3, 64, 64))
    first, strided, tiny = jax_mkl.explain(jax_mkl.accelerate(model, winograd=True), *operands)
    assert first.kernel.startswith("winograd_loops")
    assert "relu" in first.fused
    assert "winograd" not in strided.kernel
    assert "too small" in tiny.reason
    assert "winograd" not in str(kernels(jax_mkl.accelerate(model), *operands))


@pytest.mark.parametrize(
    ("x", "w", "is_faster"),
    [
        ((16, 56, 56, 64), (3, 3, 64, 64), True),
        ((16, 7, 7, 512), (3, 3, 512, 512), True),
        ((1, 14, 14, 256), (3, 3, 256, 256), True),
        ((2, 32, 32, 32, 16), (3, 3, 3, 16, 32), True),
        ((16, 64, 64, 16), (3, 3, 16, 16), False),
        ((16, 64, 64, 3), (3, 3, 3, 64), False),
        ((16, 64, 64, 64), (3, 3, 64, 3), False),
        ((1, 7, 7, 512), (3, 3, 512, 512), False),
        ((32, 5, 5, 128), (3, 3, 128, 128), False),
        ((16, 1, 256, 64), (3, 3, 64, 64), False),
    ],
)
def test_auto_takes_it_only_when_asked_and_faster(x, w, is_faster):
    operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (x, w, (*x[:-1], w[-1]))]
    plain, asked = (kernels(partial(directions, winograd=on), *operands) for on in (False, True))
    assert not any("winograd" in kernel for kernel in plain)
    assert [kernel.startswith("winograd") for kernel in asked] == [is_faster] * 3
    assert is_faster or asked == plain


@pytest.mark.parametrize(
    ("w", "options"),
    [
        (W, {"strides": (1, 2)}),
        (W, {"dilation": (2, 1)}),
        (W[:, :, :1], {"groups": 3}),
        (W[:2], {}),
        (W[0], {}),
    ],
)
def test_other_layers_are_as_without_it(w, options, native):
    assert kernels(partial(conv, **options), X, w) == kernels(
        partial(jax_mkl.conv, **options), X, w
    )


@pytest.mark.parametrize(
    "case",
    [
        Case(2, (7, 6), (3, 3), 3, 4, strides=2),
        Case(2, (7, 6), (3, 3), 3, 4, groups=2),
        Case(2, (7, 6), (3, 2), 3, 4),
        Case(1, (7, 4, 4), (3, 3, 3), 3, 4, dilation=(2, 1, 1)),
    ],
    ids=["strides", "groups", "window", "dilation in depth"],
)
def test_a_call_that_asks_for_it_where_it_does_not_fit_is_still_right(case):
    check(case, "winograd")


def test_an_empty_batch():
    y, dx, dw, d_bias = jax.jit(with_gradients(conv))(X[:0], W, BIAS)
    assert y.shape == dx.shape == X[:0].shape
    assert not dw.any()
    assert not d_bias.any()


@pytest.mark.parametrize("value", ["yes", None, 4])
@pytest.mark.parametrize(
    "call",
    [
        partial(jax_mkl.conv, X, W),
        partial(jax_mkl.conv_input_grad, X, W, X.shape),
        partial(jax_mkl.conv_filter_grad, X, X, W.shape),
        partial(jax_mkl.accelerate, block),
    ],
    ids=lambda call: call.func.__name__,
)
def test_the_keyword_must_be_a_bool(call, value):
    with pytest.raises(TypeError, match=f"{call.func.__name__}: winograd .*{value!r}"):
        call(winograd=value)


def test_packed_weights_and_blocked_inputs_accept_the_keyword():
    x, w = random((2, 6, 6, 16)), random((3, 3, 16, 16), 1)

    def both(x, w):
        blocked = conv(jax_mkl.reorder(x, "NHWC", "nChw8c"), w)
        return conv(x, jax_mkl.pack_weights(w, x.shape)), jax_mkl.to_plain(blocked)

    assert_close(jax.jit(both)(x, w), [stock_conv(x, w)] * 2)
