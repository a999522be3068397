"""Pools on several devices."""

import itertools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.sweep.oracles import pool as oracle
from tests.pool.checks import Problem, assert_close, assert_same, sample, value_and_vjp
from tests.support import run, targets_in

pytestmark = pytest.mark.usefixtures("quick_compiles")

each_route = pytest.mark.parametrize("backend", ["onednn", "xla"], indirect=True)
each_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)

GEOMETRY = {"window_shape": (3, 3), "strides": 2, "padding": "SAME"}
SHAPE = (4, 8, 8, 6)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


class EveryPool:
    """All of the ops and their derivatives, as one function."""

    def __init__(self, shape):
        x = sample(shape)
        self.problems = [
            Problem("max_pool", x, GEOMETRY),
            Problem("avg_pool", x, GEOMETRY, {"activation": "relu", "count_include_pad": False}),
            Problem("l2_pool", x, GEOMETRY),
            Problem("adaptive_max_pool", x, {"output_size": (6, 2)}),
            Problem("adaptive_avg_pool", x, {"output_size": (6, 2)}),
        ]
        self.arguments = [problem.arguments for problem in self.problems]

    def __call__(self, arguments):
        y, indices = jax_mkl.max_pool_with_argmax(arguments[0][0], **GEOMETRY)
        pairs = zip(self.problems, arguments, strict=True)
        return [p.compute(*own) for p, own in pairs], jax_mkl.max_unpool(y, indices, (8, 8))

    def verify(self, results):
        for problem, own in zip(self.problems, results[0], strict=True):
            problem.verify(own)
        x, pooled = self.problems[0].x, self.problems[0].expected
        assert_same(results[1], oracle.max_unpool(pooled.y, pooled.argmax, (8, 8), True, x)[0], "f")


@pytest.mark.parametrize(
    ("backend", "kind", "batch_axes"),
    [
        *itertools.product(["onednn"], [AxisType.Auto, AxisType.Explicit], [1, 2]),
        ("xla", AxisType.Auto, 1),
        ("xla", AxisType.Explicit, 2),
    ],
    indirect=["backend"],
)
def test_a_split_batch_stays_split(backend, kind, batch_axes):
    shape, spec = (SHAPE, P(("a", "b"))) if batch_axes == 1 else ((2, *SHAPE), P("a", "b"))
    pools, sharding = EveryPool(shape), NamedSharding(mesh_of(kind), spec)
    arguments = jax.device_put(pools.arguments, sharding)
    compiled = jax.jit(pools.__call__).lower(arguments).compile()
    results = compiled(arguments)
    pools.verify(results)
    assert bool(targets_in(compiled)) == (backend == "onednn")
    assert not re.findall("all-gather|all-to-all|all-reduce|collective-permute", compiled.as_text())
    for result in jax.tree.leaves(results):
        assert result.sharding.is_equivalent_to(sharding, len(shape))


@each_mesh
def test_split_rows_and_channels(kind, onednn):
    pools, mesh = EveryPool(SHAPE), mesh_of(kind)
    arguments = [
        # A cotangent has the sharding of its result, of which only the batch can be split.
        jax.device_put(own, tuple(NamedSharding(mesh, spec) for spec in (split, P(), split)))
        for own in pools.arguments
        for split in [P(None, "a", None, "b")]
    ]
    with jax.set_mesh(mesh):
        pools.verify(run(pools.__call__, arguments))


def test_eager_and_mapped_on_an_explicit_mesh(onednn):
    problem = Problem("max_pool", sample(SHAPE), GEOMETRY)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        arguments = jax.device_put(problem.arguments, P("a"))
        for results in problem.compute(*arguments), run(jax.vmap(problem.compute), *arguments):
            problem.verify(results)
            assert jax.typeof(results["gradient"]).sharding.spec == P("a", None, None, None)


@each_route
def test_shard_map(backend):
    pools, mesh, spec = EveryPool(SHAPE), mesh_of(AxisType.Auto), P("a", None, None, "b")
    mapped = jax.shard_map(pools.__call__, mesh=mesh, in_specs=spec, out_specs=spec)
    pools.verify(run(mapped, pools.arguments))


@each_route
def test_a_shared_operand_of_shard_map_gets_the_sum_of_its_gradients(backend):
    x = sample(SHAPE)
    pooled = oracle.max_pool(oracle.Windows.sliding(SHAPE, **GEOMETRY), x)
    shared, dz = sample((1, 4, 4, 6), seed=1), sample(SHAPE, seed=2)

    def scatter(values, workspace, indices):
        dx = jax_mkl.max_pool_backward(values, workspace, (1, *SHAPE[1:]), **GEOMETRY)
        return dx + jax_mkl.max_unpool(values, indices, (8, 8))

    split = P(("a", "b"))
    mesh = mesh_of(AxisType.Auto)
    mapped = jax.shard_map(scatter, mesh=mesh, in_specs=(P(), split, split), out_specs=split)

    def compute(shared, dz, *choices):
        return value_and_vjp(lambda values: mapped(values, *choices), shared, dz)

    z, gradient = run(compute, shared, dz, pooled.workspace, pooled.argmax)
    values = np.broadcast_to(shared, pooled.y.shape)
    unpooled, slopes = oracle.max_unpool(values, pooled.argmax, (8, 8), True, dz)
    assert_close(z, pooled.gradient(values) + unpooled)
    assert_close(gradient, (pooled.tangent(dz) + slopes).sum(0, keepdims=True))
