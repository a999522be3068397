"""Ops on a Blocked give what they give on the plain array, with zeros in the padding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.arrays import checks
from tests.arrays.checks import assert_blocked, assert_close, blocked, dirty, sample, with_vjp
from tests.support import custom_calls, run

close = partial(assert_close, tolerance=1e-4)
# Windows of padding alone give -inf, inf or NaN, and the clamp leaves out 0.
HOLLOW = {"window_shape": 2, "strides": 2, "padding": (2, 0)}
POOLS = {
    "max": partial(jax_mkl.max_pool, **HOLLOW),
    "min": partial(jax_mkl.min_pool, window_shape=(2, 3), activation=(1, 5)),
    "avg": partial(jax_mkl.avg_pool, **HOLLOW, count_include_pad=False),
    "l2": partial(jax_mkl.l2_pool, window_shape=2, activation=(1, 5)),
    "adaptive max": partial(jax_mkl.adaptive_max_pool, output_size=3),
    "adaptive avg": partial(jax_mkl.adaptive_avg_pool, output_size=(3, 2)),
}


def batch_norm_by_formula(x, scale, bias, residual, *given, epsilon, axes=(0, 1, 2)):
    mean, var = given or (x.mean(axes), x.var(axes))
    y = (x - mean) / jnp.sqrt(var + epsilon) * scale + bias + residual
    return jax.nn.sigmoid(y), mean, var


@pytest.mark.parametrize(
    ("backend", "plain", "channels", "block"),
    [("onednn", "NHWC", 17, 16), ("xla", "NCHW", 3, 8)],
    indirect=["backend"],
)
def test_pools(backend, plain, channels, block):
    x = checks.transposed(sample((2, 4, 5, channels)), "NHWC", plain)
    pools = [partial(pool, data_format=plain) for pool in POOLS.values()]
    dys = [sample(jax.eval_shape(pool, x).shape, seed=1) for pool in pools]

    def everything(dys, x):
        return [with_vjp(pool)(dy, x) for pool, dy in zip(pools, dys, strict=True)]

    like = partial(blocked, plain=plain, block=block)
    results = run(everything, [dirty(like(dy)) for dy in dys], like(x))
    for ours, expected in zip(results, run(everything, dys, x), strict=True):
        for actual, wanted in zip(ours, expected, strict=True):
            assert_blocked(actual, wanted, plain, block, close)


def test_workspaces_and_indices(onednn):
    def everything(x):
        options = {"strides": 2, "padding": 1, "data_format": "NCW"}
        y, workspace = jax_mkl.max_pool_forward(x, 3, **options)
        dx = jax_mkl.max_pool_backward(y, workspace, x.shape, 3, **options)
        y, indices = jax_mkl.max_pool_with_argmax(x, 3, **options)
        return y, workspace, dx, indices, jax_mkl.max_unpool(y, indices, 9, data_format="NCW")

    x = sample((2, 19, 9))
    for actual, wanted in zip(run(everything, blocked(x, "NCW")), run(everything, x), strict=True):
        assert_blocked(actual, wanted, "NCW")


@pytest.mark.parametrize(
    ("backend", "channels", "statistics", "epsilon"),
    [("onednn", 17, 0, 0.0), ("onednn", 35, 2, 1e-5), ("xla", 3, 0, 1e-5)],
    indirect=["backend"],
)
def test_batch_norm(backend, channels, statistics, epsilon):
    x, residual, dy = (sample((3, 2, 4, channels), seed=seed) / 4 for seed in range(3))
    scale, bias, dmean, dvar, *given = np.abs(sample((4 + statistics, channels), seed=3)) / 4 + 1

    def norm(x, scale, bias, residual, *given):
        options = {"residual": residual, "activation": "sigmoid", "epsilon": epsilon}
        return jax_mkl.batch_norm(x, scale, bias, *given, **options)

    cotangents = (dirty(blocked(dy)), dmean, dvar)
    ours = run(with_vjp(norm), cotangents, blocked(x), scale, bias, blocked(residual), *given)
    formula = jax.jit(with_vjp(partial(batch_norm_by_formula, epsilon=epsilon)))
    expected = formula((dy, dmean, dvar), x, scale, bias, residual, *given)
    for actual, wanted in zip((*ours[0], *ours[1:]), (*expected[0], *expected[1:]), strict=True):
        (partial(assert_blocked, compare=close) if wanted.ndim == 4 else close)(actual, wanted)


def test_batch_norm_is_exported_with_a_symbolic_batch(onednn):
    def norm(x):
        y = jax_mkl.batch_norm(jax_mkl.reorder(x, "NHWC", "nChw8c"), activation="sigmoid")[0]
        return jax_mkl.to_plain(y)

    x, dy = sample((3, 2, 4, 5)), sample((3, 2, 4, 5), seed=1)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, 4, 5"), x.dtype)
    formula = with_vjp(lambda x: batch_norm_by_formula(x, 1, 0, 0, epsilon=1e-5)[0])
    actual = jax_mkl.export(with_vjp(norm))(shape, shape).call(dy, x)
    jax.tree.map(close, actual, jax.jit(formula)(dy, x))


def test_batch_norm_of_mapped_examples_with_a_plain_residual():
    x, residual = sample((3, 2, 4, 5)), sample((4, 1), seed=1)
    norm = partial(jax_mkl.batch_norm, residual=residual, activation="sigmoid", axis_name="b")
    y, mean, _ = jax.jit(jax.vmap(lambda a: norm(a, 2.0, 1.0), axis_name="b"))(blocked(x))
    expected = jax.jit(partial(batch_norm_by_formula, epsilon=1e-5))(x, 2.0, 1.0, residual)
    assert_blocked(y, expected[0], compare=close)
    close(mean[0], expected[1])


@checks.each_route
def test_add(backend):
    x = sample((2, 17, 3, 4))
    there, narrow = blocked(x, "NCHW"), blocked(x[:, :1], "NCHW")
    cases = [
        (there, blocked(x, "NCHW", 8), x + x),
        (there, blocked(x.transpose(0, 2, 3, 1)), x + x),
        (there, 2, x + 2),
        (x[0, :, :1, :1], there, x + x[0, :, :1, :1]),
        (there, x[0, 0], x + x[0, 0]),
        (narrow, there, x + x[:, :1]),
        (narrow, narrow, 2 * x[:, :1]),
        (blocked(x[:1, :, :1], "NCHW"), x, x + x[:1, :, :1]),
    ]
    add = partial(jax_mkl.add, activation=(1, 9))
    results = run(lambda pairs: [add(*pair) for pair in pairs], [case[:2] for case in cases])
    for result, (*_, total) in zip(results, cases, strict=True):
        assert_blocked(result, np.clip(total, 1, 9), "NCHW")
    _, dx, dbias = run(with_vjp(jax_mkl.add), dirty(there), there, x[0, :, :1, :1])
    assert_blocked(dx, x, "NCHW")
    close(dbias, x.sum((0, 2, 3))[:, None, None])


def test_nothing_is_reordered_between_ops(onednn):
    def network(x):
        y = jax_mkl.batch_norm(jax_mkl.max_pool(x, 2), activation="relu")[0]
        return jax_mkl.avg_pool(jax_mkl.add(y, y), 2)

    x = blocked(sample((2, 5, 5, 20)))
    assert "transpose" not in jax.jit(network).lower(x).as_text()
    assert custom_calls(network, x) == [
        "max_pool",
        "norm_moments",
        "norm_affine",
        "add",
        "avg_pool",
    ]
