"""Large matrix products under `accelerate`, against stock JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.libraries import library
from tests.rewrite.comparing import (
    QUICKLY,
    assert_close,
    cases,
    check,
    check_transformed,
    compare,
    normal,
)
from tests.support import targets_in

eqx, nn = library("equinox"), library("flax.linen")

# Square, so that shapes alone cannot tell a wrong axis from the right one.
X, W, BIAS = normal(256, 256), normal(256, 256, seed=1) / 16, normal(256)


def layer_scale(x, w, b):
    return x + (x @ w + b) * jnp.cos(b)


@cases(
    everything=(lambda x, w, b: jax.nn.gelu(x @ w + b + x), ["dense+bias+residual+gelu"]),
    out_in=(lambda x, w, b: jax.nn.relu(jnp.inner(x, w) + b), ["dense+bias+relu"]),
    layer_scale=(layer_scale, ["dense+bias+scale+residual"]),
    out_in_scaled=(lambda x, w, b: jnp.inner(x, w) * b, ["dense+scale"]),
    bias_on_rows=(lambda x, w, b: x @ w + b[:, None], ["dense"]),
    with_itself=(lambda x, w, b: jnp.tanh(w @ w), ["dense+tanh"]),
    geglu=(
        lambda x, w, b: (x @ w + b) * jax.nn.gelu(x @ w.T, approximate=False),
        ["dense+bias", "dense+exact_gelu"],
    ),
    in_a_loop=(lambda x, w, b: lax.fori_loop(0, 2, lambda _, x: x @ w, x), ["dense"]),
    summed_over_rows=(lambda x, w, b: lax.dot_general(x, w, (([0], [0]), ((), ()))), []),
    batched=(lambda x, w, b: jnp.einsum("bij,bjk->bik", x[None], w[None]), []),
    small=(lambda x, w, b: x[:64] @ w, []),
    widening=(
        lambda x, w, b: jnp.dot(
            *(a.astype("bfloat16") for a in (x, w)), preferred_element_type="f"
        ),
        [],
    ),
    named_algorithm=(lambda x, w, b: jnp.dot(x, w, precision="F32_F32_F32"), []),
)
def test_products(function, expected):
    assert check(function, X, W, BIAS) == expected


@settings(max_examples=8)
@given(st.permutations("abu"), st.sampled_from(["io", "oi"]), st.booleans(), st.booleans())
def test_any_spelling(rows, weights, weights_first, channels_first):
    """`u` is a unit axis. Channels-first input is a transposed result of another layer."""
    sizes = {"a": 16, "b": 16, "u": 1}
    x, rows = normal(*map(sizes.get, rows), 256), "".join(rows)

    def function(x, w, bias):
        x, axes = x @ w, f"{rows}i"
        if channels_first:
            x, axes = jnp.moveaxis(x, -1, 1), f"{rows[0]}i{rows[1:]}"
        contracted = [axes.index("i")], [weights.index("i")]
        if not weights_first:
            return jax.nn.silu(lax.dot_general(x, w, (contracted, ((), ()))) + bias)
        y = lax.dot_general(w, x, (contracted[::-1], ((), ())))
        return jax.nn.silu(y + bias[:, None, None, None])

    assert check(function, x, W, BIAS) == ["dense", "dense+bias+silu"]


HEADS = W.reshape(256, 16, 16)


@cases(
    into_heads=(
        lambda x, w, b: jnp.tanh(jnp.tensordot(x, w, 1) + b.reshape(16, 16)),
        ["dense+bias+tanh"],
    ),
    one_axis_each=(
        lambda x, w, b: (jnp.tensordot(x, w, 1) + b[:16]) * b[16:32, None] + w,
        ["dense+bias+scale+residual"],
    ),
    transposed_bias=(lambda x, w, b: jnp.tensordot(x, w, 1) + b.reshape(16, 16).T, ["dense+bias"]),
    weights_first=(lambda x, w, b: lax.dot_general(w, x, (([0], [1]), ((), ()))), ["dense"]),
    out_of_heads=(lambda x, w, b: jnp.tensordot(w, x.reshape(16, 16, 256), 2) + b, ["dense+bias"]),
    out_in=(lambda x, w, b: jnp.tensordot(jnp.sin(w), w, ([1, 2], [1, 2])) + b, ["dense+bias"]),
    crossed=(lambda x, w, b: jnp.tensordot(w, x.reshape(16, 16, 256), ([1, 2], [1, 0])), []),
)
def test_weights_with_an_axis_for_heads(function, expected):
    assert check(function, X, HEADS, BIAS) == expected


def test_a_tied_embedding_is_read_where_it_lies():
    tokens = np.arange(256) * 7 % 100

    def decoder(table, bias):
        return jnp.tanh(table[tokens] @ table.T + bias)

    table = normal(320, 256) / 16
    assert check(decoder, table, normal(320)) == ["dense+bias+tanh"]
    step = jax.jit(jax.grad(lambda table: jax_mkl.accelerate(decoder)(table, 0.0).sum()))
    assert "stablehlo.transpose" not in step.lower(table).as_text()


def test_heads_transformed():
    assert "conv_filter_grad" in check_transformed(lambda x, w: jnp.tensordot(x, w, 1), X, HEADS)


def test_flax_attention():
    layer, x = nn.MultiHeadDotProductAttention(4), X.reshape(8, 32, 256)
    found = check(layer.apply, jax.jit(layer.init)(jax.random.key(0), x), x)
    assert sorted(found) == ["attention", *["dense+bias"] * 4]


def test_flax_and_equinox_layers():
    flax = nn.Dense(256)
    assert check(flax.apply, flax.init(jax.random.key(0), X), X) == ["dense+bias"]
    linear = eqx.nn.Linear(256, 256, key=jax.random.key(0))
    assert check(lambda layer, x: jax.vmap(layer)(x), linear, X) == ["dense+bias"]


def test_second_order_and_mapped_weights():
    def loss(w):
        return jax.nn.gelu(X @ w + BIAS).sum()

    def curvature(loss):
        return jax.vmap(lambda w: jax.jvp(jax.grad(loss), [w], [w]))

    targets = compare(curvature(jax_mkl.accelerate(loss)), curvature(loss), jnp.stack([W, W.T]))
    assert {"conv", "conv_filter_grad", "activation"} <= set(targets)


@pytest.mark.parametrize(
    ("kind", "shape", "x_spec", "w_spec", "is_taken"),
    [
        (AxisType.Explicit, (256, 1, 256), P("devices"), P(), True),
        (AxisType.Explicit, (1, 256, 256), P(None, "devices"), P(), True),
        (AxisType.Explicit, (16, 16, 256), P(None, "devices"), P(), False),
        (AxisType.Auto, (16, 16, 256), P(None, "devices"), P(), False),
        (AxisType.Auto, (256, 256), P(), P(None, "devices"), False),
    ],
)
def test_nothing_is_gathered_that_stock_keeps_split(kind, shape, x_spec, w_spec, is_taken):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
    x = jax.device_put(X.reshape(shape), NamedSharding(mesh, x_spec))
    w = jax.device_put(W, NamedSharding(mesh, w_spec))

    def loss(w, x):
        return jnp.tanh(x @ w).sum()

    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(jax_mkl.accelerate(loss))).lower(w, x).compile(QUICKLY)
        gradient = compiled(w, x)
    assert_close(gradient, X.T @ (1 - np.tanh(X @ W) ** 2))
    assert "all-gather" not in compiled.as_text()
    assert bool(targets_in(compiled)) == is_taken


def test_other_platforms_keep_the_precision():
    def loss(x, w):
        return jnp.dot(x, w, precision="highest").sum()

    step = jax.jit(jax.value_and_grad(jax_mkl.accelerate(loss), (0, 1)))
    program = jax.export.export(step, platforms=["tpu"])(X, W).mlir_module()
    assert program.count("[HIGHEST, HIGHEST]") == program.count("stablehlo.dot_general") == 3


def test_the_xla_backend_leaves_products_as_they_are():
    with jax_mkl.backend("xla"):
        (row,) = jax_mkl.explain(jnp.dot, X, W)
    assert (row.op, row.kernel, row.reason) == ("dense", None, 'backend("xla") is in force')
