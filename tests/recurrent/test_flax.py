"""Stacked, bidirectional layers with lengths, against Flax's."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_mkl
from tests.libraries import library
from tests.recurrent.support import FEATURES, HIDDEN, STEPS, assert_close, sample
from tests.support import run

LENGTHS = np.array([0, 1, STEPS])


def parameters(op, features, seed):
    """Of Flax's cell, which has a dense layer for each gate and side."""
    gates, biased = ("ifgo", "hi hf hg ho") if op == "lstm" else ("rzn", "ir iz in hn")
    tree = {}
    for index, name in enumerate([side + gate for side in "ih" for gate in gates], 10 * seed):
        tree[name] = {"kernel": sample(features if name[0] == "i" else HIDDEN, HIDDEN, seed=index)}
        if name in biased.split():
            tree[name]["bias"] = sample(HIDDEN, seed=index)
    return tree


def our_layer(op, tree, x, reverse):
    def joined(side, name):
        layers = [tree[side + gate] for gate in ("ifgo" if op == "lstm" else "rzn")]
        return jnp.concatenate([layer.get(name, jnp.zeros(HIDDEN)) for layer in layers], -1)

    biases = [joined(side, "bias") for side in ("h" if op == "lstm" else "ih")]
    matrices = joined("i", "kernel"), joined("h", "kernel")
    y, state = getattr(jax_mkl, op)(x, *matrices, *biases, lengths=LENGTHS, reverse=reverse)
    return y, jax.tree.leaves(state)


def flax_layer(op, tree, x, reverse):
    nn = library("flax.linen")
    cell = (nn.OptimizedLSTMCell if op == "lstm" else nn.GRUCell)(HIDDEN)
    layer = nn.RNN(cell, return_carry=True, reverse=reverse, keep_order=True)
    state, y = layer.apply({"params": {"cell": tree}}, x, seq_lengths=LENGTHS)
    # Flax leaves outputs past a length as they come, and wraps around for a length of 0.
    y = jnp.where((np.arange(STEPS) < LENGTHS[:, None])[..., None], y, 0)
    return y, [jnp.where(LENGTHS[:, None] > 0, part, 0) for part in jax.tree.leaves(state)[::-1]]


def test_a_loss_on_the_last_state_alone(native):
    ops = "lstm", "gru", "lstm"

    def model(layer):
        def loss(trees, x):
            ahead, _ = layer(ops[0], trees[0], x, reverse=False)
            back, _ = layer(ops[1], trees[1], x, reverse=True)
            y, (h, c) = layer(ops[2], trees[2], jnp.concatenate([ahead, back], -1), reverse=True)
            return (jnp.sin(h) + c**2).sum(), (y, h, c)

        return jax.value_and_grad(loss, (0, 1), has_aux=True)

    trees = list(map(parameters, ops, (FEATURES, FEATURES, 2 * HIDDEN), range(3)))
    x = sample(len(LENGTHS), STEPS, FEATURES)
    assert_close(run(model(our_layer), trees, x), jax.jit(model(flax_layer))(trees, x))
