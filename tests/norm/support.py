"""Data for the norms' tests, and how their results are compared."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.sweep.oracles.norm import wide

# As a fraction of the largest magnitude in a result.
TOLERANCES = {"float64": 1e-8, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def normal(seed, shape, dtype="float32", mean=0.0, spread=1.0):
    values = np.random.default_rng(seed).standard_normal(shape) * spread + mean
    return np.asarray(values).astype(jnp.dtype(dtype))


def assert_close(actual, expected, dtype="float32", floor=1.0):
    """NaN and infinities must be in the same places."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = wide(got), wide(want)
        assert got.shape == want.shape
        size = np.abs(want[np.isfinite(want)]).max(initial=floor)
        np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCES[dtype] * size)


def with_gradients(function):
    def both(cotangents, *args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(cotangents)

    return both
