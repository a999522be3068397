"""Stock programs that spell one of our ops in several equations, against stock JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_mkl
from tests.libraries import library
from tests.rewrite.comparing import (
    cases,
    check,
    check_transformed,
    compare,
    conv,
    matched,
    normal,
    with_gradients,
)

keras = library("keras")

pytestmark = pytest.mark.usefixtures("native", "quick_compiles")

X, W, BIAS = normal(4, 4, 4, 4), normal(3, 3, 4, 4), normal(4)
RING = ((0, 0), (1, 1), (1, 1), (0, 0))


@pytest.mark.parametrize("options", [{}, {"lhs_dilation": (2, 1), "feature_group_count": 2}])
def test_complex_convolution(options):
    """The operands and the result are stacks of their real and imaginary parts."""

    def function(x, w):
        x, w = lax.complex(*x), lax.complex(*w)[:, :: options.get("feature_group_count", 1)]
        y = lax.conv_general_dilated(x, w, (1, 1), ((1, 1), (0, 2)), **options)
        return jnp.stack([y.real, y.imag])

    args = normal(2, 3, 4, 5, 6), normal(2, 4, 4, 3, 2)
    assert check(function, *args) == ["conv_input_grad" if options else "conv"]
    assert "conv_filter_grad" in check_transformed(function, *args)


def padded(x, height, width=(0, 0, 0), fill=0.0):
    return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), height, width, (0, 0, 0)])


def strided(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


@cases(
    transposed=(
        lambda x, w: jax.nn.relu(conv(padded(x, (2, 1, 1), (1, 2, 2)), w, "VALID") + BIAS),
        "conv_input_grad+padding+bias+relu",
    ),
    spread_then_padded=(
        lambda x, w: conv(jnp.pad(padded(x, (0, 0, 1)), RING), w),
        "conv_input_grad+padding",
    ),
    one_pixel=(lambda x, w: conv(jnp.pad(x[:, :1], RING), w), "conv+padding"),
    before_a_transpose=(lambda x, w: conv(padded(x, (2, 0, 0)).swapaxes(1, 2), w), "conv+padding"),
    spread_and_strided=(lambda x, w: strided(padded(x, (1, 1, 1)), w), "conv"),
    cut_then_padded=(lambda x, w: conv(padded(x, (-1, 0, 0)), w), "conv"),
    channels=(lambda x, w: conv(padded(x[:, 1:], (1, 0, 0)).swapaxes(1, 3), w), "conv"),
)
def test_pad_before_a_convolution(function, expected):
    assert check(function, X, W) == [expected]


sides = st.tuples(st.integers(-1, 3), st.integers(-1, 3), st.integers(0, 2))


@settings(max_examples=8)
@given(sides, sides, st.sampled_from(["SAME", ((0, 0), (0, 0)), ((-1, 0), (2, 1))]))
def test_any_two_pads_before_a_convolution(first, second, padding):
    def function(x, w):
        return conv(padded(padded(x, first, second), second), w, padding)

    assert len(check(function, normal(2, 9, 6, 4), W)) == 1


def test_a_spelled_out_transposed_convolution_is_never_padded():
    def function(x, w):
        return conv(padded(x, (2, 1, 1), (2, 1, 1)), w, "VALID")

    assert " pad[" not in str(jax.make_jaxpr(with_gradients(jax_mkl.accelerate(function)))(X, W))
    assert {"conv", "conv_input_grad"} <= set(check_transformed(function, X, W))


def pool(x, identity=-np.inf, combine=lax.max, padding="VALID"):
    return lax.reduce_window(x, identity, combine, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def sum_pool(x, padding="VALID"):
    return pool(x, 0.0, lax.add, padding)


def standardized(x):
    return (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 0.1)


@cases(
    after_relu=(lambda x: pool(jnp.pad(jax.nn.relu(x), RING)), ["max_pool+padding+relu"]),
    after_a_norm=(
        lambda x: pool(jnp.pad(jax.nn.relu6(standardized(x) - 1), RING)),
        ["batch_norm+relu6", "max_pool+padding"],
    ),
    after_silu=(
        lambda x: pool(jnp.pad(jax.nn.silu(standardized(x) - 1), RING)),
        ["batch_norm+silu", "max_pool"],
    ),
    # Its derivative at 0 is a half, which a zero of the padding takes away.
    after_maximum=(lambda x: pool(jnp.pad(jnp.maximum(x, 0), RING)), ["max_pool"]),
    minimum_after_relu=(
        lambda x: pool(jnp.pad(jax.nn.relu(x + 3), RING), np.inf, lax.min),
        ["min_pool"],
    ),
    lowest=(lambda x: pool(jnp.pad(x, RING, constant_values=-np.inf)), ["max_pool+padding"]),
    windows_of_zeros=(lambda x: pool(padded(jax.nn.relu(x), (3, 0, 0))), ["max_pool"]),
    spread=(lambda x: sum_pool(padded(x, (1, 1, 1))), ["sum_pool"]),
    average=(lambda x: sum_pool(jnp.pad(x, RING), "SAME") / 9, ["avg_pool+padding"]),
    average_that_counts=(
        lambda x: sum_pool(jnp.pad(x, RING), "SAME") / sum_pool(jnp.ones((1, 6, 6, 1)), "SAME"),
        ["avg_pool"],
    ),
)
def test_pad_before_a_pool(function, expected):
    # Whole numbers, most of them not positive, give ties and windows in which zero wins.
    assert check(function, np.round(X - 1)) == expected


def test_pad_before_a_pool_transformed():
    def function(x):
        return pool(jnp.pad(jax.nn.relu(x - 1), RING))

    assert "max_pool_backward" in check_transformed(function, X)


def frozen_norm(y, b):
    return ((y.astype("float32") - b) * lax.rsqrt(b**2 + 1) + 1).astype(y.dtype)


def rounded_conv(x, w, dtype="bfloat16"):
    return conv(x.astype(dtype), w.astype(dtype))


@cases(
    folded=(
        lambda x, w, b: jnp.tanh(frozen_norm(rounded_conv(x, w / 4) + b.astype("bfloat16"), b)),
        "conv+folded batch norm+tanh",
    ),
    stays_wide=(lambda x, w, b: rounded_conv(x, w).astype("float32") * b, "conv"),
    float16=(lambda x, w, b: frozen_norm(rounded_conv(x, w, "float16"), b), "conv"),
    no_float32_weights=(
        lambda x, w, b: frozen_norm(rounded_conv(x, jnp.sin(w.astype("bfloat16"))), b),
        "conv",
    ),
)
def test_frozen_norm_in_mixed_precision(function, expected):
    assert check(function, X, W, BIAS, tolerance=3e-2) == [expected]


def keras_blocks(dtype):
    """Those of EfficientNet, of MobileNet, and DenseNet's stem and transition."""

    def layer(name, *args, **options):
        return getattr(keras.layers, name)(*args, dtype=dtype, **options)

    def normed(x, name, *args, activation):
        return activation(layer("BatchNormalization")(layer(name, *args, use_bias=False)(x)))

    x = images = keras.Input((16, 16, 4))
    x = layer("ZeroPadding2D", ((0, 1), (0, 1)))(x)
    x = normed(x, "DepthwiseConv2D", 3, 2, "valid", 2, activation=layer("Activation", "swish"))
    gates = layer("Reshape", (1, 1, 8))(layer("GlobalAveragePooling2D")(x))
    x = layer("Multiply")([x, layer("Dense", 8, activation="sigmoid")(gates)])
    x = normed(x, "Conv2D", 8, 1, activation=layer("ReLU", 6.0))
    x = layer("MaxPooling2D", 3, 2)(layer("ZeroPadding2D", 1)(x))
    return keras.Model(images, layer("AveragePooling2D", 2)(x))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "mixed_bfloat16"])
def test_keras_blocks(dtype, training):
    keras.utils.set_random_seed(0)
    model = keras_blocks(dtype)
    statistics = [normal(*v.shape) ** 2 + 0.5 for v in model.non_trainable_variables]

    def function(weights, x):
        return model.stateless_call(weights, statistics, x, training=training)[0]

    args = [variable.value for variable in model.trainable_variables], normal(2, 16, 16, 4)
    # In bfloat16, another element wins some windows, which moves the gradients but not the values.
    transform = with_gradients if dtype == "float32" else lambda function: function
    tolerance = 2e-4 if dtype == "float32" else 3e-2
    compare(
        transform(jax_mkl.accelerate(function)), transform(function), *args, tolerance=tolerance
    )
    found = [matched(row) for row in jax_mkl.explain(function, *args) if row.kernel]
    assert ", ".join(found) == (
        "conv+padding, batch_norm+silu, channel_sum, gate, conv, batch_norm+relu6, "
        "max_pool+padding, avg_pool"
        if training
        else "conv+padding+folded batch norm+silu, channel_sum, gate, conv+folded batch norm, "
        "max_pool+padding+relu6, avg_pool"
    )
