"""Small layers, and the same layers as a user would write them in stock JAX."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_mkl

GATES = {"lstm": 4, "gru": 3}
FEATURES, HIDDEN, STEPS = 3, 5, 4


def sample(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def weights(op, *leading):
    width = GATES[op] * HIDDEN
    shapes = [(FEATURES, width), (HIDDEN, width), *[(width,)] * (1 + (op == "gru"))]
    return [sample(*leading, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def examples(*batch):
    """`x`, the first state and the lengths."""
    lengths = np.resize(np.int32([STEPS, 1, 0, 3, 2]), batch)
    return sample(*batch, STEPS, FEATURES), sample(*batch, HIDDEN), lengths


def ours(weights, x, h, lengths):
    """An LSTM, whose cell state starts as `-h`, or with two biases a GRU. It runs in reverse."""
    op, state = (jax_mkl.lstm, (h, -h)) if len(weights) == 3 else (jax_mkl.gru, h)
    return jax.tree.leaves(op(x, *weights, state, lengths=lengths, reverse=True))


def stock(weights, x, h, lengths):
    sigmoid, (w_input, w_hidden, *biases) = jax.nn.sigmoid, weights

    def lstm(x, h, c):
        i, f, g, o = jnp.split(x @ w_input + h @ w_hidden + biases[0], 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        return sigmoid(o) * jnp.tanh(c), c

    def gru(x, h):
        xr, xz, xn = jnp.split(x @ w_input + biases[0], 3, -1)
        hr, hz, hn = jnp.split(h @ w_hidden + biases[1], 3, -1)
        z = sigmoid(xz + hz)
        return ((1 - z) * jnp.tanh(xn + sigmoid(xr + hr) * hn) + z * h,)

    cell, first = (lstm, [h, -h]) if len(biases) == 1 else (gru, [h])

    def step(state, inputs):
        live, new = (inputs[0] < lengths)[..., None], cell(inputs[1], *state)
        kept = [jnp.where(live, *pair) for pair in zip(new, state, strict=True)]
        return kept, jnp.where(live, new[0], 0)

    steps = jnp.arange(STEPS), jnp.moveaxis(x, -2, 0)
    last, y = jax.lax.scan(step, first, steps, reverse=True)
    return [jnp.moveaxis(y, 0, -2), *last]


def loss(layer):
    return lambda *arguments: sum(jnp.sin(result).sum() for result in layer(*arguments))


def gradients(layer):
    return jax.value_and_grad(loss(layer), (0, 1, 2))


def assert_close(found, expected, tolerance=2e-5):
    for actual, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(actual) == np.shape(wanted)
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, equal_nan=False)
