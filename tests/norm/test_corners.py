"""Inputs that have broken other implementations."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from jax_mkl.sweep.oracles import norm as oracle
from jax_mkl.sweep.oracles.norm import wide
from tests.norm.checks import check_row_norm
from tests.norm.support import assert_close, normal, with_gradients
from tests.support import run

NAN, INF = np.nan, np.inf


@pytest.fixture(scope="module")
def far_from_zero():
    x = np.random.default_rng(0).standard_normal((32, 56, 56, 16), np.float32) + np.float32(1e5)
    return x, oracle.Norm(x, (0, 1, 2), 1, 0, epsilon=1e-5)


@pytest.mark.kernel
def test_batch_norm_far_from_zero(backend, far_from_zero):
    x, want = far_from_zero
    first = partial(jax_mkl.batch_norm, data_format="NCHW")
    for (y, _, var), axis in [
        (run(jax_mkl.batch_norm, x), 3),
        (run(first, np.moveaxis(x, 3, 1)), 1),
    ]:
        assert np.abs(np.moveaxis(np.asarray(y), axis, 3) - want.y).max() < 0.05
        np.testing.assert_allclose(var, want.var.ravel(), rtol=2e-3)


@pytest.mark.parametrize("choice", ["onednn", "xla"])
def test_the_other_norms_far_from_zero(choice):
    x = normal(0, (2, 3000, 16), mean=1e5)
    with jax_mkl.backend(choice):
        grouped = run(partial(jax_mkl.group_norm, num_groups=1), x)
        layered = run(partial(jax_mkl.layer_norm, axis=(1, 2)), x)
    want = oracle.Norm(x, (1, 2), 1, 0, epsilon=1e-6).y
    assert np.abs(grouped - want).max() < 0.05
    assert np.abs(layered - want).max() < 0.05


def test_a_constant_far_from_zero_normalises_to_zero(backend):
    def norms(x):
        return jax_mkl.layer_norm(x, axis=0), jax_mkl.batch_norm(x)[0]

    x = np.tile(np.float32([1000.1, 100000.3]), (1000, 1))
    np.testing.assert_allclose(run(norms, x), 0, atol=1e-4)


@pytest.mark.kernel
def test_layer_norm_loses_nothing_to_a_large_mean(onednn):
    check_row_norm((5, 777), [1], mean=1e5)


@pytest.mark.kernel
@pytest.mark.parametrize("first", [False, True])
def test_variance_with_an_outlier_first_or_no_spread(onednn, first):
    x = normal(0, (20000, 3))
    x[0, 0], x[:, 1], x[:8, 2] = 1e4, 1e10 / 3, 1e3
    function = partial(jax_mkl.batch_norm, data_format="NCW" if first else "NWC")
    _, mean, var = run(function, x.T if first else x)
    np.testing.assert_allclose(mean, wide(x).mean(0), rtol=1e-4)
    np.testing.assert_allclose(var, wide(x).var(0), rtol=1e-4, atol=1e-9)


@pytest.mark.kernel
@pytest.mark.parametrize(("channels", "rows"), [(3, 5), (17, 2000)])
def test_nan_and_infinity_poison_their_own_channel(backend, channels, rows):
    x = normal(0, (rows, channels))
    x[-1, -1], x[0, 0] = NAN, INF
    y, mean, var = run(partial(jax_mkl.batch_norm, activation="relu6"), x)
    assert np.isnan(np.asarray(y)[:, [0, -1]]).all()
    assert np.isfinite(np.asarray(y)[:, 1:-1]).all()
    np.testing.assert_array_equal(np.asarray([mean, var])[:, [0, -1]], [[INF, NAN], [NAN, NAN]])


@pytest.mark.kernel
@pytest.mark.parametrize(
    "name", [name for name in oracle.ACTIVATIONS if not isinstance(name, tuple)]
)
def test_activations_are_those_of_jax_nn(onednn, name):
    special = [NAN, INF, -INF, 1e15, -1e15, 100, -100, 0, 3, -3, 6, 1e-20, -1e-5]
    x = np.float32([*special, *np.linspace(-10, 10, 200)])[:, None]

    def ours(x):
        return jax_mkl.batch_norm(x, mean=0.0, var=1.0, epsilon=0, activation=name)[0]

    y, (dx,) = run(with_gradients(ours), np.ones_like(x), x)
    exact_gelu = partial(jax.nn.gelu, approximate=False)
    stock = exact_gelu if name == "exact_gelu" else getattr(jax.nn, name or "identity")
    want_y, (want_dx,) = jax.jit(with_gradients(stock))(np.ones_like(x), x)
    np.testing.assert_allclose(y, want_y, rtol=2e-6, atol=2e-6)
    np.testing.assert_allclose(y[11:13], want_y[11:13], rtol=2e-6)
    np.testing.assert_allclose(dx, want_dx, atol=1e-5)


@pytest.mark.kernel
def test_exact_gelu_keeps_its_relative_accuracy_in_the_tails(native):
    x = np.linspace(-12.5, 12.5, 5001, dtype=np.float32)[:, None]

    def ours(x):
        return jax_mkl.batch_norm(x, mean=0.0, var=1.0, epsilon=0, activation="exact_gelu")[0]

    y, (dx,) = run(with_gradients(ours), np.ones_like(x), x)
    z = oracle.wide(x)
    cumulative = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2
    slope = z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    # The rounding of x * x is magnified by the exponential.
    tolerance = 6e-7 + 4e-8 * z * z
    assert (abs(y - z * cumulative) <= tolerance * abs(z * cumulative)).all()
    assert (abs(dx - cumulative - slope) <= tolerance * (cumulative + abs(slope))).all()


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
@pytest.mark.parametrize("moving", ["x", "scale", "bias", "mean", "residual"])
def test_a_frozen_batch_norm_has_the_tangent_of_lax_at_infinity(moving, activation):
    x = np.float32([[INF, -INF, 3]])
    point = {"x": x, "residual": np.ones_like(x)}
    point |= {name: np.full(3, 2, np.float32) for name in ("scale", "bias", "mean")}

    def ours(**arrays):
        return jax_mkl.batch_norm(**arrays, var=4.0, epsilon=0, activation=activation)[0]

    def stock(x, scale, bias, mean, residual):
        return getattr(jax.nn, activation or "identity")((x - mean) / 2 * scale + bias + residual)

    def tangent(op):
        start = point[moving]
        return jax.jvp(lambda a: op(**point | {moving: a}), [start], [np.ones_like(start)])[1]

    np.testing.assert_allclose(tangent(ours), tangent(stock), rtol=1e-6)


def test_a_half_output_that_rounds_to_a_bound_keeps_its_gradient(backend):
    def function(residual):
        x = jnp.full((1, 1), 6, jnp.bfloat16)
        return jax_mkl.batch_norm(
            x, mean=0, var=1, epsilon=0, residual=residual, activation="relu6"
        )[0]

    one = np.ones((1, 1), jnp.bfloat16)
    y, (gradient,) = run(with_gradients(function), one, -one / 256)
    assert (y.item(), gradient.item()) == (6, 1)


@pytest.mark.kernel
@pytest.mark.parametrize("length", [3, 35])
def test_softmax_of_rows_that_are_not_finite(backend, length):
    x = np.zeros((400, length), np.float32)
    x[0, 1], x[1, -1], x[2], x[3, 1:], x[4], x[5, 1:] = NAN, INF, -INF, -INF, -3e38, -200
    want = np.full(x.shape, 1 / length)
    want[:3], want[[3, 5]] = NAN, np.eye(1, length)
    np.testing.assert_allclose(run(jax_mkl.softmax, x), want, rtol=1e-6)


def test_softmax_over_the_only_axis_that_is_not_one(backend):
    y = run(partial(jax_mkl.softmax, axis=0), np.log(np.float32([1, 2, 5])).reshape(3, 1, 1))
    assert_close(y, np.reshape([1 / 8, 2 / 8, 5 / 8], (3, 1, 1)))


def test_nan_stays_in_its_row_or_group(backend):
    x = normal(0, (3, 4, 18))
    x[1, 2, 17] = NAN
    ops = [jax_mkl.layer_norm, jax_mkl.rms_norm, partial(jax_mkl.group_norm, num_groups=2)]
    results = run(lambda x: [op(x) for op in ops], x)
    for y, poisoned in zip(results, [np.s_[1, 2], np.s_[1, 2], np.s_[1, :, 9:]], strict=True):
        want = np.zeros(x.shape, bool)
        want[poisoned] = True
        np.testing.assert_array_equal(np.isnan(y), want)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_arrays(onednn, shape):
    def function(x, scale):
        y, mean, _ = jax_mkl.batch_norm(x, scale, activation="relu")
        y += jax_mkl.group_norm(x, 2, scale) + jax_mkl.layer_norm(x, scale) + jax_mkl.softmax(x)
        return y.sum(), (y, mean)

    gradient = jax.jit(jax.grad(function, (0, 1), has_aux=True))
    (dx, dscale), (y, mean) = gradient(jnp.zeros(shape), jnp.ones(shape[-1]))
    assert y.shape == dx.shape == shape
    np.testing.assert_array_equal(mean, np.full(shape[-1], NAN))
    np.testing.assert_array_equal(dscale, np.zeros(shape[-1]))


def test_a_channel_may_have_more_elements_than_int32_counts():
    x = jax.ShapeDtypeStruct((2**16, 2**16, 1), np.float32)
    assert jax.eval_shape(jax.grad(lambda x: jax_mkl.batch_norm(x)[0].sum()), x).shape == x.shape
