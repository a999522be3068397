"""The quantized layers against NumPy. Scales are powers of two, so the results must be exact."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import jax_mkl
from jax_mkl import pack_weights, quantized_conv, quantized_dense
from tests.conv.oracle import Case, assert_close, cases, random, with_gradients
from tests.support import run

BYTES = st.sampled_from([np.int8, np.uint8])


def random_bytes(shape, dtype=np.int8, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def check(case, x_type, x_zero, out_type, residual_type, first=False):
    x_shape, w_shape, y_shape = (array.shape for array in case.arrays())
    x, w = random_bytes(x_shape, x_type), random_bytes(w_shape, seed=1)
    bias = np.float32(random_bytes(w_shape[-1:], seed=2)) / 4
    x_zero += np.iinfo(x_type).min
    terms = {"x_scale": 2.0**-4, "w_scale": 2.0 ** -(5 + np.arange(w_shape[-1]) % 3)}
    sums = case.expected(x - np.float64(x_zero), w, np.zeros(y_shape))[0]
    expected = sums * terms["x_scale"] * terms["w_scale"] + bias
    if residual_type is np.float32:
        terms["residual"] = np.float32(random_bytes(y_shape, seed=3))
        expected += terms["residual"]
    elif residual_type:
        residual = random_bytes(y_shape, residual_type, 3)
        terms |= {"residual": residual, "residual_scale": 0.5, "residual_zero_point": 7}
        expected += (residual - 7.0) * 0.5
    expected = np.clip(expected, -300, 200)
    if out_type:
        terms |= {"out_scale": 0.5, "out_zero_point": 100}
        limits = np.iinfo(out_type)
        expected = np.clip(np.rint(expected * 2) + 100, limits.min, limits.max)
    if first:
        x, expected = np.moveaxis(x, -1, 1), np.moveaxis(expected, -1, 1)
        w = np.moveaxis(w, (-1, -2), (0, 1))
        terms |= {key: np.moveaxis(terms[key], -1, 1) for key in terms.keys() & {"residual"}}
    options = {**case.options, "data_format": "channels_first" if first else "channels_last"}

    def layer(x, w, bias, terms):
        w = pack_weights(w, x.shape, **options)
        epilogue = {"activation": (-300, 200), "out_dtype": out_type or np.int8}
        return quantized_conv(x, w, bias, **terms, **options, **epilogue)

    y = run(layer, x, w, bias, terms | {"x_zero_point": x_zero})
    np.testing.assert_array_equal(y, expected.astype(out_type or np.float32), strict=True)


@pytest.mark.kernel
@settings(max_examples=settings().max_examples // 2)
@given(
    cases(["float32"]),
    BYTES,
    st.sampled_from([0, 3, 128, 255]),
    st.none() | BYTES,
    st.sampled_from([None, np.float32, np.int8, np.uint8]),
    st.booleans(),
)
def test_random_layers(case, x_type, x_zero, out_type, residual_type, first):
    with jax_mkl.backend("onednn"):
        check(case, x_type, x_zero, out_type, residual_type, first)


KINDS = {
    "first layer": (Case(2, (40, 70), (7, 7), 3, 64, 1, 2, 1, 3), np.int8, 114, np.uint8, None),
    "padding skipped": (Case(3, (7, 7), (3, 3), 400, 150, padding=1), np.uint8, 0, None, np.int8),
    "padding summed": (Case(3, (7, 7), (3, 3), 401, 33, padding=1), np.uint8, 9, np.int8, np.uint8),
    "groups": (Case(2, (5, 5), (3, 3), 6, 70, 3, padding=4), np.int8, 255, np.int8, np.float32),
    "depthwise": (Case(2, (9, 9), (3, 3), 1, 1, 35, padding=1), np.uint8, 255, np.uint8, np.int8),
    "joined groups": (Case(2, (4, 4), (3, 3), 8, 5, 6, padding=1), np.int8, 3, np.int8, None, True),
    "thin groups": (Case(2, (4, 4), (3, 3), 3, 2, 7, padding=1), np.int8, 3, np.uint8, np.int8),
    "no input": (Case(2, (4,), (2,), 0, 9), np.int8, 5, None, None),
}


@pytest.mark.kernel
@pytest.mark.parametrize("name", KINDS)
def test_kinds_of_shape(onednn, name):
    check(*KINDS[name])


@pytest.mark.parametrize("name", ["first layer", "groups"])
def test_the_fallback(name):
    with jax_mkl.backend("xla"):
        check(*KINDS[name])


@pytest.mark.kernel
@pytest.mark.parametrize(("inputs", "weight"), [(16, 127), (2**16, -128)])
def test_sums_do_not_saturate(backend, inputs, weight):
    x, w = np.full((1, 2, 2, inputs), 255, np.uint8), np.full((1, 1, inputs, 17), weight, np.int8)
    y = run(partial(quantized_conv, x_scale=1, w_scale=1), x, w)
    np.testing.assert_array_equal(y, {16: 518160, 2**16: -2139095040}[inputs])


X, W, BIAS = random_bytes((4, 3, 35)), random_bytes((35, 20), seed=1), random((20,))
SUMS = (X - 2.0) @ W
dense = partial(quantized_dense, x_scale=2.0**-14, x_zero_point=2)


@pytest.mark.kernel
def test_nan_and_infinities(backend):
    bias = np.float32([np.nan, np.inf, -np.inf, *[0] * 17])
    layer = partial(dense, X, W, w_scale=1, activation=(-1, np.inf))
    y, q = run(lambda b: (layer(b), layer(b, out_scale=0.25, out_zero_point=3)), bias)
    np.testing.assert_array_equal(y[0, 0, :3], [np.nan, np.inf, -1])
    np.testing.assert_array_equal(q[0, 0, :3], [3, 127, -1])


@pytest.mark.kernel
def test_a_smooth_activation(onednn):
    y = run(partial(dense, w_scale=1, activation="tanh"), X, pack_weights(W, X.shape), BIAS)
    assert_close(y, np.tanh(SUMS * 2.0**-14 + BIAS))


def test_gradients_of_a_float_result(onednn):
    def ours(bias, scale, residual):
        return dense(X, W, bias, w_scale=scale, residual=residual, activation="gelu")

    def stock(bias, scale, residual):
        return jax.nn.gelu(np.float32(SUMS * 2.0**-14) * scale + bias + residual)

    operands = BIAS, BIAS + 2, random(SUMS.shape)
    assert_close(run(with_gradients(ours), *operands), jax.jit(with_gradients(stock))(*operands))


def test_mapped_inputs_weights_and_zero_points(backend):
    def layer(x, w, zero):
        return quantized_dense(x, w, x_scale=1, w_scale=1, x_zero_point=zero)

    nested = jax.vmap(jax.vmap(layer, (1, None, None), 1), (None, 0, 0))
    y = run(nested, X, np.stack([W, W[::-1]]), np.int32([2, -100]))
    np.testing.assert_array_equal(y, [SUMS, (X + 100.0) @ W[::-1]])


def test_a_sharded_batch_is_not_gathered():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("batch")))
    compiled = jax.jit(partial(dense, w_scale=2.0**14)).lower(x, W).compile()
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_array_equal(compiled(x, W), SUMS)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"x": np.float32(X)}, "x must be int8 or uint8"),
        ({"w": np.uint8(W)}, "w must be int8"),
        ({"w": W[1:]}, r"w must be \(in, out\)"),
        ({"x": np.ones(65537, np.int8), "w": np.ones((65537, 1), np.int8)}, "at most 65536"),
        ({"bias": BIAS[1:]}, "bias must have shape"),
        ({"x_scale": 0}, "x_scale must be positive"),
        ({"x_scale": None}, "x_scale must be an array"),
        ({"x_scale": np.ones(35)}, "x_scale must be one number"),
        ({"w_scale": BIAS}, "w_scale must be positive"),
        ({"w_scale": np.ones(35)}, r"w_scale must be one number or have shape \(20,\)"),
        ({"out_scale": -1.0}, "out_scale must be positive"),
        ({"x_zero_point": 128}, "x_zero_point must be from -128 to 127"),
        ({"out_zero_point": 1}, "out_zero_point needs out_scale"),
        ({"out_dtype": jnp.int32}, "out_dtype must be int8 or uint8"),
        ({"residual": W[0]}, "needs residual_scale"),
        ({"residual": BIAS, "residual_scale": 1}, "must be int8 or uint8"),
        ({"residual": BIAS[1:]}, "residual has shape"),
    ],
)
def test_wrong_arguments(wrong, message):
    arguments = {"x": X, "w": W, "x_scale": 1, "w_scale": 1} | wrong
    with pytest.raises((TypeError, ValueError), match=f"quantized_dense: .*{message}"):
        jax.eval_shape(lambda: quantized_dense(**arguments))
