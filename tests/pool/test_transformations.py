"""Pools under each of JAX's transformations."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

import jax_mkl
from jax_mkl.sweep.oracles import pool as oracle
from tests.pool.checks import POOLS, Problem, assert_close, assert_same, sample, value_and_vjp
from tests.support import custom_calls, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

# The rules are Python, so no instruction set matters here.
each_route = pytest.mark.parametrize("backend", ["onednn", "xla"], indirect=True)

GEOMETRY = {"window_shape": (3, 2), "strides": 2, "padding": "SAME"}
SHAPE = (2, 5, 4, 3)


def round_trip(x):
    return jax_mkl.max_unpool(*jax_mkl.max_pool_with_argmax(x, **GEOMETRY), x.shape[-3:-1])


def explicit_pair(x):
    y, workspace = jax_mkl.max_pool_forward(x, **GEOMETRY)
    return jax_mkl.max_pool_backward(y, workspace, x.shape, **GEOMETRY)


FUNCTIONS = {
    "max_pool": partial(jax_mkl.max_pool, **GEOMETRY),
    "min_pool with a clamp": partial(jax_mkl.min_pool, **GEOMETRY, activation="relu_n1_to_1"),
    "avg_pool": partial(jax_mkl.avg_pool, **GEOMETRY, count_include_pad=False),
    "l2_pool": partial(jax_mkl.l2_pool, **GEOMETRY),
    "adaptive_max_pool": partial(jax_mkl.adaptive_max_pool, output_size=(2, 3)),
    "adaptive_avg_pool": partial(jax_mkl.adaptive_avg_pool, output_size=(2, 3)),
    "argmax and unpool": round_trip,
    "forward and backward": explicit_pair,
}


def well_separated(shape):
    """No small step changes a winner, or crosses 0, -1 or 1."""
    size = int(np.prod(shape))
    ranks = np.random.default_rng(0).permutation(size).reshape(shape)
    return ((ranks - size // 2 + 0.5) / 8).astype(np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_order_against_finite_differences(name, onednn):
    x = jnp.asarray(well_separated((1, 5, 4, 2)))
    check_grads(FUNCTIONS[name], (x,), 2, ["fwd", "rev"], atol=1e-2, rtol=1e-2, eps=4e-3)


def test_second_order_of_the_fallback_in_float64():
    with jax.enable_x64(True):
        x = jnp.asarray(well_separated((1, 5, 4, 2)), float)
        check_grads(FUNCTIONS["max_pool"], (x,), 2, ["fwd", "rev"])


@each_route
@pytest.mark.parametrize("op", ["max_pool", "avg_pool", "l2_pool"])
def test_hessians_in_every_order_of_modes(op, backend):
    x = well_separated((5, 4, 1))
    windows = oracle.Windows.sliding(x.shape, **GEOMETRY)
    pooled = getattr(oracle, op)(windows, x)
    if op == "l2_pool":  # The loss is then a weighted sum of the squares of x.
        means = oracle.avg_pool(windows, x, count_include_pad=False)
        expected = np.diag(means.gradient(np.ones(pooled.y.shape)).ravel())
    else:
        basis = np.eye(x.size).reshape(-1, *x.shape)
        jacobian = np.stack([pooled.tangent(t).ravel() for t in basis])
        expected = jacobian @ jacobian.T

    def loss(x):
        return jnp.square(getattr(jax_mkl, op)(x, **GEOMETRY)).sum() / 2

    def hessians(x):
        modes = jax.jacfwd, jax.jacrev
        return [outer(inner(loss))(x) for outer in modes for inner in modes]

    for hessian in run(hessians, x):
        assert_close(hessian.reshape(expected.shape), expected)


@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_eager(op, backend):
    problem = Problem(op, sample(SHAPE), GEOMETRY)
    problem.verify(problem.compute(*problem.arguments))


@pytest.mark.parametrize("op", POOLS)
def test_vmap_over_every_axis_is_one_call(op, onednn):
    problem = Problem(op, sample((4, *SHAPE)), GEOMETRY, {"activation": "relu6"})

    def mapped(axis):
        def compute(*arguments):
            moved = [jnp.moveaxis(argument, 0, axis) for argument in arguments]
            return jax.vmap(problem.compute, axis)(*moved)

        return compute

    everything = run(lambda *args: [mapped(axis)(*args) for axis in range(5)], *problem.arguments)
    for results in everything:
        problem.verify(results)
    text = jax.jit(jax.vmap(jax.vmap(problem.pool))).lower(problem.x).as_text()
    assert text.count("custom_call") == 1
    assert "while" not in text


@each_route
@pytest.mark.parametrize("op", ["min_pool", "l2_pool"])
def test_derivatives_of_nested_maps_over_unbatched_images(op, backend):
    geometry = GEOMETRY | {"data_format": "channels_first"}
    problem = Problem(op, sample((3, 2, 3, 5, 4)), geometry)
    problem.pool = jax.vmap(jax.vmap(problem.pool), 1, 1)
    problem.verify(run(problem.compute, *problem.arguments))


@each_route
def test_vmap_of_adaptive_pools_and_argmax(backend):
    x = sample((4, *SHAPE), kind="ties")
    problems = [Problem(f"adaptive_{op}", x, {"output_size": (2, 3)}) for op in POOLS[::2]]

    def compute(x, dy, t):
        argmax = jax_mkl.max_pool_with_argmax(x, **GEOMETRY)[1]
        return argmax, [problem.compute(x, dy, t) for problem in problems]

    moved = [np.moveaxis(argument, 0, 2) for argument in problems[0].arguments]
    argmax, results = run(jax.vmap(compute, 2), *moved)
    assert_same(argmax, oracle.max_pool(oracle.Windows.sliding(x.shape, **GEOMETRY), x).argmax)
    for problem, own in zip(problems, results, strict=True):
        problem.verify(own)


@each_route
@pytest.mark.parametrize("axes", [(0, None), (None, 4), (2, 1)], ids=str)
def test_vmap_over_either_operand_of_backward_and_unpool(axes, backend):
    def stack(seed, axis):
        """Three different entries, or one entry three times if it is not mapped."""
        x = sample((1 if axis is None else 3, *SHAPE), seed=seed)
        return np.broadcast_to(x, (3, *SHAPE))

    def operand(stacked, axis):
        return stacked[0] if axis is None else np.moveaxis(stacked, 0, axis)

    windows = oracle.Windows.sliding((3, *SHAPE), **GEOMETRY)
    values = oracle.max_pool(windows, stack(1, axes[0])).y.astype(np.float32)
    chosen = oracle.max_pool(windows, stack(2, axes[1]))

    def scatter(values, workspace, indices):
        dx = jax_mkl.max_pool_backward(values, workspace, SHAPE, **GEOMETRY)
        return dx, jax_mkl.max_unpool(values, indices, SHAPE[1:3])

    axes = (*axes, axes[1])
    operands = map(operand, (values, chosen.workspace, chosen.argmax), axes)
    dx, z = run(jax.vmap(scatter, axes), *operands)
    assert_close(dx, chosen.gradient(values))
    assert_same(z, oracle.max_unpool(values, chosen.argmax, SHAPE[1:3], True, np.asarray(dx))[0])


def in_scan(pool):
    return lambda x: lax.scan(lambda carry, image: (carry, pool(image)), 0, x)[1]


def in_cond(pool):
    return lambda x: lax.cond(x.max() > 0, pool, lambda x: -pool(x), x)


def in_mapped_cond(pool):
    return jax.vmap(in_cond(pool))


def in_checkpointed_scan(pool):
    return in_scan(jax.checkpoint(jax.jit(pool)))


@pytest.mark.parametrize("op", ["max_pool", "l2_pool"])
@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, in_scan, in_cond, in_mapped_cond, in_checkpointed_scan]
)
def test_derivatives_through_control_flow(wrap, op, onednn):
    problem = Problem(op, sample(SHAPE), GEOMETRY)
    problem.pool = wrap(problem.pool)
    problem.verify(run(problem.compute, *problem.arguments))


@each_route
def test_while_loop(backend):
    x, t = sample(SHAPE), sample(SHAPE, seed=1)
    geometry = {"window_shape": (2, 2), "padding": "SAME"}

    def thrice(x):
        def step(state):
            return state[0] + 1, jax_mkl.max_pool(state[1], **geometry)

        return lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]

    y, tangent = run(lambda x, t: jax.jvp(thrice, (x,), (t,)), x, t)
    for _ in range(3):
        pooled = oracle.max_pool(oracle.Windows.sliding(SHAPE, **geometry), x)
        x, t = pooled.y, pooled.tangent(t)
    assert_same(y, x, np.float32)
    assert_same(tangent, t, np.float32)


@each_route
def test_linearize_and_linear_transpose(backend):
    largest, mean = (Problem(op, sample(SHAPE), GEOMETRY) for op in ("max_pool", "avg_pool"))

    def compute(x, dy, t):
        linear = jax.linearize(largest.pool, x)[1]
        return linear(t), *(jax.linear_transpose(f, x)(dy)[0] for f in (linear, mean.pool))

    tangent, gradient, spread = run(compute, *largest.arguments)
    assert_close(tangent, largest.expected.tangent(largest.t))
    assert_close(gradient, largest.expected.gradient(largest.dy))
    assert_close(spread, mean.expected.gradient(largest.dy))


def test_an_unused_value_has_no_gradient(onednn):
    def loss(x):
        return (x * jax_mkl.max_pool_with_argmax(x, 2, padding="SAME")[1]).sum()

    x = sample(SHAPE)
    expected = oracle.max_pool(oracle.Windows.sliding(SHAPE, (2, 2), padding="SAME"), x)
    assert_same(run(jax.grad(loss), x), expected.argmax, np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_eval_shape_computes_nothing(name):
    x = jax.ShapeDtypeStruct((2**30, *SHAPE[1:]), jnp.bfloat16)
    y = jax.eval_shape(FUNCTIONS[name], x)
    spatial = (2, 3) if "adaptive" in name else (5, 4) if " and " in name else (3, 2)
    assert (y.shape, y.dtype) == ((2**30, *spatial, 3), x.dtype)
    assert jax.eval_shape(partial(value_and_vjp, FUNCTIONS[name]), x, y)[1].shape == x.shape


def test_the_backend_is_chosen_where_the_pool_is_traced():
    def loss(x, name):
        with jax_mkl.backend(name):
            return jax_mkl.max_pool(x, 2).sum()

    for inside, outside, count in [("onednn", "xla", 2), ("xla", "onednn", 0)]:
        with jax_mkl.backend(outside):
            assert len(custom_calls(jax.grad(partial(loss, name=inside)), sample(SHAPE))) == count


@pytest.mark.kernel
def test_threads_share_one_program(owner):
    geometry = {"window_shape": (3, 3), "strides": 2}
    problems = [
        Problem("max_pool", sample((4, 33, 33, 35), kind=kind), geometry, with_tangent=False)
        for kind in ("normal", "extremes")
    ]
    compiled = jax.jit(problems[0].compute).lower(*problems[0].arguments).compile()
    first = [compiled(*problem.arguments) for problem in problems]
    for problem, results in zip(problems, first, strict=True):
        problem.verify(results)

    def repeat(index):
        for _ in range(10):
            again = compiled(*problems[index % 2].arguments)
            jax.tree.map(assert_same, again, first[index % 2])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, range(4)))
