"""Transformations, nested programs, effects, state and calls outside jit."""

import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl import accelerate, explain
from tests.libraries import library
from tests.rewrite import comparing
from tests.rewrite.comparing import assert_close, compare, conv, normal, with_gradients
from tests.support import HAS_ONEDNN, custom_calls

nn, nnx = library("flax.linen"), library("flax.nnx")
eqx, optax = library("equinox"), library("optax")

pytestmark = pytest.mark.usefixtures("onednn")

X, W = normal(4, 5, 5, 3), normal(3, 3, 3, 3)
# Where it can, our own convolution also sums the statistics of the norm that follows it.
CONV_TARGETS = {"conv"} if HAS_ONEDNN else {"conv", "fused_conv"}
LAYER = ["conv" if HAS_ONEDNN else "conv+norm's statistics", "batch_norm+residual+relu"]


def layer(x, w, axis_name=None):
    norm = nn.BatchNorm(False, use_bias=False, use_scale=False, axis_name=axis_name)
    return jax.nn.relu(norm.apply({}, conv(x, w), mutable=True)[0] + x)


def pooled(x, w):
    return nn.max_pool(layer(x, w), (3, 3), (2, 2))


def mesh_of(kind):
    return jax.make_mesh((2,), ("d",), axis_types=(kind,))


def shard_mapped(function):
    body = partial(function, axis_name="d")
    return jax.shard_map(
        body, mesh=mesh_of(AxisType.Auto), in_specs=(P("d"), P()), out_specs=P("d")
    )


def with_custom_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda primals, tangents: (function(*primals), conv(tangents[0], primals[1])))
    return wrapped


def with_custom_vjp(function):
    wrapped = jax.custom_vjp(lambda x, w: function(x, w))
    wrapped.defvjp(lambda x, w: (function(x, w), w), lambda w, g: (conv(g, w), 2 * w))
    return wrapped


def squared(function):
    return lambda *args: jnp.square(function(*args)).mean()


TRANSFORMATIONS = {
    "jit": lambda f: jax.jit(lambda x, w: f(x * np.float32([1, 2, 3]), w)),
    "scan": lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0],
    "cond": lambda f: lambda x, w: lax.cond(x.max() > 0, f, lambda x, _: x, x, w),
    "checkpoint": jax.checkpoint,
    "shard_map": shard_mapped,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "vmap": lambda f: (
        lambda x, w: jax.vmap(partial(f, w=w, axis_name="b"), axis_name="b")(x[:, None])
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation_in_either_order(name):
    transform = TRANSFORMATIONS[name]
    stock = with_gradients(transform(layer))
    for accelerated in (accelerate(transform(layer)), transform(accelerate(layer))):
        targets = compare(with_gradients(accelerated), stock, X, W)
        assert CONV_TARGETS & set(targets)
        # A forward-mode rule gets the single-op rules alone.
        assert "norm_affine" in targets or name == "custom_jvp"


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x, w: lax.fori_loop(0, (x.max() > 0) + 1, lambda _, x: f(x, w), x),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x**2, w**2)),
        lambda f: lambda x, w: jax.grad(squared(jax.grad(squared(f), 1)))(x, w),
        lambda f: lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, w**2])),
    ],
    ids=["while", "jvp", "second_order", "ensemble"],
)
def test_other_transformations(transform):
    def both(x, w):
        return accelerate(transform(layer))(x, w), transform(accelerate(layer))(x, w)

    assert CONV_TARGETS & set(compare(both, lambda *args: (transform(layer)(*args),) * 2, X, W))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch(kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        x = jax.device_put(X, NamedSharding(mesh, P("d")))
        ours, stock = (jax.value_and_grad(squared(f)) for f in (accelerate(pooled), pooled))
        assert {"conv", "norm_affine", "max_pool"} <= set(compare(ours, stock, x, W))


def test_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 5, 3"), "float32")
    assert jax.eval_shape(accelerate(pooled), shape, W).shape == (shape.shape[0], 2, 2, 3)


def test_no_tracer_outlives_the_call():
    seen = {}
    function = accelerate(lambda x: seen.setdefault("y", conv(x, W)))
    with jax.checking_leaks():
        y = function(X)
    assert_close([y, seen["y"]], [conv(X, W)] * 2)


def test_around_a_gradient_a_pool_runs_forward_once():
    step = jax.value_and_grad(squared(pooled), (0, 1))
    targets = compare(accelerate(step), step, X, W)
    assert [name for name in targets if "pool" in name] == ["max_pool", "max_pool_backward"]
    assert {"conv_input_grad", "conv_filter_grad"} <= set(targets)
    assert not explain(step, X, W).advice
    assert not explain(jax.grad(accelerate(squared(pooled))), X, W).advice


def test_effects_keep_their_order():
    seen = []

    def function(x, gain):
        mean = x.mean((0, 1, 2))
        jax.debug.callback(lambda _: seen.append("mean"), mean, ordered=True)
        gain[...] = mean
        gain[...] *= 2
        jax.debug.callback(lambda: seen.append("gain"), ordered=True)
        return (x - mean) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * gain[...]

    expected = (X - X.mean((0, 1, 2))) / X.std((0, 1, 2)) * 2 * X.mean((0, 1, 2))
    for wrapped in (accelerate(function), jax.jit(accelerate(function))):
        gain = jax.new_ref(jnp.zeros(3))
        assert_close((wrapped(X, gain), gain[...]), (expected, 2 * X.mean((0, 1, 2))))
    jax.effects_barrier()
    assert seen == ["mean", "gain"] * 2


def test_leaves_that_are_not_arrays_are_static():
    def function(x, mode, *, repeats):
        return {"y": [conv(x, W)] * repeats if mode == "conv" else None, "mode": mode}

    result = accelerate(function)(X, "conv", repeats=2)
    assert result["mode"] == "conv"
    assert_close(result["y"], [conv(X, W)] * 2)


def test_eager_calls_compile_once_and_see_new_values():
    compilations = []
    settings = types.SimpleNamespace(w=W.copy(), shift=1.0)

    def function(x, count):
        return jax.nn.relu(conv(x, settings.w)) * count + settings.shift

    def listen(event, *_, **__):
        compilations.extend([event] * event.endswith("backend_compile_duration"))

    def compiles(count):
        count = jnp.float32(count)
        expected, before = function(X, count), len(compilations)
        assert_close(accelerate(function)(X, count), expected)
        return len(compilations) - before

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert compiles(1) == 1
        settings.w *= 2
        assert compiles(2) == 0
        settings.shift = 5.0
        assert compiles(2) == 1
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_eager_gradient_uses_the_current_custom_rule():
    def function(x, factor):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
        return identity(x)

    assert [jax.grad(accelerate(function))(1.0, factor) for factor in (2, 3)] == [2, 3]


def test_plain_state_is_written_back():
    log, total, record = [], 0, {"pair": (0, "kept")}

    def function(x, record):
        nonlocal total
        total += jnp.sum(x)
        log.append(jnp.max(x))
        record["pair"] = jnp.min(x), record["pair"][1]
        return record

    x = jnp.arange(1.0, 4.0)
    assert accelerate(function)(x, record) is record
    explain(function, 2 * x, record)
    assert (total, log, record) == (6, [3], {"pair": (1, "kept")})


def test_results_keep_their_identity_and_order():
    holder = types.SimpleNamespace()

    def function(x):
        holder.made = {"z": x + 1, 0: jax.vjp(jnp.square, x)[1]}
        shared = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        return holder.made, nnx.Sequential(shared, shared), jax.tree_util.Partial(jnp.add, -x)

    made, tied, subtract = accelerate(function)(jnp.float32(3))
    assert made is holder.made
    assert list(made) == ["z", 0]
    assert (made["z"], *made[0](1.0), subtract(5)) == (4, 6, 2)
    assert tied.layers[0] is tied.layers[1]
    tied.layers[0].mean[...] += 1
    assert tied.layers[1].mean[...].tolist() == [1, 1]


def test_result_that_cannot_be_written_to():
    class Frozen:
        def __init__(self, x):
            self.fields = types.MappingProxyType({"x": x})

    jax.tree_util.register_pytree_node(
        Frozen, lambda item: ([item.fields["x"]], None), lambda _, leaves: Frozen(*leaves)
    )
    frozen, plain = accelerate(lambda x: (Frozen(x + 1), -x))(jnp.float32(3))
    assert (frozen.fields["x"], plain) == (4, -3)


def test_decorating_a_compact_method():
    class Model(nn.Module):
        @accelerate
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(False)(x)

    variables = jax.eval_shape(Model().init, jax.random.key(0), X)
    assert variables["batch_stats"]["BatchNorm_0"]["mean"].shape == (3,)


LOG = []


def test_state_in_classes_modules_and_methods_globals(monkeypatch):
    class Base:
        total = 0

        def log(self, x):
            LOG.append(x.max())

    class Counter(Base):
        def __call__(self, x):
            Base.total += x.sum()
            comparing.lowest += x.min()
            self.log(x)

    monkeypatch.setattr(comparing, "lowest", 0, raising=False)
    x = jnp.arange(1.0, 4.0)
    accelerate(Counter())(x)
    explain(Counter(), x)
    assert (Base.total, comparing.lowest, *LOG) == (6, 1, 3)


def nnx_network():
    class Network(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.conv = nnx.Conv(3, 4, (3, 3), use_bias=False, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            y = self.dropout(self.norm(self.conv(x)))
            self.peak = nnx.Intermediate(y.max())
            return y

    return Network()


def variables(*objects):
    leaves = jax.tree.leaves(nnx.state(objects))
    return [leaf for leaf in leaves if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]


def test_nnx_state_is_written_back():
    def train(wrap):
        model = nnx_network()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)

        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: model(X).std())(model))

        wrap(step)(model, optimizer)
        wrap(lambda: step(model, optimizer))()
        wrap(model)(X)
        return variables(model, optimizer)

    assert_close(train(accelerate), train(lambda function: function))


def test_failure_and_explain_leave_state_alone():
    def fail(model):
        model(X)
        raise KeyError

    model = nnx_network()
    with pytest.raises(KeyError):
        accelerate(fail)(model)
    explain(model, X)
    assert_close(variables(model), variables(nnx_network()))
    model(X)


def test_explain_gives_back_the_arrays_that_were_moved_or_used_up():
    index = eqx.nn.StateIndex(jnp.zeros(2))
    state, record = eqx.nn.State(index), {"old": jnp.zeros(2), "new": jnp.ones(2)}

    def function(state, record, repeats):
        record["old"] = record.pop("new")
        return state.set(index, state.get(index) + 1), [conv(X, W) for _ in range(repeats)]

    assert len(explain(lambda n: function(state, record, n), np.int64(2))) == 2
    assert_close(
        (state.get(index), record),
        (np.zeros(2, "f"), {"old": np.zeros(2, "f"), "new": np.ones(2, "f")}),
    )


def test_state_out_of_reach_raises():
    models = iter([nnx_network()])
    with pytest.raises(Exception, match="Pass the module as an argument"):
        accelerate(lambda x: next(models)(x))(X)


def test_what_has_no_kernel_is_left_alone():
    x, w = (X * 9).astype(np.int32), (W * 9).astype(np.int32)
    assert not custom_calls(accelerate(conv), x, w)
    assert ["int32" in row.reason for row in explain(conv, x, w)] == [True]
    with jax_mkl.backend("xla"):
        assert not custom_calls(accelerate(pooled), X, W)


def test_explain():
    def model(x, w):
        with jax.named_scope("<stem>"):
            return jnp.maximum(layer(x, w) + conv(x, w), 0)

    report = explain(accelerate(model), jax.ShapeDtypeStruct(X.shape, X.dtype), w=W)
    assert ["+".join([row.op, *row.fused]) for row in report] == [*LAYER, "conv+residual"]
    assert [array.shape for array in report[0].inputs] == [X.shape, W.shape]
    assert all(text in str(report) for text in (report[0].kernel, "f32[4,5,5,3]", "jax.nn.relu"))
    assert "<td>&lt;stem&gt;</td>" in report._repr_html_()
    (own,) = explain(partial(jax_mkl.conv, activation="relu"), X, W)
    assert (own.op, own.fused) == ("conv", ("relu",))
    block = jax.checkpoint(layer)
    assert len(explain(lambda x: block(block(x, W), W), X)) == 2 * len(LAYER)
    assert "no convolution" in str(explain(jnp.sin, X))


@pytest.mark.parametrize("function", [accelerate, explain])
def test_not_a_function(function):
    with pytest.raises(TypeError, match=f"{function.__name__}: fn must be callable, got 3"):
        function(3)


@pytest.mark.parametrize(
    ("policy", "recomputed"),
    [("nothing_saveable", 2), ("dots_with_no_batch_dims_saveable", 1), ("dots_saveable", 0)],
)
def test_checkpoint_policies_that_save_products_save_ours(onednn, policy, recomputed):
    def loss(w, matrix):
        features = jnp.sin(conv(normal(1, 16, 16, 2), w))
        return jnp.sin(jnp.dot(features, matrix, precision="highest")).sum()

    def gradient(wrap):
        saving = jax.checkpoint(loss, policy=getattr(jax.checkpoint_policies, policy))
        return jax.value_and_grad(wrap(saving), (0, 1))

    arguments = normal(3, 3, 2, 256), normal(256, 256) / 16
    ours = gradient(jax_mkl.accelerate)
    compare(ours, gradient(lambda function: function), *arguments)
    assert jax.jit(ours).lower(*arguments).as_text().count("@jax_mkl_conv(") == 2 + recomputed
