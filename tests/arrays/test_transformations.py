"""A function of all the ops, under each transformation, against the same in jax.numpy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.arrays import checks
from tests.arrays.checks import assert_blocked, assert_close, blocked, sample
from tests.support import custom_calls, run

X, BIAS = sample((4, 3, 11)) / 4, sample((11,), seed=1) / 4


def ours(x, bias):
    y = jax_mkl.add(jax_mkl.reorder(x, "NWC", "nCw8c"), bias, activation=(-3, 1))
    y = jax_mkl.reorder(jax_mkl.slice(y, (0, 1, 3), (-1, 2, 7)), "nCw8c", "NCW")
    return (jax_mkl.reduce_max(y, 1) ** 3).sum() + jax_mkl.reduce_min(x * x, (0, 2)).sum()


def stock(x, bias):
    y = x + bias
    y = jnp.where((y > -3) & (y < 1), y, lax.stop_gradient(jnp.clip(y, -3, 1)))
    return (y[:, 1:, 3:10].max(2) ** 3).sum() + (x * x).min((0, 2)).sum()


def gradient(f):
    return jax.grad(f, (0, 1))


def looped(f):
    def step(state):
        return state[0] + 1, lax.cond(state[0] > 0, f, lambda *_: 0.0, X, BIAS) + state[1]

    return lax.while_loop(lambda state: state[0] < 3, step, (0, 0.0))[1]


TRANSFORMATIONS = {
    "jvp": lambda f, x, b: jax.jvp(f, (x, b), (x + 1, b - 1)),
    "hessian": lambda f, x, b: jax.hessian(f, 1)(x, b),
    "grad of grad": lambda f, x, b: jax.grad(lambda a: (jax.grad(f)(a, b) ** 2).sum())(x),
    "vmap of x": lambda f, x, b: jax.vmap(gradient(f), (2, None))(jnp.stack([x, -x], 2), b),
    "grad of vmap": lambda f, x, b: gradient(lambda *a: jax.vmap(f, (None, 1))(*a).sum())(
        x, jnp.stack([b, -b], 1)
    ),
    "scan, checkpoint": lambda f, x, b: jax.grad(
        lambda xs: lax.scan(lambda c, a: (c + jax.checkpoint(f)(a, b), None), 0.0, xs)[0]
    )(jnp.stack([x, -x])),
    "while, cond": lambda f, x, b: looped(f),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name, onednn):
    transform = TRANSFORMATIONS[name]
    actual = run(partial(transform, ours), X, BIAS)
    jax.tree.map(assert_close, actual, jax.jit(partial(transform, stock))(X, BIAS))


def test_eager(onednn):
    assert_close(ours(X, BIAS), jax.jit(stock)(X, BIAS))


@checks.each_route
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_several_devices(kind, backend):
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto if kind == "auto" else AxisType.Explicit,))
    expected = jax.jit(gradient(stock))(X, BIAS)
    function = ours
    if kind == "shard_map":
        each = jax.shard_map(lambda *a: ours(*a)[None], in_specs=(P("a"), P()), out_specs=P("a"))
        function = lambda *a: each(*a).sum()  # noqa: E731
        expected = jax.jit(gradient(lambda x, b: stock(x[:2], b) + stock(x[2:], b)))(X, BIAS)
    with jax.set_mesh(mesh):
        actual = run(gradient(function), jax.device_put(X, NamedSharding(mesh, P("a"))), BIAS)
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_is_not_gathered(kind, onednn):
    def network(x):
        y = jax_mkl.reorder(x, "NWC", "nCw8c")
        y = jax_mkl.batch_norm(jax_mkl.max_pool(y, 1), BIAS, residual=y)[0]
        return jax_mkl.reduce_min(jax_mkl.to_plain(jax_mkl.add(BIAS, jax_mkl.add(y, y))), 1)

    mesh = jax.make_mesh((2,), ("a",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("a")))
        compiled = jax.jit(checks.with_vjp(network)).lower(x[:, 0], x).compile()
        y, _ = compiled(x[:, 0], x)
    assert "all-gather" not in compiled.as_text()
    normal = (X - X.mean((0, 1))) / np.sqrt(X.var((0, 1)) + 1e-5)
    assert_close(y, 2 * (normal * BIAS + X).min(1) + BIAS)


def test_a_batch_that_is_moved_or_reduced_is_not_gathered():
    def function(x):
        steps = jax_mkl.slice(jax_mkl.reorder(x, "NTC", "TNC"), (1, 0, 0), (2, -1, -1))
        assert jax.typeof(steps).sharding.spec == P(None, "a", None)
        return jax_mkl.reduce_min(steps, (0, 1)).sum()

    values = np.round(X)  # Ties, within and between the shards.
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(values, NamedSharding(mesh, P("a")))
        compiled = jax.jit(jax.value_and_grad(function)).lower(x).compile()
        y, dx = compiled(x)
    assert "all-gather" not in compiled.as_text()
    least = values[:, 1:].min((0, 1))
    ties = (values == least) & (np.arange(3) > 0)[:, None]
    assert_close(y, least.sum())
    assert_close(dx, np.float32(ties / ties.sum((0, 1))))


def test_a_split_batch_meets_a_whole_operand_outside_jit_and_any_mesh():
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Explicit,))
    y = jax_mkl.add(jax.device_put(X, NamedSharding(mesh, P("a"))), BIAS)
    assert y.sharding.spec[0] == "a"
    assert_close(y, X + BIAS)


def test_vmap_and_scan_change_a_blocked_arrays_batch_axes():
    x = blocked(X, "NWC", 8)

    def step(carry, example):
        assert (example.shape, example.layout) == ((3, 11), "nCw8c")
        return jax_mkl.add(carry, example), jax_mkl.max_pool(example, 1)

    first = jax_mkl.reorder(X[0], "WC", "nCw8c")
    total, same = jax.jit(partial(lax.scan, step))(first, x)
    assert_close(jax_mkl.to_plain(total), X[0] + X.sum(0))
    assert_blocked(same, X, "NWC", 8)
    stacked = jax.jit(jax.vmap(lambda shift: jax_mkl.add(x, shift)))(np.arange(2.0))
    assert stacked.shape == (2, 4, 3, 11)
    assert_close(jax_mkl.to_plain(stacked), np.stack([X, X + 1]))
    with pytest.raises(ValueError, match="Only batch axes can be mapped"):
        jax.vmap(jax_mkl.to_plain, 2)(x)


@checks.each_route
def test_export_with_a_symbolic_batch(backend):
    def function(x):
        y = jax_mkl.slice(jax_mkl.reorder(x, "NWC", "nCw8c"), (0, 1, 2), (-1, -1, -1))
        return jax_mkl.reduce_max(jax_mkl.to_plain(jax_mkl.add(y, 1.0)), 2)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 11"), np.float32)
    names = ("reorder", "add", "reduce_extreme")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_mkl_{name}") for name in names]
    exported = jax.export.export(jax.jit(function), disabled_checks=allowed)(spec)
    assert_close(exported.call(X), X[:, 1:, 2:].max(2) + 1)


def test_initial_shares_ties_as_in_jax(onednn):
    def both(reduce):
        total = lambda x, start: reduce(x, 1, initial=start).sum()  # noqa: E731
        return jax.value_and_grad(total, (0, 1))

    x = np.array([[1, 1, 2], [0, 3, 0], [2, 3, 4]], np.float32)
    actual = run(both(jax_mkl.reduce_min), x, 1.0)
    jax.tree.map(assert_close, actual, jax.jit(both(jnp.min))(x, 1.0))


def test_what_auto_chooses():
    large = jax.ShapeDtypeStruct((8, 32, 32, 64), np.float32)
    training = jax.value_and_grad(lambda x: jax_mkl.reduce_min(x, (1, 2)).sum())
    assert custom_calls(training, large) == ["reduce_extreme", "reduce_extreme_backward"]
    assert not custom_calls(lambda x: jax_mkl.add(x, jax_mkl.slice(x, [0] * 4, [1] * 4)), large)
    assert not custom_calls(gradient(ours), X, BIAS)
