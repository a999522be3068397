import jax.numpy as jnp
import numpy as np

import jax_mkl


def in_int8(model, *args, **options):
    """Under a forced backend, no machine leaves a small layer in floats for its speed."""
    with jax_mkl.backend("native"):
        return jax_mkl.freeze(model, *args, dtype=jnp.int8, **options)


def distance(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def layers(frozen, *args):
    return [row for row in frozen.explain(*args) if row.layer is not None]


def rows(count, width=64, seed=0):
    return np.random.default_rng([seed, count]).standard_normal((count, width), np.float32)
