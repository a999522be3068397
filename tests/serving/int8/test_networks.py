"""Whole models in int8, against stock JAX."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from tests.serving.int8.support import distance, in_int8, layers, rows
from tests.serving.support import conv, counting_new_bytes, drawn, images
from tests.support import custom_calls

W = [drawn(3, 3, 32, 32, seed=seed) for seed in range(4)]
DEPTHWISE, GROUPED, HEAD = drawn(3, 3, 1, 32), drawn(3, 3, 4, 32), drawn(64, 16)
BIAS = drawn(32) / 4
WINDOW = (1, 2, 2, 1), (1, 2, 2, 1), "VALID"


def network(x):
    """With a max pool, a residual, a sum, a concatenation, an average pool and a mean."""
    relu = jax.nn.relu
    x = lax.reduce_window(relu(conv(x, W[0]) + BIAS), -np.inf, lax.max, *WINDOW)
    x = relu(x + conv(relu(conv(x, W[1])), W[2]))
    side = jax.nn.relu6(conv(x, DEPTHWISE, feature_group_count=32))
    side = relu(side + jax.nn.silu(conv(x, GROUPED, feature_group_count=8)))
    side = lax.reduce_window(side, 0.0, lax.add, *WINDOW) / 4
    x = jnp.concatenate([conv(side, W[3]), x[:, ::2, ::2]], -1)
    return x.mean((1, 2)) @ HEAD


stock = jax.jit(network)


@cache
def frozen_network(calibrates):
    data = ((images(*size, seed=1),) for size in [(8, 8), (0, 8), (1, 12)]) if calibrates else None
    return in_int8(network, images(2), calibration=data)


@pytest.mark.parametrize("calibrates", [False, True])
def test_network_is_close_and_all_of_its_layers_are_in_int8(calibrates):
    frozen, x = frozen_network(calibrates), images(2, seed=2)
    assert 1e-3 < distance(frozen(x), stock(x)) < 0.03
    assert [row.dtype for row in layers(frozen)] == [np.int8] * 7
    assert all(1e-4 < row.error < 0.02 and not row.why_float for row in layers(frozen))


def test_calibrated_results_stay_in_bytes():
    frozen = frozen_network(True)
    ops = [(row.op, row.output.dtype.name) for row in frozen.explain()]
    assert ops[-2:] == [("avg_pool", "float32"), ("dense", "float32")]
    assert {dtype for _, dtype in ops[:-2]} == {"uint8"}
    assert {op for op, _ in ops[:-2]} == {"conv", "max_pool", "add", "avg_pool"}
    assert set(custom_calls(frozen, images(2))) == {"quantized_conv", "max_pool"}


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_spoils_its_own_example_and_no_other(calibrates, value):
    frozen, x = frozen_network(calibrates), images(2)
    before, x[1, 3, 3, 3] = np.asarray(frozen(x.copy())), value
    np.testing.assert_array_equal(frozen(x)[0], before[0])
    assert np.isnan(frozen(x)[1]).all()


def test_ranges_are_found_for_each_example_alone():
    frozen, x = frozen_network(False), images(2) * np.float32([1, 1e4]).reshape(2, 1, 1, 1)
    assert max(map(distance, frozen(x), stock(x))) < 0.03


def test_another_shape_shares_the_weights_and_the_codings():
    frozen, x = frozen_network(True), images(2)
    expected = np.asarray(frozen(x))
    with counting_new_bytes() as count:
        alone = np.asarray(frozen(x[:1]))
        assert count() < W[0].size
    np.testing.assert_allclose(alone, expected[:1], atol=1e-5)


def test_a_shape_that_uses_weights_less_often_takes_no_other_uses_range():
    def model(x):
        return sum(conv(image[None], W[0]) for image in x)

    x = images(2) * np.float32([1e-2, 1]).reshape(2, 1, 1, 1)
    frozen = in_int8(model, x, calibration=[(x,)])
    assert distance(frozen(x[1:]), conv(x[1:], W[0])) < 0.03


def test_a_relu_that_the_data_never_opened_gives_no_range():
    def model(x):
        return conv(jax.nn.relu(conv(x, np.abs(W[0]))[:, ::2]), W[1])

    x = np.abs(images(1))
    frozen = in_int8(model, x, calibration=[(-x,)])
    assert [row.output.dtype for row in layers(frozen)] == [np.float32] * 2


def test_only_bytes_are_held():
    first, second, x = drawn(256, 512), drawn(512, 256), rows(2, 256)
    with counting_new_bytes() as count:
        frozen = in_int8(lambda x: jax.nn.relu(x @ first * 2) @ second, x, calibration=[(x,)])
        assert first.size + second.size <= count() < 1.1 * (first.size + second.size)
    assert distance(frozen(x), np.maximum(x @ first * 2, 0) @ second) < 0.03


def test_channels_first_model_in_bfloat16_with_a_free_batch(tmp_path):
    first, second = (w.transpose(3, 2, 0, 1).astype(jnp.bfloat16) for w in W[:2])

    def model(x):
        y = jnp.pad(jax.nn.relu(lax.conv(x, first, (1, 1), "SAME")), [(0, 0)] * 2 + [(0, 1)] * 2)
        return lax.conv(jnp.flip(y, 2), second, (1, 1), "VALID")

    x = images(3, 16).transpose(0, 3, 1, 2).astype(jnp.bfloat16)
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 32, 16, 16"), x.dtype)
    frozen = in_int8(model, free, calibration=[(x,)])
    assert [row.output.dtype for row in layers(frozen)] == [np.uint8, np.float32]
    frozen.save(tmp_path / "model")
    loaded, expected = jax_mkl.load(tmp_path / "model"), jax.jit(model)(x)
    assert [row.error for row in layers(loaded)] == [row.error for row in layers(frozen)]
    x[1, 0, 0, 0] = np.nan
    found = np.asarray(loaded(x))
    assert distance(found[::2], expected[::2]) < 0.03
    assert np.isnan(found[1]).all()


def test_bytes_do_not_cross_an_op_that_mixes_the_examples():
    def model(x):
        return conv(conv(x, W[0])[::-1], W[1])

    frozen, x = in_int8(model, images(2), calibration=[(images(2),)]), images(2)
    x[0] = np.nan
    assert np.isnan(frozen(x)).any((1, 2, 3)).tolist() == [False, True]


def test_layers_in_loops_and_branches():
    step, other = drawn(64, 64), drawn(64, 64, seed=1)

    def model(x):
        x, _ = lax.scan(lambda x, _: (jnp.sin(3 * x @ step), None), x @ step, length=2)
        return lax.cond(x[0, 0] > 9, lambda: x, lambda: x @ other)

    frozen, x = in_int8(model, rows(4), calibration=[(rows(4),)]), rows(4, seed=1)
    assert 1e-3 < distance(frozen(x), jax.jit(model)(x)) < 0.1
    assert [row.dtype for row in layers(frozen)] == [np.int8] * 3
    assert [row.error is None for row in layers(frozen)] == [False, True, True]


def test_calibration_moves_outlying_channels_into_the_weights():
    sizes = np.where(np.arange(64) == 5, np.float32(200), 1)
    w, (x, data) = drawn(64, 64) / sizes[:, None], rows(64).reshape(2, 2, 16, 64) * sizes
    plain, evened = (in_int8(lambda x: x @ w, x, calibration=c) for c in (None, [(data,)]))
    assert distance(evened(x), x @ w) < 0.025 < 0.1 < distance(plain(x), x @ w)


def test_calibration_corrects_the_bias_for_the_weights_errors():
    w, x = drawn(64, 64), 1 + rows(4) / 1000
    plain, corrected = (in_int8(lambda x: x @ w, x, calibration=c) for c in (None, [(x,)]))
    x = np.ones_like(x)
    assert distance(corrected(x), x @ w) < 1e-4 < distance(plain(x), x @ w)


def test_dead_channels_and_constant_activations():
    dead, x = W[0] * (np.arange(32) % 2).astype(np.float32), images(2)

    def model(x):
        return conv(conv(jax.nn.relu(conv(x, dead)), W[1]) + conv(x, 0 * W[2]), W[3]) + BIAS

    frozen = in_int8(model, x, calibration=[(0 * x,)])
    np.testing.assert_array_equal(frozen(0 * x), np.broadcast_to(BIAS, x.shape))
    # Zeros give no range, so nothing is clipped to it.
    assert distance(frozen(x), jax.jit(model)(x)) < 0.03


@pytest.mark.parametrize("w", [GROUPED, DEPTHWISE], ids=["thin groups", "depthwise"])
def test_a_shape_that_reads_the_weights_otherwise_gets_them_back_rounded(w):
    w = np.tile(w, 16).transpose(3, 2, 0, 1)
    count, inputs = len(w) // w.shape[1], len(w)

    def model(x):
        if len(x) == 1:
            return x.sum() + w
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=count)

    x = images(2, 4, inputs).transpose(0, 3, 1, 2).copy()
    x[:, 0] *= 1e4  # So that the weights are divided by factors too.
    frozen = in_int8(model, x, calibration=[(x,)])
    assert 1e-4 < distance(frozen(np.zeros(1, np.float32)), w) < 0.01
