"""The recurrent layers of the libraries, against themselves without the rewrite."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from tests.libraries import library
from tests.rewrite.comparing import assert_close, enabled, normal
from tests.rewrite.loops.support import (
    BATCH,
    FEATURES,
    STEPS,
    UNITS,
    compiled,
    drawn,
    layers_in,
    products_in_loops,
    same_as_stock,
    same_values,
)
from tests.support import targets_in

nn, nnx, eqx, hk, keras = map(library, ["flax.linen", "flax.nnx", "equinox", "haiku", "keras"])

X = normal(BATCH, STEPS, FEATURES)
LENGTHS = np.array([0, 1, STEPS])


def parameters(model, x=X):
    return drawn(jax.eval_shape(model.init, jax.random.key(0), x))


def test_linen_stacked_and_bidirectional_with_lengths():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            pair = nn.RNN(nn.OptimizedLSTMCell(UNITS)), nn.RNN(nn.GRUCell(UNITS))
            first, x = nn.Bidirectional(*pair, return_carry=True)(x, seq_lengths=LENGTHS)
            top = nn.RNN(nn.LSTMCell(UNITS), reverse=True, return_carry=True)
            return first, top(x, seq_lengths=LENGTHS)

    assert layers_in(same_as_stock(Stack().apply, parameters(Stack()), X)) == 3


def test_steps_with_a_loss_on_the_last_state_and_donated_weights():
    model = nn.RNN(nn.OptimizedLSTMCell(UNITS), return_carry=True)

    def train():
        def step(w):
            changes = jax.grad(lambda w: jnp.sin(model.apply(w, X)[0][1]).sum())(w)
            return jax.tree.map(jnp.subtract, w, changes)

        w = parameters(model)
        program = jax.jit(step, donate_argnums=0).lower(w).compile()
        return program(program(w)), layers_in(program)

    expected, _ = train()
    with enabled():
        actual, count = train()
    assert count == 1
    assert_close(actual, expected)


def test_linen_in_mixed_precision():
    model = nn.RNN(nn.MGUCell(UNITS, dtype=jnp.bfloat16))  # A GRU whose two gates are one.
    assert layers_in(same_as_stock(model.apply, parameters(model), X, tolerance=0.04)) == 1


def test_nnx():
    def build():
        rngs = nnx.Rngs(0)
        cells = nnx.LSTMCell, nnx.GRUCell
        pair = nnx.Bidirectional(*(nnx.RNN(cell(FEATURES, UNITS, rngs=rngs)) for cell in cells))
        return nnx.Sequential(pair, nnx.RNN(nnx.OptimizedLSTMCell(2 * UNITS, UNITS, rngs=rngs)))

    def apply(w, x):
        model = build()
        nnx.update(model, w)
        return model(x)

    w = drawn(jax.eval_shape(lambda: nnx.state(build(), nnx.Param)))
    assert targets_in(same_values(apply, w, X)).count("recurrence") == 3


def test_equinox_with_two_cells_in_a_scan_that_is_mapped():
    def build(key):
        return eqx.nn.LSTMCell(FEATURES, UNITS, key=key), eqx.nn.GRUCell(UNITS, UNITS, key=key)

    def apply(cells, x):
        def step(state, x):
            below = cells[0](x, state[0])
            above = cells[1](below[0], state[1])
            return (below, above), above

        zeros = jnp.zeros(UNITS)
        return jax.vmap(lambda x: lax.scan(step, ((zeros, zeros), zeros), x))(x)

    cells = drawn(jax.eval_shape(build, jax.random.key(0)))
    assert layers_in(same_as_stock(apply, cells, X)) == 2


def unrolled(core):
    def apply(x):
        cell = core()
        return hk.dynamic_unroll(cell, x, cell.initial_state(BATCH), time_major=False)

    return hk.without_apply_rng(hk.transform(apply))


def test_haiku_lstms_with_joined_inputs_and_a_forget_bias():
    model = unrolled(lambda: hk.DeepRNN([hk.LSTM(UNITS), jax.nn.relu, hk.LSTM(UNITS)]))
    assert targets_in(same_values(model.apply, parameters(model), X)).count("recurrence") == 2


def test_haikus_gru_is_another_function():
    model = unrolled(lambda: hk.GRU(64))
    w = parameters(model)
    assert "recurrence" not in targets_in(same_values(model.apply, w, X))
    # The hidden state's two products stay, and so do their gradients by that state.
    assert products_in_loops(jax.grad(lambda w: model.apply(w, X)[0].sum()), w) == [2, 2]


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_keras_with_masks():
    options = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    options |= {"return_sequences": True}
    x = keras.Input((STEPS, FEATURES))
    y = keras.layers.Bidirectional(keras.layers.GRU(UNITS, **options))(keras.layers.Masking()(x))
    last = keras.layers.LSTM(UNITS, return_state=True, go_backwards=True, **options)
    model = keras.Model(x, last(y))
    others = [variable.value for variable in model.non_trainable_variables]
    mask = np.array([[0, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0], [1, 1, 1, 1, 1, 1]], np.float32)

    def apply(w, x):
        return model.stateless_call(w, others, x * mask[..., None])[0]

    w = drawn([variable.value for variable in model.trainable_variables])
    assert layers_in(same_as_stock(apply, w, X)) == 3


def test_a_batch_that_comes_first_is_not_transposed():
    model = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(UNITS)), nn.RNN(nn.GRUCell(UNITS)))
    gradient = jax.grad(lambda w, x: jnp.sin(jax_mkl.accelerate(model.apply)(w, x)).sum())
    program = compiled(gradient, parameters(model), X)
    assert layers_in(program) == 2
    assert f"[{STEPS},{BATCH}," not in program.as_text()
    assert " reverse(" not in program.as_text()


def test_no_mask_outlives_its_array():
    """Keras files a mask under its array's address, where a later array would find it."""
    state = library("keras.src.backend.common.global_state")
    before = set(state.get_global_attribute("_keras_mask_dict") or ())
    jax_mkl.accelerate(lambda x: keras.layers.Masking()(x))(jnp.array(X))
    gc.collect()
    assert set(state.get_global_attribute("_keras_mask_dict") or ()) <= before
