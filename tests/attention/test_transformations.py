"""Each transformation gives on our op what it gives on `jax.nn`'s."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.attention.support import assert_close, normal, sequences, with_gradients
from tests.support import targets_in

pytestmark = pytest.mark.usefixtures("native", "quick_compiles")

ARRAYS = [*sequences(batch=(4,)), normal(3, 1, 4, 20, 24)]
MASK = normal(4, 1, 1, 20, 24) > -1
OURS, STOCK = (
    partial(module.dot_product_attention, mask=MASK, is_causal=True) for module in (jax_mkl, jax.nn)
)
BOTH = ["attention", "attention_backward"]


def gradient(f):
    return jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), (0, 1, 2, 3))


def mapped(f, *which):
    """Over three multiples of each of the arrays `which`, along their second axis."""

    def run(*arrays):
        stacked = [jnp.stack([a, -a, a / 2], 1) if i in which else a for i, a in enumerate(arrays)]
        return jax.vmap(f, [1 if i in which else None for i in range(4)])(*stacked)

    return run


def scanned(f):
    return lambda query, *rest: lax.scan(lambda x, _: (f(x, *rest), None), query, length=2)[0]


# Each with the custom calls that it makes, where that is the point.
TRANSFORMATIONS = {
    "jvp": (lambda f: lambda *a: jax.jvp(f, a, a[:1] + a[2:0:-1] + a[3:]), None),
    "the bias's gradient alone": (lambda f: jax.grad(lambda *a: f(*a).sum(), 3), BOTH),
    "forward over reverse": (lambda f: lambda *a: jax.jvp(gradient(f), a, a), None),
    "reverse over reverse": (lambda f: gradient(lambda *a: gradient(f)(*a)[0]), None),
    "reverse over forward": (lambda f: gradient(lambda *a: jax.jvp(f, a, a)[1]), None),
    "grad of vmap over queries": (lambda f: gradient(mapped(f, 0)), BOTH),
    "grad of vmap over the bias": (lambda f: gradient(mapped(f, 3)), BOTH),
    "vmap of grad": (lambda f: mapped(gradient(f), 0, 1, 2), BOTH),
    "jacobian": (lambda f: jax.jacrev(lambda *a: f(*a)[0, 9, 0], (1, 3)), BOTH),
    "scan": (lambda f: gradient(scanned(f)), BOTH),
    "checkpoint": (lambda f: gradient(jax.checkpoint(f)), ["attention", *BOTH]),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    transform, calls = TRANSFORMATIONS[name]
    compiled = jax.jit(transform(OURS)).lower(*ARRAYS).compile()
    assert calls in (None, targets_in(compiled))
    assert_close(compiled(*ARRAYS), jax.jit(transform(STOCK))(*ARRAYS))


@pytest.fixture(scope="module")
def expected():
    return jax.jit(with_gradients(STOCK))(*ARRAYS)


def test_eager_gradients_keep_nothing_as_large_as_the_scores(expected):
    assert_close(with_gradients(OURS)(*ARRAYS), expected)
    _, pullback = jax.vjp(OURS, *ARRAYS)
    assert max(map(np.size, jax.tree.leaves(pullback))) == ARRAYS[0].size


@pytest.mark.parametrize("mode", ["auto", "explicit", "explicit vmap", "shard_map"])
def test_a_sharded_batch_is_not_gathered(mode, expected):
    mesh = jax.make_mesh((4,), ("n",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    specs = (P("n"), P("n"), P("n"), P())
    function = {
        "shard_map": jax.shard_map(OURS, mesh=mesh, in_specs=specs, out_specs=P("n")),
        "explicit vmap": jax.vmap(OURS, (0, 0, 0, None)),
    }.get(mode, OURS)
    arrays = jax.device_put(ARRAYS, [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(function)).lower(*arrays).compile()
        results = compiled(*arrays)
    assert targets_in(compiled) == BOTH
    assert "all-gather" not in compiled.as_text()
    assert results[0].sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert_close(results, expected)


def test_export_with_any_batch_and_lengths():
    batch, queries, keys = jax.export.symbolic_shape("batch, queries, keys")
    shapes = [(batch, queries, 4, 8), *[(batch, keys, 2, 8)] * 2]
    ours, stock = (
        with_gradients(partial(module.dot_product_attention, local_window_size=5))
        for module in (jax_mkl, jax.nn)
    )
    exported = jax_mkl.export(ours)(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
    assert "jax_mkl_attention_backward" in exported.mlir_module()
    assert_close(exported.call(*ARRAYS[:3]), jax.jit(stock)(*ARRAYS[:3]))


def test_a_traced_scale_has_a_gradient():
    def loss(module):
        attend = partial(module.dot_product_attention, *ARRAYS)
        return jax.jit(jax.value_and_grad(lambda scale: jnp.sin(attend(scale=scale)).sum()))

    assert_close(loss(jax_mkl)(0.4), loss(jax.nn)(0.4))


def test_a_traced_scale_does_not_round_a_half_type_query():
    arrays = [(4 * array).astype(jnp.bfloat16) for array in ARRAYS[:3]]
    found = jax.jit(jax_mkl.dot_product_attention)(*arrays, scale=0.353)
    expected = jax.jit(jax.nn.dot_product_attention)(*map(np.float32, arrays), scale=0.353)
    assert found.dtype == jnp.bfloat16
    assert_close(found, expected, 2**-8)


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_nothing_is_promoted_implicitly(backend):
    lengths = np.int32([3, 20, 9, 15])
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths[::-1]}
    ours, stock = (partial(f, local_window_size=3, **options) for f in (OURS, STOCK))
    strict = jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")
    with strict[0], strict[1], jax.enable_x64(), jax_mkl.backend(backend):
        found = jax.jit(gradient(ours))(*ARRAYS)
    assert_close(found, jax.jit(gradient(stock))(*ARRAYS))
