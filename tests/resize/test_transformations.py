"""`resize` under JAX's transformations, and on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.sweep.oracles import resize as oracle
from tests.rewrite.comparing import assert_close, normal
from tests.support import custom_calls, run, targets_in

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(4, 5, 9, 2)
ROWS, COLUMNS = (oracle.matrix(*pair, "cubic").astype(np.float32) for pair in [(5, 8), (9, 4)])


def ours(x):
    return jax_mkl.resize(x, (8, 4), "cubic")


def dense(x):
    return jnp.einsum("ph,qw,...hwc->...pqc", ROWS, COLUMNS, x)


def stock(x):
    return jax.image.resize(x, (len(x), 8, 4, 2), "cubic")


def gradient(resize):
    return jax.grad(lambda x: jnp.sin(resize(x)).sum())


TRANSFORMATIONS = {
    "forward over reverse": lambda f: lambda x: jax.jvp(gradient(f), [x], [x[::-1]]),
    "reverse over reverse": lambda f: gradient(gradient(f)),
    "transpose": lambda f: lambda x: jax.linear_transpose(f, x)(dense(x)),
    "per-example gradients": lambda f: jax.vmap(gradient(f)),
    "checkpoint": lambda f: gradient(jax.checkpoint(lambda x: jnp.tanh(f(x)))),
    "scan": lambda f: gradient(lambda x: jax.lax.map(f, x)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation(native, name):
    transform = TRANSFORMATIONS[name]
    assert_close(run(transform(ours), X), jax.jit(transform(dense))(X), 1e-5)


def test_vmap_is_one_call_over_any_axis(native):
    x, mapped = normal(5, 3, 9, 4, 2), jax.vmap(jax.vmap(ours, 1), 3, 2)
    assert custom_calls(mapped, x) == ["resize"]
    assert_close(mapped(x), jax.vmap(jax.vmap(dense, 1), 3, 2)(x), 1e-5)


def test_an_integer_image_has_no_derivative():
    labels = np.arange(4).reshape(1, 4, 1)
    assert jax.grad(lambda s: (s * jax_mkl.resize(labels, 8, "nearest")).sum())(1.0) == 12


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
@pytest.mark.parametrize(
    ("backend", "resize"),
    [("native", ours), ("xla", ours), ("native", jax_mkl.accelerate(stock))],
    indirect=["backend"],
    ids=["kernel", "formula", "stock"],
)
def test_a_split_batch_stays_split(backend, resize, kind):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Explicit if kind == "shard_map" else kind,))
    x = jax.device_put(X, NamedSharding(mesh, P("a")))
    if kind == "shard_map":
        resize = jax.shard_map(resize, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda x: (resize(x), gradient(resize)(x))).lower(x).compile()
        results = compiled(x)
    assert set(targets_in(compiled)) == ({"resize"} if backend == "native" else set())
    assert "all-gather" not in compiled.as_text()
    assert all(result.sharding.is_equivalent_to(x.sharding, 4) for result in results)
    assert_close(results, (dense(X), gradient(dense)(X)), 1e-5)


@pytest.mark.parametrize(
    "resize",
    [ours, jax_mkl.accelerate(lambda x: jax.image.resize(x, (x.shape[0], 8, 4, 2), "cubic"))],
    ids=["ours", "stock"],
)
def test_export_for_any_batch(native, resize):
    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 9, 2"), np.float32)
    program = jax.export.deserialize(jax_mkl.export(gradient(resize))(image).serialize())
    assert program.mlir_module().count("@jax_mkl_resize") == 2
    assert_close(program.call(X), gradient(dense)(X), 1e-5)
