"""What `freeze` computes once, and the calls that the result takes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_mkl
from tests.serving.support import (
    assert_close,
    block,
    block_weights,
    conv,
    drawn,
    images,
    packed_layers,
)
from tests.support import custom_calls

MODEL = partial(block, block_weights())
W = drawn(96, 96)


@pytest.fixture(scope="module")
def frozen():
    return jax_mkl.freeze(MODEL, images(1))


@pytest.mark.parametrize("x", [images(1), images(3, 5)], ids=["example", "other"])
def test_the_norm_is_folded_and_the_weights_are_packed(frozen, x):
    assert_close(frozen(x), MODEL(x))
    assert packed_layers(frozen, x) == 2
    program = jax.jit(frozen).lower(x).as_text()
    assert "rsqrt" not in program
    assert "transpose" not in program


def test_inside_jit_and_vmap(frozen):
    x = np.stack([images(1, seed=seed) for seed in range(3)])
    assert_close(jax.jit(jax.vmap(frozen))(x), jax.vmap(MODEL)(x))
    # A shape that is first met under a transformation leaves no tracer behind.
    assert_close(jax.jit(frozen)(x[:2, 0]), frozen(x[:2, 0]))
    assert_close(frozen(x[:2, 0]), MODEL(x[:2, 0]))


def test_from_many_threads_with_a_new_shape(frozen):
    inputs = [images(1, 4 + 4 * (seed % 2), seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(frozen, inputs)), list(map(MODEL, inputs)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_derivative_is_refused(frozen, wrap):
    x = images(1)
    with pytest.raises(TypeError, match="frozen model has no derivative"):
        jax.grad(lambda x: wrap(frozen)(x).sum())(x)
    with pytest.raises(TypeError, match="frozen model has no derivative"):
        jax.jvp(wrap(frozen), (x,), (x,))


def test_it_extracts_features_for_a_head_that_is_trained(frozen):
    x = images(1)
    gradient = jax.grad(lambda head: (frozen(x) @ head).sum())(np.ones(256, np.float32))
    assert_close(gradient, MODEL(x)[0])


def test_explain_numbers_the_layers(frozen):
    rows = [row for row in frozen.explain() if row.layer is not None]
    assert [(row.layer, row.op, row.dtype) for row in rows] == [
        (0, "conv", np.float32),
        (1, "dense", np.float32),
    ]
    assert rows[0].fused == ("bias", "residual", "relu")
    assert all(row.kernel for row in rows)
    assert frozen.explain(images(3, 5))[0].output.shape == (3, 5, 5, 32)


def test_pytrees_numbers_and_static_arguments():
    def model(inputs, scale, flips, name="y"):
        y = inputs["x"] @ W * scale
        return {name: -y if flips else y, "fixed": jnp.sum(W, 0), "same": inputs["x"], "no": None}

    inputs = {"x": jnp.asarray(drawn(2, 96))}
    frozen = jax_mkl.freeze(model, {"x": jax.ShapeDtypeStruct((2, 96), "float32")}, 1.0, False)
    assert_close(frozen(inputs, 3.0, False), model(inputs, 3.0, False))
    assert_close(frozen(inputs, 2, True, name=np.str_("z")), model(inputs, 2, True, name="z"))
    with pytest.raises(TypeError, match="arrays or hashable"):
        frozen(inputs, 2, {True})


def scanned(x):
    return lax.scan(lambda h, x: (jnp.sin(h @ (2 * W) + x),) * 2, x[0], x, reverse=True)


def looped(x):
    def body(state):
        return state[0] + 1, jnp.sin(state[1] @ (2 * W))

    return jax.vmap(lambda n, x: lax.while_loop(lambda s: s[0] < n, body, (0, x)))(
        (x[:, 0, 0] > 0) + 1, x
    )


def branched(x):
    return lax.cond(x.sum() > 0, lambda: x @ (2 * W), lambda: jnp.sin(x @ (2 * W)))


def nested(x):
    inner = jax.custom_vjp(jax.checkpoint(lambda w, x: x @ w))
    inner.defvjp(lambda w, x: (x @ w, None), lambda _, dy: (None, dy))
    return jax.jit(lambda w, x: inner(w * 2, x))(W, x)


@pytest.mark.parametrize("model", [scanned, looped, branched, nested])
def test_weights_are_prepared_outside_nested_programs(model):
    x = drawn(3, 2, 96)
    frozen = jax_mkl.freeze(model, x)
    for sign in (1, -1):
        assert_close(frozen(sign * x), model(sign * x))
    assert packed_layers(frozen, x)
    assert "96x96" not in jax.jit(frozen).lower(x).as_text()


def test_weights_inside_the_operations_of_jaxs_new_flags():
    with ExitStack() as flags:
        for name in ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3"):
            if name in jax.config.values:
                flags.callback(jax.config.update, name, jax.config.values[name])
                jax.config.update(name, True)
        frozen = jax_mkl.freeze(nested, W[:1])
        assert packed_layers(frozen, W[:1]) == 1
        assert_close(frozen(W[:1]), W[:1] @ W * 2)


def test_a_model_that_calls_a_frozen_one(frozen):
    w, x = drawn(256, 32), images(1)
    outer = jax_mkl.freeze(lambda x: frozen(x) @ w, x)
    assert_close(outer(x), MODEL(x) @ w)
    assert [row.layer for row in outer.explain() if row.layer is not None] == [0]


def test_a_ref_inside_the_model():
    def model(x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += x @ W
        return total[...]

    assert_close(jax_mkl.freeze(model, W[:1])(W[:1]), W[:1] @ W)


def test_random_numbers_keep_their_meaning():
    key = jax.random.key(0)

    def model(x):
        with jax.threefry_partitionable(False):
            older = jax.random.bits(key, (4,))
        return older, jax.random.bits(key, (4,)), [lax.rng_uniform(0.0, 1.0, (4,)) for _ in "ab"]

    *bits, (first, second) = jax_mkl.freeze(model, 1.0)(1.0)
    np.testing.assert_array_equal(bits, model(1.0)[:2])
    assert (first != second).any()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers(reverse):
    stack = drawn(3, 96, 96) / 10

    def model(x):
        return lax.scan(lambda x, w: (jnp.sin(x @ w), x.sum()), x, stack, reverse=reverse)

    x = drawn(2, 96)
    frozen = jax_mkl.freeze(model, x)
    assert_close(frozen(x), model(x))
    assert packed_layers(frozen, x) == 3


def test_effects_happen_at_each_call():
    seen = []

    def model(x):
        jax.debug.callback(lambda total: seen.append(float(total)), jnp.sum(jnp.ones(3)))
        return x @ W

    frozen = jax_mkl.freeze(model, W[:1])
    jax.block_until_ready([frozen(W[:1]), frozen(W[:1])])
    jax.effects_barrier()
    assert seen == [3, 3]


def test_our_own_ops_and_a_gradient_inside_the_model():
    def model(dense, x):
        return jax.grad(lambda x: jnp.sin(dense(x, W)).sum())(x)

    x = drawn(2, 96)
    frozen = jax_mkl.freeze(partial(model, jax_mkl.dense), x)
    assert_close(frozen(x), model(jnp.matmul, x))
    assert packed_layers(frozen, x) == 2


def test_the_backend_is_that_of_freeze():
    with jax_mkl.backend("xla"):
        frozen = jax_mkl.freeze(MODEL, images(1))
    assert not custom_calls(frozen, images(2))
    assert_close(frozen(images(2)), MODEL(images(2)))


@settings(max_examples=8)
@given(st.data())
def test_any_convolution_with_a_scale(data):
    groups = data.draw(st.sampled_from([1, 2, 24]))
    window = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
    options = {
        "window_strides": (data.draw(st.integers(1, 2)), 1),
        "padding": [(1, 0), (2, 1)],
        "lhs_dilation": (1, data.draw(st.integers(1, 2))),
        "feature_group_count": groups,
    }
    w, scale = drawn(48, 24 // groups, *window), drawn(48)[:, None, None]

    def model(x):
        return jax.nn.silu(lax.conv_general_dilated(x, w, **options) * scale + 1)

    x = np.moveaxis(images(data.draw(st.integers(1, 3)), 6, 24), -1, 1)
    assert_close(jax_mkl.freeze(model, x)(x), model(x))


def test_bfloat16_keeps_the_types_of_arguments_and_results():
    frozen = jax_mkl.freeze(MODEL, images(1), dtype="bfloat16")
    assert_close(frozen(images(1)), MODEL(images(1)), 2e-2)
    assert {row.dtype for row in frozen.explain() if row.dtype} == {np.dtype(jnp.bfloat16)}


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((3,), {}, TypeError, "fn must be callable, got 3"),
        ((jnp.sin, W), {"dtype": "float16"}, ValueError, "dtype must be .* got 'float16'"),
        ((jnp.sin, W), {"dtype": "bytes?"}, ValueError, "dtype must be"),
        ((jnp.sin, W), {"calibration": [(W,)]}, ValueError, "calibration needs dtype=int8"),
        ((jnp.sin, W), {"winograd": "yes"}, (TypeError, ValueError), "winograd"),
        ((lambda x: "text", W), {}, TypeError, "must return arrays, got 'text'"),
        ((lambda x: conv(x, W), W), {}, (TypeError, ValueError), "dimension|ndim|rank"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        jax_mkl.freeze(*args, **options)


def test_weights_that_are_traced_are_refused():
    with pytest.raises(TypeError, match="Call freeze outside jit"):
        jax.jit(lambda w: jax_mkl.freeze(lambda x: x @ w, W)(W))(W)


def test_small_arrays_are_not_arguments_of_the_program():
    biases = [drawn(512, seed=seed) for seed in range(3)]

    def model(x):
        for bias in biases:
            x = jnp.sin(x + bias)
        return x

    x = drawn(2, 512)
    frozen = jax_mkl.freeze(model, x)
    assert_close(frozen(x), model(x))
    with jax.disable_jit():
        assert_close(frozen(x), model(x))
    memory = jax.jit(frozen).lower(x).compile().memory_analysis()
    assert memory.argument_size_in_bytes == x.nbytes


def test_calls_that_differ_only_in_types_get_their_own_programs():
    def model(x):
        return x * np.float16(3) if x.dtype != np.float64 else x / 3

    frozen = jax_mkl.freeze(model, np.ones(()))
    for wide in (False, True, False):
        with jax.enable_x64(wide):
            for x in (np.ones(()), jnp.asarray(1.0), jnp.float32(1), np.ones((), np.int32)):
                assert_close(frozen(x), jax.jit(model)(x))
