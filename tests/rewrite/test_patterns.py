"""What is matched gives stock's values and gradients, and what only looks alike is left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.lax import stop_gradient

import jax_mkl
from tests.libraries import library
from tests.rewrite.comparing import cases, check, conv, normal, with_gradients

nn = library("flax.linen")

pytestmark = pytest.mark.usefixtures("native")

# Every axis has the same length, so that shapes alone cannot tell a wrong axis from the right one.
X, W, SCALE, BIAS = normal(4, 4, 4, 4), normal(3, 3, 4, 4), normal(4) + 2, normal(4, seed=1)
BATCH = (0, 1, 2)
WINDOW = (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0))


def standardized(x, axes=BATCH, mean=lambda m: m, var=lambda v: v):
    moments = mean(x.mean(axes, keepdims=True)), var(x.var(axes, keepdims=True))
    return (x - moments[0]) * lax.rsqrt(moments[1] + 0.1)


@jax.custom_jvp
def relu(x):
    """Has the name and the values of jax.nn's, and another derivative."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, _, x: lax.select(x >= 0, tangent, lax.full_like(tangent, 0)))


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def folded(x, scale, bias):
    mean = x.sum(BATCH) * (1 / 64)
    gain = scale / jnp.sqrt((x * x).mean(BATCH) - mean**2 + 0.1)
    return x * gain + (bias - mean * gain), mean


def centred_is_read(x, scale, _):
    centred = x - x.mean(BATCH)
    return centred / jnp.sqrt((centred**2).mean(BATCH) + 0.1) * scale, centred


def scale_needs_the_mean(x, *_):
    mean = x.mean(BATCH)
    return (x - mean) * lax.rsqrt(x.var(BATCH) + 0.1) * jnp.cos(mean)


def grouped(x, shape, axes):
    return standardized(x.reshape(shape), axes).reshape(x.shape)


@cases(
    two_passes=(
        lambda x, s, b: jax.nn.relu(standardized(x) * s + b + jnp.sin(x)),
        ["batch_norm+residual+relu"],
    ),
    folded=(folded, ["batch_norm"]),
    centred_is_read=(centred_is_read, ["batch_norm"]),
    scale_needs_the_mean=(scale_needs_the_mean, ["batch_norm"]),
    result_is_read=(lambda x, s, b: (y := standardized(x) * s, jax.nn.relu(y)), ["batch_norm"]),
    scale_on_other_axis=(lambda x, s, b: standardized(x) * s[:, None] + b, ["batch_norm"]),
    channels_first=(lambda x, s, b: standardized(x, (0, 2, 3)) * s[:, None, None], ["batch_norm"]),
    instance=(lambda x, s, b: standardized(x, (1, 2)) * s + b, ["batch_norm"]),
    layer=(lambda x, s, b: standardized(x, -1) * (1 + s) - 2 * b, ["layer_norm"]),
    rms=(lambda x, s, b: x * ((x**2).mean(-1, keepdims=True) + 0.1) ** -0.5 * s + b, ["rms_norm"]),
    group=(
        lambda x, s, b: jax.nn.silu(grouped(x, (4, 16, 2, 2), (1, 3)) * s + b),
        ["group_norm+silu"],
    ),
    other_result_dtype=(lambda x, s, b: (standardized(x) * s).astype("float16"), ["batch_norm"]),
    interleaved_groups=(lambda x, s, b: grouped(x, (4, 16, 2, 2), (1, 2)) * s, ["batch_norm"]),
    frozen_mean=(lambda x, *_: standardized(x, mean=stop_gradient), []),
    frozen_variance=(lambda x, *_: standardized(x, var=stop_gradient), []),
    custom_derivative=(lambda x, *_: standardized(x, var=halve_gradient), []),
    unbiased=(lambda x, *_: standardized(x, var=lambda v: v * (64 / 63)), []),
    rounded_mean=(lambda x, *_: standardized(x, mean=lambda m: m.astype("bfloat16")), []),
    mean_on_other_axis=(lambda x, *_: standardized(x, mean=lambda m: m.swapaxes(2, 3)), []),
    variance_of_other_axes=(lambda x, *_: (x - x.mean(BATCH)) * lax.rsqrt(x.var((1, 2, 3))), []),
    epsilon_outside=(lambda x, *_: (x - x.mean(BATCH)) / (jnp.sqrt(x.var(BATCH)) + 0.1), []),
    variance_with_a_floor=(lambda x, *_: standardized(x, var=lambda v: jnp.maximum(v, 1)), []),
)
def test_norms(function, expected):
    assert check(function, X, SCALE, BIAS) == expected


@settings(max_examples=6)
@given(st.permutations(range(4)), st.sets(st.integers(0, 3), min_size=1), st.integers(0, 3))
def test_norm_over_any_axes_in_any_layout(order, axes, scaled_axis):
    def function(x, w, scale):
        y = standardized(conv(x, w).transpose(order), tuple(axes))
        return y * jnp.expand_dims(scale, [a for a in range(4) if a != scaled_axis])

    assert check(function, X, W, SCALE)[0] == "conv"


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: nn.BatchNorm(False, dtype=jnp.bfloat16), "batch_norm"),
        (lambda: nn.GroupNorm(1, dtype=jnp.bfloat16), "group_norm"),
        (lambda: nn.RMSNorm(dtype=jnp.bfloat16), "rms_norm"),
    ],
)
def test_mixed_precision(build, expected):
    layer, x = build(), jnp.asarray(X, jnp.bfloat16)
    variables = layer.init(jax.random.key(0), x)
    found = check(lambda v, x: layer.apply(v, x, mutable=True), variables, x, tolerance=2e-2)
    assert found == [expected]


@cases(
    everything=(lambda y, x, b: jax.nn.gelu(x + (y + b)), "conv+bias+residual+gelu"),
    frozen_norm=(
        lambda y, x, b: jax.nn.relu((y - b) / jnp.sqrt(b**2 + 1) * b + 1),
        "conv+folded batch norm+relu",
    ),
    bias_on_other_axis=(lambda y, x, b: y + b[:, None], "conv"),
    subtracted_from=(lambda y, x, b: b - y, "conv"),
    divided_into=(lambda y, x, b: b / (y + 99), "conv+bias"),
    transposed=(lambda y, x, b: y.swapaxes(1, 2) + x, "conv+residual"),
    own_residual=(lambda y, x, b: y + y, "conv"),
    is_read=(lambda y, x, b: (z := y + b, jax.nn.relu(z)), "conv+bias"),
    gate_is_read=(lambda y, x, b: (gate := jax.nn.sigmoid(y), y * gate), "conv"),
    frozen=(lambda y, x, b: stop_gradient(y) + b, "conv"),
    frozen_gate=(lambda y, x, b: y * stop_gradient(jax.nn.sigmoid(y)), "conv"),
    other_slope=(lambda y, x, b: jax.nn.leaky_relu(y, 0.2), "conv"),
    exact_gelu=(lambda y, x, b: jax.nn.gelu(y, approximate=False), "conv+exact_gelu"),
    erf=(lambda y, x, b: y * 0.5 * (1.0 + lax.erf(y / jnp.sqrt(2.0))), "conv+exact_gelu"),
    erf_times=(lambda y, x, b: y * (lax.erf(y * 0.5**0.5) + 1) / 2, "conv+exact_gelu"),
    other_erf=(lambda y, x, b: y * 0.5 * (1.0 + lax.erf(y / 1.4)), "conv"),
)
def test_conv_epilogues(function, expected):
    assert check(lambda x, w, b: function(conv(x, w), x, b), X, W, BIAS) == [expected]


@pytest.mark.parametrize("name", ["leaky_relu", "elu", "silu", "hard_swish", "tanh", "sigmoid"])
def test_smooth_activations(name):
    assert check(lambda x: getattr(jax.nn, name)(conv(x, W)), X) == [f"conv+{name}"]


@cases(
    relu=(jax.nn.relu, [1, 0, 1, 1]),
    relu6=(jax.nn.relu6, [1, 0, 1, 0]),
    maximum=(lambda y: jnp.maximum(y, 0), [1, 0.5, 1, 1]),
    clip=(lambda y: jnp.clip(y, 0, 6), [1, 0.5, 1, 0.5]),
    hard_tanh=(jax.nn.hard_tanh, [1, 1, 1, 0]),
    users_own_relu=(relu, [1, 1, 1, 1]),
)
def test_derivative_at_a_bound(function, expected):
    loss = jax_mkl.accelerate(lambda x: function(conv(x, jnp.ones((1, 1, 1, 1)))).sum())
    x = np.float32([0.5, 0, 1, 6]).reshape(1, 2, 2, 1)
    assert jax.jit(jax.grad(loss))(x).ravel().tolist() == expected


def max_pool(x, window=WINDOW):
    return lax.reduce_window(x, -np.inf, lax.max, *window)


def sum_pool(x, window=WINDOW):
    return lax.reduce_window(x, 0.0, lax.add, *window)


@cases(
    average=(lambda x: sum_pool(x) / 9, ["avg_pool"]),
    average_of_real_elements=(
        lambda x: sum_pool(x) / sum_pool(jnp.ones((1, 4, 4, 1))),
        ["avg_pool"],
    ),
    other_divisor=(lambda x: sum_pool(x) / 8, ["sum_pool"]),
    other_count=(
        lambda x: sum_pool(x) / sum_pool(jnp.ones((1, 4, 4, 1)), (*WINDOW[:2], "SAME")),
        ["sum_pool"],
    ),
    relu_before=(lambda x: max_pool(jax.nn.relu(x - 1)), ["max_pool+relu"]),
    relu6_after=(lambda x: jax.nn.relu6(max_pool(4 * x)), ["max_pool+relu6"]),
    windows_of_padding=(
        lambda x: max_pool(jax.nn.relu(x), (*WINDOW[:2], ((0, 0), (3, 0), (0, 0), (0, 0)))),
        ["max_pool"],
    ),
    zeros_before_max=(
        lambda x: max_pool(jnp.pad(x - 9, WINDOW[2]), (*WINDOW[:2], "VALID")),
        ["max_pool"],
    ),
    zeros_before_conv=(lambda x: conv(jnp.pad(x, WINDOW[2]), W, "VALID"), ["conv+padding"]),
    ones_before_conv=(lambda x: conv(jnp.pad(x, WINDOW[2], constant_values=1), W), ["conv"]),
)
def test_pooling_and_padding(function, expected):
    assert check(function, X) == expected


def test_ties_keep_their_order_in_a_transposed_pool():
    def function(x):
        y = conv(x, jnp.eye(4)[None, None])
        return max_pool(y.swapaxes(1, 2)), max_pool(y.transpose(0, 3, 1, 2))

    assert check(function, np.sign(X)) == ["conv", "max_pool", "max_pool"]


def channels_first(x, w, scale):
    y = jnp.maximum(lax.conv(x, w, (1, 1), "SAME"), 0)
    z = jax.checkpoint(
        lambda y: jax.nn.relu(lax.conv(y, w, (1, 1), "SAME") * y.mean(3, keepdims=True))
    )(y)
    z = jnp.concatenate([z[:, :1], jnp.flip(y, 2)[:, 1:]], 1)
    z = standardized(z, (0, 2, 3)) * scale[:, None, None]
    z = jax.vmap(jax.vmap(lambda image: max_pool(image, ((2, 2), (2, 2), "VALID"))))(z)
    return lax.conv(
        jnp.pad(z, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=1), w, (1, 1), "SAME"
    ).sum((2, 3))


@pytest.mark.parametrize("batch", [1, 2])
def test_channels_first_is_transposed_only_on_the_way_in(batch):
    args = normal(batch, 3, 6, 8), normal(3, 3, 3, 3), normal(3)
    found = [op for op in check(channels_first, *args) if op != "concatenate"]  # It is no match.
    assert found == ["conv", "conv", "batch_norm", "max_pool", "conv"]
    program = jax.make_jaxpr(with_gradients(jax_mkl.accelerate(channels_first)))(*args)
    assert str(program).count(" transpose[") == 2  # The input, and its gradient.
