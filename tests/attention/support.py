import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def sequences(batch=(2,), queries=20, keys=24, heads=4, key_heads=2, size=8):
    """A query, a key and a value."""
    shapes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [normal(seed, *batch, *shape, size) for seed, shape in enumerate(shapes)]


def with_gradients(function):
    def both(*arrays):
        result, pullback = jax.vjp(function, *arrays)
        cotangent = jnp.sin(jnp.arange(result.shape[-1]) + jnp.arange(result.shape[-3])[:, None])
        return result, *pullback(jnp.ones_like(result) * cotangent[:, None].astype(result.dtype))

    return both


def assert_close(actual, expected, tolerance=2e-5):
    """Each array to within a part of its largest finite value, with NaN in the same places."""
    for found, right in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        found, right = np.asarray(found, np.float64), np.asarray(right, np.float64)
        size = np.abs(right[np.isfinite(right)]).max(initial=1)
        np.testing.assert_allclose(found, right, rtol=0, atol=tolerance * size, strict=True)
