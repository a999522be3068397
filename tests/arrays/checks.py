"""Inputs, and what NumPy makes of them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl

FLOATS = [np.float32, jnp.bfloat16, np.float16, np.float64]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [np.dtype(dtype) for dtype in (*FLOATS, *INTEGERS)]
EVERY_DTYPE = [*DTYPES, *map(np.dtype, (bool, jnp.float8_e5m2, jnp.int4))]

each_route = pytest.mark.parametrize("backend", ["onednn", "xla"], indirect=True)


def sample(shape, dtype=np.float32, seed=0):
    """Integers use all of their bits. Floats are small whole numbers, with many ties."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype) in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.integers(0 if dtype == np.dtype(bool) else -7, 8, shape)).astype(dtype)


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype not in INTEGERS:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    actual, expected = (np.asarray(a).astype(np.float64) for a in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def transposed(x, source, target):
    return x.transpose([source.index(letter) for letter in target])


def blocked(x, plain="NHWC", block=16):
    """What `reorder` must give, made by NumPy."""
    axes = "".join(letter for letter in "DHW" if letter in plain)
    x = transposed(x, plain, f"NC{axes}")
    batch, channels, *spatial = x.shape
    blocks = -(-channels // block)
    padded = np.zeros((batch, blocks * block, *spatial), x.dtype)
    padded[:, :channels] = x
    fields = {"layout": f"nC{axes.lower()}{block}c", "plain": plain, "channels": channels}
    text = json.dumps({"version": 1, "kind": "channel_blocks", **fields, "spatial": spatial})
    return jax_mkl.Blocked(np.moveaxis(padded.reshape(batch, blocks, block, *spatial), 2, -1), text)


def assert_blocked(actual, expected, plain="NHWC", block=16, compare=assert_same):
    """The padding is compared too."""
    wanted = blocked(np.asarray(expected), plain, block)
    assert (actual.format, actual.shape) == (wanted.format, expected.shape)
    compare(actual.data, wanted.data)


def dirty(x):
    """A Blocked with ones in its padding, which must never show."""
    fields = json.loads(x.format)
    ones = np.ones(x.shape, x.dtype)
    real = blocked(ones, fields["plain"], x.data.shape[-1]).data != 0
    return jax_mkl.Blocked(np.where(real, x.data, np.ones((), x.dtype)), x.format)


def with_vjp(function):
    def both(dy, *inputs):
        y, pullback = jax.vjp(function, *inputs)
        return y, *pullback(dy)

    return both
