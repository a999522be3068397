"""Small stock models, and what a frozen one runs and holds."""

import gc
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support import custom_calls


def drawn(*shape, seed=0):
    """As weights, they keep a layer's result about as large as its input."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return values / np.float32(np.sqrt(np.prod(shape[:-1]))) if len(shape) in (2, 4) else values


def images(batch, size=8, channels=32, seed=0):
    shape = (batch, size, size, channels)
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def free(shape, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), dtype)


def conv(x, w, **options):
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layouts, **options)


def block_weights(seed=0):
    return {
        "conv": drawn(3, 3, 32, 32, seed=seed),
        "mean": drawn(32, seed=seed),
        "variance": drawn(32, seed=seed + 1) ** 2 + 0.5,
        "head": drawn(32, 256, seed=seed),
    }


def block(w, x):
    """A convolution with a batch norm and a residual, then a dense layer."""
    y = (conv(x, w["conv"]) - w["mean"]) * lax.rsqrt(w["variance"] + 1e-5)
    return jnp.mean(jax.nn.relu(y + x), (1, 2)) @ w["head"]


def assert_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, stock in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
        ours, stock = np.asarray(ours, np.float64), np.asarray(stock, np.float64)
        np.testing.assert_allclose(ours, stock, 0, tolerance * np.abs(stock).max(initial=0))


def packed_layers(frozen, *args):
    return custom_calls(frozen, *args).count("packed_conv")


@contextmanager
def counting_new_bytes():
    """Gives a function for the size of the arrays that were made inside and are still alive."""
    before = jax.live_arrays()
    known = set(map(id, before))

    def count():
        gc.collect()
        new = {a.unsafe_buffer_pointer(): a.nbytes for a in jax.live_arrays() if id(a) not in known}
        return sum(new.values())

    yield count
