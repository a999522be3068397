"""The public functions against stock lax, and inputs that have broken other integrations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jax_mkl
from tests.conv.oracle import (
    DIRECT_METHODS,
    Case,
    assert_close,
    cases,
    forced,
    random,
    stock_conv,
    with_gradients,
)
from tests.support import run

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "exact_gelu": partial(jax.nn.gelu, approximate=False),
}


@pytest.mark.kernel
@given(cases(dtypes=["float32"]), st.booleans())
def test_values_and_gradients_agree_with_lax(case, channels_first):
    x, w, _ = case.arrays()
    options = {
        **case.options,
        "data_format": "channels_first" if channels_first else "channels_last",
    }
    if channels_first:
        x, w = np.moveaxis(x, -1, 1), np.moveaxis(w, (-1, -2), (0, 1))
    with jax_mkl.backend("native"):
        actual = run(with_gradients(partial(jax_mkl.conv, **options)), x, w)
    assert_close(actual, jax.jit(with_gradients(partial(stock_conv, **options)))(x, w))


@pytest.mark.parametrize("groups", [1, 2])
def test_the_fallback_takes_channels_first(groups):
    x, w = random((2, 4, 9, 8)), random((6, 4 // groups, 3, 2), 1)
    options = {
        "strides": (2, 1),
        "dilation": (1, 2),
        "groups": groups,
        "data_format": "channels_first",
    }
    with jax_mkl.backend("xla"):
        actual = run(with_gradients(partial(jax_mkl.conv, **options)), x, w)
    assert_close(actual, jax.jit(with_gradients(partial(stock_conv, **options)))(x, w))


def directions(case):
    """The three public functions at once, and their arguments."""

    def function(x, w, dy):
        return (
            jax_mkl.conv(x, w, **case.options),
            jax_mkl.conv_input_grad(dy, w, x.shape, **case.options),
            jax_mkl.conv_filter_grad(x, dy, w.shape, **case.options),
        )

    return function, *case.arrays()


CORNERS = {
    "few outputs": Case(2, (20, 21), (3, 2), 35, 3, dilation=(1, 2), padding=((1, 0), (3, 1))),
    "stride over the window": Case(2, (9, 8), (2, 1), 3, 17, strides=3),
    "window over the input": Case(1, (2, 2), (5, 5), 16, 3, padding=2),
    "cropped, grouped": Case(2, (11,), (3,), 2, 3, 4, 2, 2, ((-1, 3),)),
    "bfloat16 sums": Case(4, (40, 40), (3, 3), 17, 16, dtype="bfloat16"),
    "float16 sums": Case(4, (40, 40), (3, 3), 1, 1, 17, dtype="float16"),
    "no output": Case(1, (2, 2), (3, 3), 1, 1),
    "no batch": Case(0, (4,), (3,), 2, 2),
    "no input channels": Case(2, (4,), (3,), 0, 2),
    "no output channels": Case(2, (4,), (3,), 2, 0),
    "padding alone": Case(2, (0,), (3,), 2, 2, padding=2),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners(backend, name):
    function, *arrays = directions(CORNERS[name])
    assert_close(run(function, *arrays), CORNERS[name].expected(*arrays))


def test_few_outputs_are_scattered_and_keep_their_epilogue():
    case = CORNERS["few outputs"]
    x, w, residual = case.arrays()

    def layer(conv):
        return with_gradients(
            lambda x, w, b, r: conv(x, w, b, residual=r, activation="relu", **case.options)
        )

    operands = x, w, random(3), residual
    with forced("reversed"):
        assert jax_mkl.explain(layer(jax_mkl.conv), *operands)[0].kernel.startswith("scatter")
        assert_close(run(layer(jax_mkl.conv), *operands), jax.jit(layer(stock_conv))(*operands))


@pytest.mark.parametrize("padding", [(-1, 1), (-2, 2), (3, 0)])
@pytest.mark.parametrize("name", ["auto", "xla", "native"])
def test_an_axis_that_is_cropped_at_one_end_and_padded_at_the_other(name, padding):
    # Stock XLA reads past the input here. With (3, 0) it is the input's gradient that is cropped.
    for inputs, outputs in [(4, 1), (1, 4), (16, 16)]:
        case = Case(2, (7,), (2,), inputs, outputs, 1, (1,), (1,), (padding,), "float32")
        x, w, _ = case.arrays()
        with jax_mkl.backend(name):
            found = jax.jit(with_gradients(partial(jax_mkl.conv, **case.options)))(x, w)
        assert_close(found, case.expected(x, w, random(case.shapes[2], 9)))


def test_an_empty_sum_still_has_its_epilogue_and_bias_gradient(backend):
    layer = with_gradients(partial(jax_mkl.conv, activation="relu"))
    y, _, _, d_bias = run(
        layer, np.ones((2, 3, 0), "f"), np.ones((1, 0, 2), "f"), np.float32([-1, 2])
    )
    np.testing.assert_array_equal(y, np.broadcast_to([0, 2], (2, 3, 2)))
    assert_close(d_bias, random((2, 3, 2), 9).sum((0, 1)) * [0, 1])


def test_groups_stay_apart(backend):
    x, w = np.float32([[[[0, 0, 0, 1]]]]), np.ones((1, 1, 2, 16), "f")
    assert run(partial(jax_mkl.conv, groups=2), x, w).ravel().tolist() == [0] * 8 + [1] * 8


def test_bfloat16_ones(backend):
    ones = np.ones((2, 2), jnp.bfloat16)
    y = run(partial(jax_mkl.conv, padding="VALID"), ones[None, ..., None], ones[..., None, None])
    assert (y.dtype, y.ravel().tolist()) == (jnp.bfloat16, [4])


def assert_keeps_nan_and_infinities(channels, groups):
    x = random((2, 40, channels))
    x[0, 3], x[0, 9, 0], x[1, 5, -1] = np.nan, np.inf, -np.inf
    w = np.abs(random((3, channels // groups, channels), 1)) + np.float32(0.1)
    z = np.asarray(stock_conv(x, w, groups=groups))
    assert np.isnan(z).any()
    expected = {"relu": np.maximum(z, 0), "relu6": np.clip(z, 0, 6), (-np.inf, 1): np.minimum(z, 1)}
    fused = run(
        lambda x, w: [jax_mkl.conv(x, w, groups=groups, activation=a) for a in expected], x, w
    )
    assert_close(fused, list(expected.values()))


@pytest.mark.kernel
@pytest.mark.parametrize("method", DIRECT_METHODS)
@pytest.mark.parametrize("channels", [1, 3, 16, 17, 35])
def test_fused_clamps_keep_nan_and_infinities(method, channels):
    with forced(method):
        assert_keeps_nan_and_infinities(channels, channels if method == "depthwise" else 1)


def test_every_backend_keeps_nan(backend):
    assert_keeps_nan_and_infinities(17, 1)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_fused_and_differentiable(native, name):
    operands = random((2, 9, 5)) * 3, random((3, 5, 17), 1), random(17, 2), random((2, 9, 17), 3)

    def ours(x, w, bias, residual):
        return jax_mkl.conv(x, w, bias, residual=residual, activation=name)

    def stock(x, w, bias, residual):
        return ACTIVATIONS[name](stock_conv(x, w) + bias + residual)

    expected = jax.jit(with_gradients(stock))(*operands)
    fused, with_vjp = run(lambda *a: (ours(*a), with_gradients(ours)(*a)), *operands)
    assert_close((fused, with_vjp), (expected[0], expected))


def test_a_clamp_has_no_derivative_at_its_bounds(backend):
    def total(x):
        return jax_mkl.conv(x, np.ones((1, 1, 1), "f"), activation="relu6").sum()

    assert run(jax.grad(total), np.float32([[0], [3], [6], [7]])).ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("padding", "strides", "dilation", "transpose_kernel", "consistent"),
    [
        ("SAME", (2, 4), (1, 1), False, False),
        ("SAME", (3, 1), (2, 1), True, False),
        ("VALID", (2, 5), (1, 2), True, False),
        (((1, 3), (0, 2)), (2, 3), (2, 1), False, False),
        (((1, 0), (2, 1)), (2, 2), (1, 1), True, True),
    ],
)
def test_conv_transpose_agrees_with_lax(
    native, padding, strides, dilation, transpose_kernel, consistent
):
    x, w, bias = random((2, 5, 6, 4)), random((4, 3, 4, 7), 1), random(7, 2)
    w = w.swapaxes(-1, -2) if transpose_kernel else w
    options = {
        "strides": strides,
        "padding": padding,
        "transpose_kernel": transpose_kernel,
        "use_consistent_padding": consistent,
    }
    ours = partial(jax_mkl.conv_transpose, dilation=dilation, activation="relu", **options)

    def stock(x, w, bias):
        return jax.nn.relu(lax.conv_transpose(x, w, rhs_dilation=dilation, **options) + bias)

    assert_close(run(with_gradients(ours), x, w, bias), jax.jit(with_gradients(stock))(x, w, bias))


def test_conv_transpose_as_pytorch_spells_it(backend):
    # Stride 3 takes lengths 10 to 12 to the same 4, so output_padding picks the 12.
    case = Case(2, (12,), (3,), 3, 2, groups=2, strides=3, padding=1)
    x, w, dy = case.arrays()
    transposed = partial(
        jax_mkl.conv_transpose,
        **case.options,
        output_padding=2,
        transpose_kernel=True,
        use_consistent_padding=True,
        data_format="NCW",
    )
    assert_close(run(transposed, dy.swapaxes(1, 2), w.T), case.expected(x, w, dy)[1].swapaxes(1, 2))


def test_grouped_conv_transpose(backend):
    x, w = random((2, 5, 6)), random((3, 3, 4), 1)
    halves = [
        lax.conv_transpose(a, b, (2,), "SAME")
        for a, b in zip(np.split(x, 2, -1), np.split(w, 2, -1), strict=True)
    ]
    assert_close(
        run(partial(jax_mkl.conv_transpose, strides=2, groups=2), x, w), np.concatenate(halves, -1)
    )


@pytest.mark.parametrize("leading", [(), (3, 50)])
def test_dense(backend, leading):
    operands = random((*leading, 35)), random((35, 17), 1), random(17, 2)
    expected = jax.jit(with_gradients(lambda x, w, b: jax.nn.relu6(x @ w + b)))(*operands)
    assert_close(
        run(with_gradients(partial(jax_mkl.dense, activation="relu6")), *operands), expected
    )


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_any_number_of_batch_axes(backend, leading):
    x, w, residual = random((*leading, 3, 6, 7)), random((4, 3, 2, 2), 1), random((4, 1, 1), 2)
    options = {"strides": np.array([2, 1]), "padding": "same_lower", "data_format": "nchw"}
    y = run(lambda x, w: jax_mkl.conv(x, w, 0.5, residual=residual, **options), x, w)
    expected = lax.conv(x.reshape(-1, 3, 6, 7), w, (2, 1), "SAME_LOWER") + 0.5 + residual
    assert_close(y, expected.reshape(*leading, 4, 3, 7))


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype"),
    [
        ("float64", "float32"),
        ("int32", "int8"),
        ("uint8", "float32"),
        ("bfloat16", "float16"),
        ("bool", "bool"),
    ],
)
def test_dtypes_are_promoted_as_in_jax_numpy(x_dtype, w_dtype):
    x = np.abs(random((2, 30, 8)) * 3).astype(int).astype(jnp.dtype(x_dtype))
    w = (random((1, 8, 8), 1) * 2).astype(int).astype(jnp.dtype(w_dtype))
    with jax.enable_x64(x_dtype == "float64"):
        expected = jnp.matmul(x, w[0])
        for y in (jax_mkl.conv(x, w), jax_mkl.dense(x, w[0])):
            np.testing.assert_array_equal(y, expected, strict=True)


def test_integers_stay_exact():
    x = np.full((1, 64, 64), 16777217, np.int32)
    y = jax_mkl.conv(x, np.eye(64, dtype=np.int32)[None], 1, activation="relu")
    np.testing.assert_array_equal(y, x + 1, strict=True)


def half_ones(*shape):
    return np.ones(shape, jnp.bfloat16)


SHARED_SCALARS = {
    "bias": lambda a: jax_mkl.dense(half_ones(1), half_ones(1, 31), a),
    "residual": lambda a: jax_mkl.conv(half_ones(31, 1), half_ones(1, 1, 1), residual=a),
    "norm's residual": lambda a: jax_mkl.batch_norm(half_ones(31, 1), residual=a)[0],
    "ensemble's input": lambda a: jax.vmap(partial(jax_mkl.dense, a[None]))(half_ones(31, 1, 1)),
    "mapped layer's residual": lambda a: jax.vmap(
        partial(jax_mkl.conv, w=half_ones(1, 1, 1), residual=a)
    )(half_ones(31, 1, 1)),
}


@pytest.mark.parametrize("name", SHARED_SCALARS)
def test_the_gradient_of_a_broadcast_half_is_summed_in_float32(name):
    # In bfloat16, 256 + 1 is 256.
    weights = np.array([256] + [1] * 30, jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda a, dy: SHARED_SCALARS[name](a).ravel() @ dy))
    assert gradient(half_ones(), weights).item() == 286


@pytest.mark.parametrize(
    "case",
    [
        Case(2, (400,), (3,), 35, 3, padding=((0, -2),)),
        Case(800, (7,), (3,), 35, 3, dilation=3),
    ],
    ids=["cropped", "between taps"],
)
def test_a_nan_that_no_window_reads_reaches_nothing(native, case):
    function, x, w, dy = directions(case)
    x[:, -2] = np.nan
    assert_close(run(function, x, w, dy), case.expected(x, w, dy))


def test_strides_that_overflow_xla_run_on_a_kernel_or_are_refused():
    case = Case(2, (5, 5), (2, 2), 3, 4, strides=2**30, padding=2**30)
    function, *arrays = directions(case)
    assert_close(run(function, *arrays), case.expected(*arrays))
    with jax_mkl.backend("xla"), pytest.raises(ValueError, match=r"strides=\(1073741824"):
        run(function, *arrays)
