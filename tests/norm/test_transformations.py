"""Every transformation, against the same transformation of stock `jax.numpy`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.norm.support import assert_close, normal, with_gradients
from tests.support import custom_calls, targets_in

pytestmark = pytest.mark.usefixtures("onednn")


def _standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _batch(x, scale, **options):
    y, mean, var = jax_mkl.batch_norm(x, scale, scale, residual=x, activation="relu", **options)
    return y + mean * var


def _stock_batch(x, scale):
    y = jax.nn.relu(_standardized(x, (0, 1)) * scale + scale + x)
    return y + x.mean((0, 1)) * x.var((0, 1))


def _stock_group(x, scale):
    grouped = _standardized(x.reshape(*x.shape[:2], 2, -1), (1, 3))
    return jnp.clip(grouped.reshape(x.shape) * scale, -1, 1)


# Each is (ours, stock), from (x, scale) to an array like x.
OPS = {
    "batch": (_batch, _stock_batch),
    "group": (
        lambda x, scale: jax_mkl.group_norm(x, 2, scale, epsilon=1e-5, activation=(-1, 1)),
        _stock_group,
    ),
    "layer": (
        lambda x, scale: jax_mkl.layer_norm(x, scale, scale, epsilon=1e-5),
        lambda x, scale: _standardized(x, -1) * scale + scale,
    ),
    "softmax": (
        lambda x, scale: jax_mkl.softmax(x * scale),
        lambda x, scale: jax.nn.softmax(x * scale),
    ),
}
each_op = pytest.mark.parametrize("name", OPS)
X, DY = normal(0, (2, 4, 33, 6))
SCALE = normal(1, 6)
CHANNEL_CALLS = ["norm_moments", "norm_affine", "norm_grad_sums", "norm_input_grad"]
CALLS = {
    "batch": CHANNEL_CALLS,
    "group": CHANNEL_CALLS,
    "layer": ["row_norm", "row_norm_backward"],
    "softmax": ["softmax", "softmax_backward"],
}


def _compare(name, transform, *args):
    """Gives our compiled program."""
    ours, stock = OPS[name]
    compiled = jax.jit(transform(ours)).lower(*args).compile()
    assert targets_in(compiled)
    assert_close(compiled(*args), jax.jit(transform(stock))(*args))
    return compiled


def _gradients(op):
    return jax.grad(lambda x, scale: (jnp.sin(op(x, scale)) * DY).sum(), (0, 1))


@pytest.fixture(scope="module")
def expected():
    return {name: jax.jit(with_gradients(stock))(DY, X, SCALE) for name, (_, stock) in OPS.items()}


@each_op
def test_forward_mode_and_second_order(name):
    def transform(op):
        def derivatives(*args):
            forward = jax.jvp(op, args, (DY, SCALE))
            return forward, jax.jvp(_gradients(op), args, (DY, SCALE))

        return derivatives

    _compare(name, transform, X, SCALE)


@each_op
def test_reverse_over_reverse(name):
    _compare(name, lambda op: with_gradients(_gradients(op)), (DY, SCALE), X, SCALE)


@each_op
def test_a_pullback_transposes_into_the_tangent(name):
    def transform(op):
        def tangent(*args):
            y, pullback = jax.vjp(op, *args)
            return y, jax.linear_transpose(pullback, DY)((DY, SCALE))

        return tangent

    _compare(name, transform, X, SCALE)


@each_op
def test_vmap_of_gradients_is_one_call_for_each_pass(name):
    def transform(op):
        inner = jax.vmap(with_gradients(op), (None, 2, None))
        return jax.vmap(inner, (None, None, 1))

    compiled = _compare(name, transform, DY, normal(2, (4, 33, 3, 6)), normal(3, (6, 2)))
    assert sorted(targets_in(compiled)) == sorted(CALLS[name])


def test_mapped_rows_share_their_parameters():
    def transform(op):
        return with_gradients(jax.vmap(jax.vmap(op), (1, None), 1))

    _compare("layer", transform, DY, X, normal(1, (4, 6)))
    mapped = jax.make_jaxpr(jax.vmap(jax_mkl.layer_norm, (0, None)))(X, SCALE)
    assert "f32[4,6]" not in str(mapped)


@pytest.mark.parametrize("name", ["batch", "layer"])
def test_control_flow_and_checkpoint(name):
    def transform(op):
        def layers(x, scale):
            def step(x, index):
                return jax.lax.cond(index > 0, jax.checkpoint(op), jnp.add, x, scale), None

            return jax.lax.scan(step, x, jnp.arange(3))[0]

        def both(*args):
            once = jax.lax.while_loop(
                lambda state: state[0] < 1, lambda state: (1, op(state[1], SCALE)), (0, X)
            )
            return with_gradients(layers)(*args), once

        return both

    _compare(name, transform, DY, X, SCALE)


@each_op
def test_eager(name, expected):
    assert_close(with_gradients(OPS[name][0])(DY, X, SCALE), expected[name])


@pytest.mark.parametrize("staged", [lambda f: f, jax.jit], ids=["direct", "inside jit"])
def test_a_named_vmap_axis_is_the_batch(staged, expected):
    def example(x, scale):
        y, mean, var = jax_mkl.batch_norm(
            x.T, scale, scale, residual=x.T, activation="relu", axis_name="n", data_format="NCW"
        )
        return y.T + mean * var

    function = with_gradients(staged(jax.vmap(example, (0, None), axis_name="n")))
    compiled = jax.jit(function).lower(DY, X, SCALE).compile()
    assert targets_in(compiled) == CHANNEL_CALLS
    assert_close(compiled(DY, X, SCALE), expected["batch"])


def test_statistics_span_nested_vmaps_and_a_mesh_axis(expected):
    inner = jax.vmap(partial(_batch, axis_name=("n", "d", "k")), (0, None), axis_name="n")
    mapped = jax.vmap(jax.jit(inner), (0, None), axis_name="k")
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))
    sharded = jax.shard_map(jax.jit(mapped), mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    assert_close(jax.jit(with_gradients(sharded))(DY, X, SCALE), expected["batch"])


def test_a_pullback_needs_the_named_axis_too():
    def pullback(x):
        return jax.vjp(lambda x: jax_mkl.batch_norm(x, axis_name="n")[0], x)[1]

    pullbacks = jax.jit(jax.vmap(pullback, axis_name="n"))(X)
    with pytest.raises(ValueError, match="axis_name='n'"):
        jax.jit(jax.vmap(lambda f, dy: f(dy))).lower(pullbacks, DY)


def test_gradients_inside_a_named_vmap_that_a_mesh_splits(expected):
    example = with_gradients(partial(_batch, axis_name="n"))
    mesh = jax.make_mesh((2,), ("d",))
    with jax.set_mesh(mesh):
        function = jax.jit(jax.vmap(example, (0, 0, None), axis_name="n"))
        y, (dx, dscale) = function(*jax.device_put((DY, X), P("d")), SCALE)
    assert_close((y, (dx, np.asarray(dscale).sum(0))), expected["batch"])


@pytest.mark.parametrize(("name", "check_vma"), [*((name, True) for name in OPS), ("batch", False)])
def test_shard_map(name, check_vma, expected):
    op = partial(_batch, axis_name="n") if name == "batch" else OPS[name][0]
    mesh = jax.make_mesh((4,), ("n",), axis_types=(AxisType.Auto,))
    specs = {"in_specs": (P("n"), P()), "out_specs": P("n")}
    function = with_gradients(jax.shard_map(op, mesh=mesh, check_vma=check_vma, **specs))
    compiled = jax.jit(function).lower(DY, X, SCALE).compile()
    assert targets_in(compiled) == CALLS[name]
    assert_close(compiled(DY, X, SCALE), expected[name])


@pytest.mark.parametrize("name", ["batch", "group"])
def test_shard_map_over_the_parameters_alone(name):
    mesh = jax.make_mesh((2,), ("n",), axis_types=(AxisType.Auto,))

    def transform(op):
        specs = {"in_specs": (P(), P("n")), "out_specs": P("n")}
        return with_gradients(jax.shard_map(op, mesh=mesh, **specs))

    _compare(name, transform, normal(2, (8, 33, 6)), X, normal(1, 12))


def test_a_residual_may_be_split_unlike_the_input():
    mesh = jax.make_mesh((2,), ("n",))
    function = jax.jit(with_gradients(lambda x, r: jax_mkl.batch_norm(x, residual=r)[0]))
    splits = [NamedSharding(mesh, spec) for spec in (P("n"), P("n"), P(None, None, "n"))]
    stock = jax.jit(with_gradients(lambda x, r: _standardized(x, (0, 1)) + r))
    assert_close(function(*jax.device_put([DY, X, DY], splits)), stock(DY, X, DY))


@each_op
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(name, kind, expected):
    mesh = jax.make_mesh((4,), ("n",), axis_types=(kind,))
    split = NamedSharding(mesh, P("n"))
    args = *jax.device_put((DY, X), split), jax.device_put(SCALE, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(OPS[name][0])).lower(*args).compile()
        results = compiled(*args)
    assert targets_in(compiled) == CALLS[name]
    assert "all-gather" not in compiled.as_text()
    assert results[0].sharding.is_equivalent_to(split, 3)
    assert_close(results, expected[name])


@pytest.mark.parametrize("name", ["batch", "group", "layer"])
def test_sharded_channels(name, expected):
    mesh = jax.make_mesh((2, 2), ("n", "c"))
    split = NamedSharding(mesh, P("n", None, "c"))

    def op(x, scale):
        return jax.sharding.reshard(OPS[name][0](x, scale), split)

    args = *jax.device_put((DY, X), split), jax.device_put(SCALE, NamedSharding(mesh, P("c")))
    assert_close(jax.jit(with_gradients(op))(*args), expected[name])


def test_group_norm_of_few_pixels_with_its_scale_split_like_the_batch():
    split = NamedSharding(jax.make_mesh((2,), ("n",)), P("n"))
    args = DY[:, :3], X[:, :3], SCALE
    ours, stock = (jax.jit(with_gradients(op)) for op in OPS["group"])
    assert_close(ours(*jax.device_put(args, split)), stock(*args))


@each_op
def test_export_with_any_batch_size(name, expected):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 33, 6"), np.float32)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_mkl_{t}") for t in CALLS[name]]
    function = jax.jit(with_gradients(OPS[name][0]))
    exported = jax.export.export(function, disabled_checks=allowed)(x, x, SCALE)
    assert_close(exported.call(DY, X, SCALE), expected[name])


def test_other_platforms_get_the_formulas():
    def function(x, scale):
        return sum(ours(x, scale) for ours, _ in OPS.values())

    traced = jax.jit(with_gradients(function)).trace(DY, X, SCALE)
    assert "@jax_mkl" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_gradients_follow_the_backend_of_the_forward_pass():
    def function(x, scale):
        with jax_mkl.backend("xla"):
            return sum(ours(x, scale) for ours, _ in OPS.values())

    assert "@jax_mkl" not in jax.jit(with_gradients(function)).lower(DY, X, SCALE).as_text()


def test_a_frozen_batch_norm_takes_one_backward_pass():
    def function(x):
        return jax_mkl.batch_norm(x, SCALE, SCALE, SCALE, SCALE**2, activation="relu")[0]

    assert custom_calls(with_gradients(function), DY, X) == ["norm_affine", "norm_input_grad"]


@pytest.mark.parametrize("with_residual", [False, True])
def test_only_the_input_and_output_are_kept_for_the_backward_pass(with_residual):
    def function(x, scale, residual):
        residual = residual if with_residual else None
        return jax_mkl.batch_norm(x, scale, scale, residual=residual, activation="relu6")[0]

    y, pullback = jax.vjp(function, X, SCALE, DY)
    kept = [leaf for leaf in jax.tree.leaves(pullback) if np.size(leaf) > SCALE.size]
    assert len(kept) == 1 + with_residual
    assert all(np.array_equal(leaf, X) or np.array_equal(leaf, y) for leaf in kept)
