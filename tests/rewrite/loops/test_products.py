"""Products that leave a loop of any kind, and loops that are better left whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.rewrite.loops import products, sums
from tests.rewrite.comparing import assert_close, normal
from tests.rewrite.loops.support import (
    arrays,
    compiled,
    products_in_loops,
    same_as_stock,
    same_values,
)
from tests.support import targets_in

WIDTH = 64
W = arrays((WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,))
XS = normal(11, 2, WIDTH)


def looping(cell, **options):
    def layer(w, xs):
        def step(h, x):
            h = cell(w, h, x)
            return h, h

        return lax.scan(step, jnp.zeros_like(jax.tree.leaves(xs)[0][0]), xs, **options)[1]

    return layer


def plain(w, h, x):
    return jnp.sin(x @ w[0] + w[2] + h @ w[1] / 4)


def gradient(function):
    return jax.grad(lambda *args: jnp.sin(function(*args)).sum())


CELLS = {
    "plain": looping(plain, reverse=True),
    "joined": looping(lambda w, h, x: jnp.sin(jnp.hstack([x, h]) @ jnp.vstack(w[:2]) / 4)),
    "columns": looping(lambda w, h, x: jnp.sin(w[0] @ x.T + (w[1] * 0.25) @ h.T).T),
    "shared weights": looping(lambda w, h, x: jnp.sin(jax.nn.relu(x @ w[0]) @ w[0] + h @ w[0]) / 4),
}


@pytest.mark.parametrize("layer", CELLS.values(), ids=list(CELLS))
def test_only_the_hidden_product_stays_in_each_direction(layer):
    same_as_stock(layer, W, XS)
    assert products_in_loops(gradient(layer), W, XS) == [1, 1]


@pytest.mark.parametrize(("generator", "left"), [("threefry2x32", 1), ("rbg", 2)])
def test_embeddings_and_dropout_go_with_the_product_if_they_keep_their_bits(generator, left):
    def cell(w, h, inputs):
        _, tokens, key = inputs
        return plain(w, h, w[1][tokens] * jax.random.bernoulli(key, 0.5, h.shape))

    def layer(w):
        keys = jax.random.split(jax.random.key(0, impl=generator), len(XS))
        return looping(cell)(w, (XS, np.arange(22).reshape(11, 2), keys))

    assert products_in_loops(layer, W) == [left]
    same_values(layer, W)


def test_second_derivatives_under_vmap():
    def curvature(function):
        return jax.vmap(lambda w, xs: jax.jvp(gradient(function), (w, xs), (w, xs)))

    pairs = jax.tree.map(lambda a: np.stack([a, a[::-1] / 2]), (W, XS))
    same_as_stock(looping(plain), *pairs, transform=curvature)


def test_large_products_run_on_our_kernels():
    w, xs = arrays((128, 128), (128, 128), (128,)), normal(16, 64, 128) / 4
    program = same_as_stock(looping(lambda *args: plain(*args) / 4), w, xs, transform=gradient)
    assert targets_in(program).count("conv_filter_grad") == 2


def test_under_shard_map():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (P(), P(None, "batch")), "out_specs": P(None, "batch")}
    layer = jax.shard_map(looping(plain), mesh=mesh, **specs)
    same_as_stock(layer, W, XS, transform=gradient)
    assert products_in_loops(gradient(layer), W, XS) == [1, 1]


def test_long_loops_run_in_blocks(monkeypatch):
    def total(w, xs):
        def step(total, x):
            x = jnp.tile(x, WIDTH)
            return total + jnp.sin(x @ w[0]).T @ x, None

        return lax.scan(step, w[1], xs)[0]

    for plan in (products.Hoisted, sums.Sums):
        monkeypatch.setattr(plan, "block_bytes", 12 * XS[0].nbytes)
    xs = normal(29, 2, 1)
    same_values(total, W, xs)
    assert products_in_loops(total, W, xs) == [2]  # The loop over blocks is all that is left.


def test_a_sum_that_the_loop_reads_stays_in_it():
    def running(w, xs):
        def step(totals, x):
            product = x.T @ x
            first, second, third = totals
            return (first + product, second + x.T @ -x, third / 2 + x.T @ x**2), (product, second)

        return lax.scan(step, (w[0],) * 3, xs)

    assert products_in_loops(running, W, XS) == [3]


@pytest.mark.parametrize(
    ("dtype", "term", "tolerance"),
    [
        ("float16", lambda product: product * 2**-10, 2e-3),
        ("bfloat16", lambda product: product.astype("float32") * 2**-10, 1e-5),
    ],
)
def test_a_sum_keeps_the_range_and_the_precision_of_its_carry(dtype, term, tolerance):
    def total(xs):
        zeros = term(jnp.zeros((WIDTH, WIDTH), dtype))
        return lax.scan(lambda total, x: (total + term(x.T @ x), None), zeros, xs)[0]

    xs = jnp.asarray(normal(100, 2, WIDTH) * 30, dtype)
    rows = np.asarray(xs, np.float64).reshape(-1, WIDTH)
    assert products_in_loops(total, xs) == []
    actual = compiled(jax_mkl.accelerate(total), xs)(xs)
    assert_close(np.asarray(actual, np.float64), rows.T @ rows / 1024, tolerance)


def test_parts_that_vary_alike_stay_joined():
    def cell(w, h, x):
        parts = [*jnp.split(x, 2, -1), h[:, ::2], jnp.sin(h[:, 1::2])]
        return jnp.sin(jnp.hstack(parts) @ jnp.vstack(w[:2]) / 4)

    same_values(looping(cell), W, XS)
    assert products_in_loops(looping(cell), W, XS) == [1]


def test_a_stateful_generator_draws_at_each_step():
    layer = looping(lambda w, h, x: x @ w[0] + lax.rng_uniform(0.0, 1.0, h.shape))
    first, second, *_ = compiled(jax_mkl.accelerate(layer), W, XS)(W, 0 * XS)
    assert (first != second).any()


def test_a_symbolic_width():
    (width,) = jax.export.symbolic_shape("width")
    w, xs = shaped((width, width), (width, width), (width,)), *shaped((8, 2, width))
    program = jax.export.export(jax.jit(jax_mkl.accelerate(looping(plain))))(w, xs)
    assert_close(program.call(W, XS[:8]), compiled(looping(plain), W, XS[:8])(W, XS[:8]))


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


def loss(w, x):
    return jnp.sin(jnp.tanh(x @ w[0]) @ w[1]).sum()


def over_layers(ws, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w + x @ w), None), x, ws)[0]


def over_steps(w, xs):
    def step(w, x):
        return jax.tree.map(jnp.subtract, w, jax.grad(loss)(w, x)), None

    return lax.scan(step, w, xs)[0]


def over_microbatches(w, xs):
    def step(total, x):
        return jax.tree.map(jnp.add, total, jax.grad(loss)(w, x)), None

    return lax.scan(step, jax.tree.map(jnp.zeros_like, w), xs)[0]


SQUARES = shaped((WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,))
LEFT_WHOLE = {
    "layers": (over_layers, *shaped((8, WIDTH, WIDTH), (2, WIDTH)), [2]),
    "training steps": (over_steps, SQUARES[:2], XS, [5]),
    "microbatches": (over_microbatches, SQUARES[:2], *shaped((8, 128, WIDTH)), [5]),
    "many rows": (gradient(looping(plain)), SQUARES, *shaped((8, 128, WIDTH)), [2, 3]),
    "few steps": (gradient(looping(plain)), SQUARES, XS[:3], [2, 3]),
    "tiny": (gradient(looping(plain)), shaped((8, 8), (8, 8), (8,)), XS[..., :8], [2, 3]),
}


@pytest.mark.parametrize("case", LEFT_WHOLE.values(), ids=list(LEFT_WHOLE))
def test_loops_that_would_not_gain_are_left_whole(case):
    *call, expected = case
    assert products_in_loops(*call) == expected


def test_a_checkpointed_body_keeps_its_memory():
    xs = jax.ShapeDtypeStruct((1000, 2, WIDTH), "float32")
    layer = looping(jax.checkpoint(plain))
    ours, stock = (
        compiled(gradient(function), W, xs).memory_analysis().temp_size_in_bytes
        for function in (jax_mkl.accelerate(layer), layer)
    )
    assert ours <= stock


def test_effects_happen_once_and_in_order():
    seen = []

    def cell(w, h, x):
        jax.debug.callback(seen.append, (x @ w[0])[0, 0], ordered=True)
        return plain(w, h, x)

    jax.block_until_ready(jax.jit(jax_mkl.accelerate(looping(cell)))(W, XS))
    jax.effects_barrier()
    assert_close(np.array(seen), (XS @ np.asarray(W[0]))[:, 0, 0])
