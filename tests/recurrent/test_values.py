"""Values and first gradients, against NumPy in float64."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mkl
from jax_mkl.core.backend import using
from jax_mkl.ops.recurrent.projected import recur, route_of
from jax_mkl.ops.recurrent.recurrence import Cell
from jax_mkl.sweep.oracles import recurrent as oracle
from jax_mkl.sweep.recurrent import SHARINGS, Layer
from tests.recurrent.support import GATES, assert_close, examples, ours, sample, weights
from tests.support import run, targets_in


def check(layer, backend=None):
    """Also with infinities in one example, which must reach no other."""
    random = np.random.default_rng(0)
    experiment = layer.experiment(random)
    with using(backend or experiment.backends[0]):
        compiled = jax.jit(experiment.function).lower(*experiment.operands).compile()
    assert ({"recurrence", "recurrence_backward"} <= set(targets_in(compiled))) == (not backend)
    for operands, infected in filter(
        None, [(experiment.operands, None), experiment.with_infinity(random)]
    ):
        results = jax.tree.map(np.asarray, compiled(*operands))
        assert list(experiment.faults(results, infected)) == []


@pytest.mark.kernel
@pytest.mark.parametrize(
    "layer",
    [
        # One and two rows have tiles of their own, and 600 units are several blocks each way.
        Layer("lstm", "float32", 1, 5, 3, 600, sharing="by units"),
        Layer("gru", "float32", 2, 4, 3, 75, reverse=True, sharing="by units"),
        Layer("gru", "bfloat16", 9, 6, 3, 33, ragged=True, sharing="by units"),
        Layer("lstm", "bfloat16", 7, 6, 3, 17, ragged=True, reverse=True, sharing="by examples"),
        # More groups of examples than threads.
        Layer("lstm", "float16", 500, 3, 2, 3, ragged=True, sharing="by examples"),
    ],
    ids=repr,
)
def test_kernels(layer):
    check(layer)


@settings(max_examples=settings().max_examples // 6)
@given(
    st.builds(
        Layer,
        op=st.sampled_from(list(GATES)),
        dtype=st.sampled_from(["float32", "bfloat16"]),
        batch=st.integers(1, 20),
        steps=st.integers(1, 9),
        features=st.integers(1, 5),
        hidden=st.integers(1, 70),
        ragged=st.booleans(),
        reverse=st.booleans(),
        sharing=st.sampled_from(list(SHARINGS)),
    )
)
def test_any_layer(layer):
    check(layer)


@pytest.mark.parametrize(("op", "dtype"), [("lstm", "bfloat16"), ("gru", "float64")])
def test_formulas(op, dtype):
    with jax.enable_x64(dtype == "float64"):
        layer = Layer(op, dtype, 6, 5, 3, 7, ragged=True, reverse=op == "gru")
        check(layer, "auto" if dtype == "float64" else "xla")


def test_each_way_of_sharing_is_the_one_asked_for():
    projected = jax.ShapeDtypeStruct((2, 5, 3 * 75), np.float32)
    for sharing in ("by units", "by examples"):
        kernel = route_of(Cell.GRU, projected, backend=SHARINGS[sharing]).kernel
        assert kernel.endswith("by units") == (sharing == "by units")


@pytest.mark.parametrize(
    ("shape", "reason"), [((8, 2, 256), "steps"), ((8, 50, 16), "units"), ((8, 50, 256), None)]
)
def test_what_auto_leaves_to_xla(shape, reason):
    route = route_of(Cell.LSTM, jax.ShapeDtypeStruct(shape, np.float32), backend="auto")
    assert reason in route.reason if reason else route.owner == "native"


@pytest.mark.parametrize(
    ("backend", "cell", "holds"),
    [
        pytest.param("native", Cell.LSTM, True, marks=pytest.mark.kernel),
        ("native", Cell.LSTM, False),
        ("native", Cell.GRU, True),
        ("xla", Cell.LSTM, True),
    ],
    indirect=["backend"],
)
def test_time_major_with_any_mask_and_every_cell_state(backend, cell, holds):
    hidden, batch, steps, is_lstm = 9, 6, 5, cell is Cell.LSTM
    width, mask = cell.gates * hidden, sample(batch, steps) > -0.3
    x, w, bias = sample(batch, steps, width), sample(hidden, width), sample(width)
    x[~mask] = np.nan
    state, dstate = sample(2, cell.states, batch, hidden)
    dhistory = sample(cell.states, batch, steps, hidden)
    solved = oracle.Layer(x, [np.eye(width), w, np.zeros(width), bias], state, mask, reverse=holds)
    shown = mask[..., None] | holds
    dx, _, dw, _, dbias, *dfirst = solved.gradients(dhistory * shown, dstate)

    def time_major(sequence):
        return jnp.moveaxis(sequence.reshape(2, 3, *sequence.shape[1:]), 2, 0)

    def layer(x, w, bias, state):
        options = {"reverse": holds, "holds": holds, "cell_states": is_lstm, "time_major": True}
        state = list(state.reshape(-1, 2, 3, hidden))
        y, last, cells = recur(
            cell, time_major(x), w, bias, state, mask=time_major(mask), **options
        )
        history = jnp.moveaxis(jnp.stack([y, cells][: cell.states]), 1, 3)
        return history.reshape(dhistory.shape), jnp.stack(last).reshape(dstate.shape)

    def both(*operands):
        outputs, pullback = jax.vjp(layer, *operands)
        return outputs, pullback((dhistory, dstate))

    expected = solved.history * shown, np.stack(solved.state), dx, dw, dbias, np.stack(dfirst)
    assert_close(run(both, x, w, bias, state), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("op", GATES)
def test_gates_saturate_and_nan_spreads_only_forward_in_its_example(op, native):
    x, h, _ = examples(3)
    x[0] *= 1e30
    x[1, 2, 0] = np.nan
    y, *_ = run(partial(ours, lengths=None), weights(op), x, h)
    parameters = [*weights(op), np.zeros(1)][:4]
    state, mask = [h, -h][: GATES[op] - 2], np.ones(x.shape[:2], bool)
    expected = oracle.Layer(x, parameters, state, mask, reverse=True).y
    assert np.isnan(expected).any(-1).tolist() == [[False] * 4, [True] * 3 + [False], [False] * 4]
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["native", "xla"], indirect=True)
def test_empty_axes(backend):
    def gradients(batch, steps, features, hidden):
        def loss(x, w_input, w_hidden, h):
            y, last = jax_mkl.gru(x, w_input, w_hidden, state=h)
            return y.sum() + last.sum()

        shapes = (batch, steps, features), (features, 3 * hidden), (hidden, 3 * hidden)
        return jax.grad(loss, (2, 3))(*map(jnp.zeros, shapes), jnp.zeros((batch, hidden)))

    sizes = [(0, 3, 2, 2), (2, 0, 2, 2), (2, 3, 0, 2), (2, 3, 2, 0)]
    results = jax.jit(lambda: list(itertools.starmap(gradients, sizes)))()
    for (batch, _, _, hidden), (dw, dh) in zip(sizes, results, strict=True):
        # Each step halves the state, so the outputs and the last state sum to the first.
        assert_close([dw, dh], [np.zeros((hidden, 3 * hidden)), np.ones((batch, hidden))])


def test_weights_that_change_in_place_are_read_again(native):
    (x, h, _), (w_input, w_hidden, bias) = examples(2), weights("lstm")

    @partial(jax.jit, donate_argnums=0)
    def step(w):
        return -2 * w, ours([w_input, w, bias], x, h, None)[0]

    w = jnp.array(w_hidden)
    address = w.unsafe_buffer_pointer()
    assert "recurrence" in targets_in(step.lower(w).compile())
    for factor in (1, -2):
        w, y = step(w)
        assert w.unsafe_buffer_pointer() == address
        parameters = [w_input, factor * w_hidden, bias, np.zeros(1)]
        assert_close(y, oracle.Layer(x, parameters, [h, -h], np.ones((2, 4), bool), True).y)
