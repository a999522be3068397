"""Cells that are written by hand: those that are an LSTM or a GRU, and those that nearly are."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.nn import sigmoid
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.rewrite.loops import layers
from tests.rewrite.comparing import assert_close, enabled, normal
from tests.rewrite.loops.support import (
    BATCH,
    FEATURES,
    STEPS,
    UNITS,
    arrays,
    compiled,
    layers_in,
    lstm,
    lstm_step,
    lstm_update,
    same_as_stock,
    same_values,
    weights,
)
from tests.support import targets_in

XS = normal(STEPS, BATCH, FEATURES)
MASK = normal(STEPS, BATCH, 1) > 0
ZEROS = np.zeros((BATCH, UNITS), np.float32)

# Each gives the gates' shares of `x @ w`.
PRODUCTS = {
    "joined": lambda x, w, n: jnp.split(x @ w, n, -1),
    "separate": lambda x, w, n: [x @ part for part in jnp.split(w, n, -1)],
    "interleaved": lambda x, w, n: [lax.slice_in_dim(x @ w, k, None, n, -1) for k in range(n)],
    "transposed": lambda x, w, n: [
        jnp.moveaxis(part, 0, -1) for part in jnp.split(jnp.tensordot(w.T, x, (1, -1)), n)
    ],
    "on an axis": lambda x, w, n: list(jnp.einsum("...i,igh->g...h", x, w.reshape(len(w), n, -1))),
    "reshaped": lambda x, w, n: jnp.unstack((x @ w).reshape(*x.shape[:-1], n, -1), axis=-2),
}
BLENDS = {
    "weighs the state": lambda z, h, n: (1 - z) * n + z * h,
    "weighs the candidate": lambda z, h, n: (1 - z) * h + z * n,
    "as a difference": lambda z, h, n: n + z * (h - n),
}
SIGMOIDS = {"primitive": sigmoid, "spelled out": lambda x: 1 / (1 + jnp.exp(-x))}
RESULTS = {
    "new": lambda old, new: new,
    "old": lambda old, new: old,
    "changed": lambda old, new: jnp.sin(new[0]).sum(-1),
    "none": lambda old, new: None,
}


def among(options):
    return st.sampled_from(list(options))


@settings(max_examples=settings().max_examples // 6)
@given(
    order=st.permutations(range(4)) | st.permutations(range(3)),
    products=st.tuples(among(PRODUCTS), among(PRODUCTS)),
    blend=among(BLENDS),
    squash=among(SIGMOIDS),
    result=among(RESULTS),
    batch=st.sampled_from([(BATCH,), (), (1,), (UNITS,), (2, 1, 3)]),
    masked=st.booleans(),
    reverse=st.booleans(),
)
def test_any_spelling(order, products, blend, squash, result, batch, masked, reverse):
    count, gate = len(order), SIGMOIDS[squash]
    mask = normal(STEPS, *batch, 1) > -0.5

    def layer(w, state, xs):
        def step(old, inputs):
            given = PRODUCTS[products[0]](inputs[0], w[0], count)
            hidden = PRODUCTS[products[1]](old[0], w[1], count)
            hidden = map(jnp.add, hidden, jnp.split(w[2], count))
            pairs = list(zip(given, hidden, strict=True))
            pairs = [pairs[index] for index in order]
            if count == 4:
                i, f, g, o = (a + b for a, b in pairs)
                c = jnp.tanh(g) * gate(i) + old[1] * gate(f + 1)
                new = [jnp.tanh(c) * gate(o), c]
            else:
                r, z = (gate(a - b) for a, b in pairs[:2])
                new = [BLENDS[blend](z, old[0], jnp.tanh(pairs[2][0] + r * pairs[2][1]))]
            if masked:
                new = [jnp.where(inputs[1], *pair) for pair in zip(new, old, strict=True)]
            return new, RESULTS[result](old, new)

        return lax.scan(step, state, (xs, mask), reverse=reverse)

    xs, *state = arrays((STEPS, *batch, FEATURES), *[(*batch, UNITS)] * (count - 2))
    assert layers_in(same_as_stock(layer, weights(count), state, xs)) == 1


def test_a_broadcast_that_permutes_the_gates():
    def layer(w, xs):
        def step(state, x):
            hidden = (state[0] @ w[1]).reshape(BATCH, UNITS, 4)
            hidden = lax.broadcast_in_dim(hidden, (BATCH, 4, UNITS), (0, 2, 1))
            return lstm_update(x @ w[0] + hidden.reshape(BATCH, -1), state[1])

        return lax.scan(step, (ZEROS, ZEROS), xs)

    assert "recurrence" in targets_in(same_values(layer, weights(4), XS))


def test_inputs_that_are_projected_already_or_fixed_or_fed_to_one_gate():
    def layer(w, context, extra, projected, xs):
        def step(state, inputs):
            h, c, total = state
            i, f, g, o = jnp.split(inputs[0] + h @ w[1] + context @ w[0], 4, -1)
            c = sigmoid(f + inputs[1] @ extra) * c + sigmoid(i) * jnp.tanh(g)
            h = sigmoid(o) * jnp.tanh(c)
            return (h, c, total / 2 + h.sum()), h @ extra.T

        return lax.scan(step, (ZEROS, ZEROS, 0.0), (projected, xs))

    others = arrays((BATCH, FEATURES), (FEATURES, UNITS), (STEPS, BATCH, 4 * UNITS))
    assert "recurrence" in targets_in(same_values(layer, weights(4), *others, XS))


def test_second_derivatives_under_vmap():
    def curvature(function):
        gradient = jax.grad(lambda args: jnp.sin(function(*args)[1]).sum())
        return jax.vmap(lambda *args: jax.jvp(gradient, [args], [args]))

    pairs = jax.tree.map(lambda a: np.stack([a, a[::-1] / 2]), (weights(4), XS))
    assert "recurrence" in targets_in(same_as_stock(lstm, *pairs, transform=curvature))


def test_forward_mode_leaves_the_loop_whole():
    def tangents(function):
        return lambda *args: jax.jvp(function, args, args)

    for function in (tangents(jax_mkl.accelerate(lstm)), jax_mkl.accelerate(tangents(lstm))):
        assert "jax_mkl" not in str(jax.make_jaxpr(function)(weights(4), XS))


def test_bfloat16():
    w, xs = jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), (weights(4), XS))
    assert "recurrence" in targets_in(same_values(lstm, w, xs, tolerance=0.04))


def test_states_of_two_dtypes_stay_in_a_loop():
    def layer(w, xs):
        def step(state, x):
            x, h, *matrices = (a.astype("bfloat16") for a in (x, state[0], *w[:2]))
            (h, c), _ = lstm_update(x @ matrices[0] + h @ matrices[1], state[1])
            return (h.astype("float32"), c), None

        return lax.scan(step, (ZEROS, jnp.asarray(ZEROS, "bfloat16")), xs)

    assert "recurrence" not in targets_in(same_values(layer, weights(4), XS, tolerance=0.04))


def test_features_that_are_split_across_devices():
    def layer(w, xs):
        def step(state, x):
            return lstm_update(jnp.matmul(x, w[0], out_sharding=P()) + state[0] @ w[1], state[1])

        return lax.scan(step, (ZEROS, ZEROS), xs)

    with jax.set_mesh(jax.make_mesh((2,), ("features",), (jax.sharding.AxisType.Explicit,))):
        w = jax.device_put(weights(4)[:2], [P("features"), P()])
        xs = jax.device_put(XS, P(None, None, "features"))
        assert "recurrence" in targets_in(same_values(layer, w, xs))


def test_a_split_batch_stays_split():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    w, xs = weights(4), normal(STEPS, 4, FEATURES)

    def layer(w, xs):
        zeros = jnp.zeros_like(xs[0, :, :UNITS])
        return lax.scan(lambda state, x: lstm_step(w, state, x), (zeros, zeros), xs)[1]

    def gradient(function):
        return jax.grad(lambda w, xs: jnp.sin(function(w, xs)).sum())

    expected = compiled(gradient(layer), w, xs)(w, xs)
    with jax.set_mesh(mesh):
        xs = jax.device_put(xs, P(None, "batch"))
        specs = {"in_specs": (P(), P(None, "batch")), "out_specs": P(None, "batch")}
        for function in (layer, jax.shard_map(layer, **specs)):
            program = compiled(gradient(jax_mkl.accelerate(function)), w, xs)
            assert layers_in(program) == 1
            assert "all-gather" not in program.as_text()
            assert_close(program(w, xs), expected)


def test_a_long_loop_runs_in_blocks(monkeypatch):
    w, xs = weights(4, features=1), normal(23, BATCH, 1)
    monkeypatch.setattr(layers.Layer, "block_bytes", 9 * 4 * ZEROS.nbytes)
    program = same_values(lambda w, xs: lstm(w, xs, reverse=True), w, xs)
    # For the blocks, and for the steps that are left over.
    assert targets_in(program).count("recurrence") == 2


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_very_long_loop_takes_little_memory(is_mapped):
    xs = jax.ShapeDtypeStruct((2**12, 2**9, 1), "float32")
    layer = jax_mkl.accelerate(lambda *args: lstm(*args)[0])
    program = compiled(jax.vmap(layer, (None, 1)) if is_mapped else layer, weights(4, 1), xs)
    assert "recurrence" in targets_in(program)
    assert program.memory_analysis().temp_size_in_bytes < 2**25  # All gates would take 2**29.


def test_a_gradient_takes_larger_blocks():
    xs = jax.ShapeDtypeStruct((2**8, 2**9, 1), "float32")
    layer = jax.jit(jax_mkl.accelerate(lambda *args: lstm(*args)[0][0].sum()))
    assert "scan" not in str(jax.make_jaxpr(jax.grad(layer))(weights(4, 1), xs))


def test_a_long_chain_of_equations_is_no_cell():
    def layer(w, xs):
        def step(h, x):
            slope = jnp.tanh(h @ w[1][:, :UNITS])
            return reduce(lax.add, [slope] * 400, h), None

        return lax.scan(step, ZEROS, xs)

    program = jax.make_jaxpr(jax_mkl.accelerate(layer))(weights(4), XS)
    assert [eqn.primitive.name for eqn in program.eqns] == ["scan"]


def test_an_eager_gradient_under_enable(lowered_calls):
    w, gradient = weights(4), jax.grad(lambda w: lstm(w, XS)[1].sum())
    expected = compiled(gradient, w)(w)
    with enabled():
        assert_close(gradient(w), expected)
    assert {"recurrence", "recurrence_backward"} <= set(lowered_calls)


def changed_lstm(**changes):
    """Each change is a function of a value and the old state, which takes that value's place."""

    def layer(w, xs):
        def step(state, inputs):
            def part(name, value):
                return changes[name](value, *state, inputs[1]) if name in changes else value

            h, c = state
            i, f, g, o = jnp.split(part("sum", inputs[0] @ w[0] + part("read", h) @ w[1]), 4, -1)
            c = part("c", part("f", sigmoid(f)) * c + sigmoid(i) * part("g", jnp.tanh(g)))
            h = part("h", sigmoid(part("o", o)) * jnp.tanh(c))
            return (part("kept_h", h), part("kept_c", c)), (o if "gives_o" in changes else h)

        return lax.scan(step, (ZEROS, ZEROS), (xs, MASK))

    return layer


def changed_gru(candidate, blend=BLENDS["weighs the state"]):
    def layer(w, xs):
        def step(h, x):
            given, hidden = jnp.split(x @ w[0], 4, -1), jnp.split(w[1], 4, -1)
            r, z = (sigmoid(given[k] + h @ hidden[k]) for k in (0, 1))
            return blend(z, h, jnp.tanh(candidate(given[2], r, h, hidden[2]))), None

        return lax.scan(step, ZEROS, xs)

    return layer


def usual(given, r, h, w):
    return given + r * (h @ w)


@jax.custom_jvp
def halving_its_derivative(x):
    return x


halving_its_derivative.defjvp(lambda primals, tangents: (primals[0], tangents[0] / 2))
KEEPS_H = {"kept_h": lambda new, h, c, mask: jnp.where(mask, new, h)}
KEEPS_C = {"kept_c": lambda new, h, c, mask: jnp.where(mask, new, c)}
NEAR_MISSES = {
    "peephole": changed_lstm(o=lambda o, h, c, _: o + c),
    "clipped cell": changed_lstm(c=lambda new, *_: jnp.clip(new, -1, 1)),
    "scaled gate": changed_lstm(f=lambda f, *_: f * 0.999),
    "residual": changed_lstm(h=lambda new, h, *_: new + h),
    "truncated gradient": changed_lstm(read=lambda h, *_: lax.stop_gradient(h)),
    "custom derivative": changed_lstm(g=lambda g, *_: halving_its_derivative(g)),
    "rounded state": changed_lstm(read=lambda h, *_: h.astype("bfloat16").astype("float32")),
    "recurrent dropout": changed_lstm(read=lambda h, *_: h * (normal(BATCH, UNITS) > 0)),
    "reads the cell": changed_lstm(read=lambda _, h, c, mask: c),
    "reads another example": changed_lstm(read=lambda h, *_: h[::-1]),
    "shuffled units": changed_lstm(kept_c=lambda c, *_: c.reshape(-1, 4, 4).mT.reshape(c.shape)),
    "mixed examples": changed_lstm(kept_h=lambda h, *_: h.reshape(UNITS, BATCH).T),
    "keeps another cell": changed_lstm(kept_c=lambda c, *_: jnp.tanh(c)),
    "normalised": changed_lstm(sum=lambda total, *_: total - total.mean(-1, keepdims=True)),
    "masks one state": changed_lstm(**KEEPS_H),
    "opposite masks": changed_lstm(**KEEPS_H, kept_c=lambda new, h, c, m: jnp.where(m, c, new)),
    "reset by the mask": changed_lstm(kept_h=lambda new, h, c, m: jnp.where(m, new, 0), **KEEPS_C),
    "gives masked steps": changed_lstm(**KEEPS_H, **KEEPS_C),
    "gives a gate": changed_lstm(gives_o=None),
    "reset before the product": changed_gru(lambda given, r, h, w: given + (r * h) @ w),
    "reset of the input too": changed_gru(lambda given, r, h, w: r * (given + h @ w)),
    "product outside the reset": changed_gru(lambda given, r, h, w: given + (1 + r) * (h @ w)),
    "no convex blend": changed_gru(usual, lambda z, h, n: z * h + n),
}


def recurrences(function, *args):
    rows = jax_mkl.explain(function, *args)
    return [row for row in rows if row.op in ("lstm", "gru", "recurrence")]


@pytest.mark.parametrize("layer", NEAR_MISSES.values(), ids=list(NEAR_MISSES))
def test_a_cell_that_differs_is_left_with_a_reason(layer):
    (row,) = recurrences(layer, weights(4), XS)
    assert row.kernel is None
    assert row.reason


def test_the_cells_that_those_differ_from_are_taken():
    masked = changed_lstm(h=KEEPS_H["kept_h"], **KEEPS_C)
    for layer, op in [(changed_lstm(), "lstm"), (masked, "lstm"), (changed_gru(usual), "gru")]:
        (row,) = recurrences(layer, weights(4), XS)
        assert (row.op, row.backend) == (op, "native")


def test_a_large_batch_with_few_units_is_left():
    for batch, backend in [(1024, "xla"), (512, "native")]:
        (row,) = recurrences(lstm, weights(4, units=8), normal(STEPS, batch, FEATURES))
        assert row.backend == backend


def printing(w, state, x):
    jax.debug.print("{}", x.sum())
    return lstm_step(w, state, x)


def on_xla(w, state, x):
    with jax_mkl.backend("xla"):
        return lstm_step(w, state, x)


@pytest.mark.parametrize(
    ("step", "steps", "reason"),
    [
        (jax.checkpoint(lstm_step), STEPS, "inside a checkpoint"),
        (printing, STEPS, "side effects"),
        (on_xla, STEPS, 'backend("xla")'),
        (lstm_step, 2, "steps do not repay"),
    ],
)
def test_explain_says_why_a_layer_is_left(step, steps, reason):
    def layer(w, xs):
        return lax.scan(lambda state, x: step(w, state, x), (ZEROS, ZEROS), xs)

    (row,) = recurrences(layer, weights(4), XS[:steps])
    assert reason in row.reason
