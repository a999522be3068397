"""Every transformation gives what it gives for stock lax, with the fewest calls."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.conv.oracle import assert_close, random, stock_conv
from tests.support import custom_calls, run, targets_in

OPERANDS = random((4, 7, 6)), random((3, 3, 4), 1), random(4, 2), random((4, 4, 4), 3)
ALL = (0, 1, 2, 3)


def layer_of(conv, activation="relu"):
    def layer(x, w, bias, residual):
        return conv(x, w, bias, residual=residual, strides=2, groups=2, activation=activation)

    return layer


def loss_of(layer):
    return lambda *operands: jnp.sum(layer(*operands) ** 2)


def gradient_of(layer, argnums=ALL):
    return jax.grad(loss_of(layer), argnums)


def norm_of_gradient(layer):
    return lambda *a: sum(jnp.sum(jnp.sin(part)) for part in gradient_of(layer)(*a))


def in_scan(layer):
    def scanned(x, w, bias, residual):
        return lax.scan(lambda r, _: (layer(x, w, bias, r), None), residual, length=2)[0]

    return scanned


def in_while_loop(layer):
    def looped(*operands):
        def step(state):
            return state[0] + 1, layer(*operands[:3], state[1])

        return lax.while_loop(lambda state: state[0] < 2, step, (0, operands[3]))[1]

    return looped


TRANSFORMATIONS = {
    "bias alone": lambda f: gradient_of(f, 2),
    "residual alone": lambda f: gradient_of(f, 3),
    "jvp": lambda f: lambda *a: jax.jvp(f, a, tuple(map(jnp.cos, a))),
    "reverse over reverse": lambda f: jax.grad(norm_of_gradient(f), ALL),
    "forward over reverse": lambda f: lambda *a: jax.jvp(gradient_of(f), a, a),
    "hessian": lambda f: jax.hessian(loss_of(f), (1, 2)),
    "scan": lambda f: gradient_of(in_scan(f)),
    "while_loop": lambda f: lambda *a: jax.jvp(in_while_loop(f), a, a),
    "cond": lambda f: gradient_of(lambda *a: lax.cond(a[2][0] < 9, f, lambda *a: a[3], *a)),
    "checkpoint": lambda f: gradient_of(jax.checkpoint(f)),
}


def assert_matches_stock(transform, operands=OPERANDS):
    actual = run(transform(layer_of(jax_mkl.conv)), *operands)
    assert_close(actual, jax.jit(transform(layer_of(stock_conv)))(*operands))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(native, name):
    assert_matches_stock(TRANSFORMATIONS[name])


def test_eager_and_eval_shape(native):
    ours, stock = (gradient_of(layer_of(conv)) for conv in (jax_mkl.conv, stock_conv))
    assert_close(ours(*OPERANDS), jax.jit(stock)(*OPERANDS))
    assert jax.eval_shape(ours, *OPERANDS) == jax.eval_shape(stock, *OPERANDS)


def mapped_operands(axes, operands=OPERANDS, size=3):
    return [
        array if axis is None else random((*array.shape[:axis], size, *array.shape[axis:]), 5)
        for array, axis in zip(operands, axes, strict=True)
    ]


@pytest.mark.parametrize(
    "axes",
    [
        (2, None, None, None),
        (None, 3, None, None),
        (None, None, 1, None),
        (None, None, None, 1),
        (0, 1, 0, 3),
    ],
)
def test_vmap_is_one_call_per_direction(native, axes):
    operands = mapped_operands(axes)
    assert_matches_stock(lambda f: jax.vmap(gradient_of(f), axes), operands)
    step = jax.vmap(gradient_of(layer_of(jax_mkl.conv)), axes)
    compiled = jax.jit(step).lower(*operands).compile()
    assert sorted(targets_in(compiled)) == ["conv", "conv_filter_grad", "conv_input_grad"]
    assert " while(" not in compiled.as_text()


@pytest.mark.parametrize("order", [1, -1])
def test_nested_vmap_inside_grad(backend, order):
    outer, inner = [(0, None, None, 0), (None, 0, 0, None)][::order]
    operands = mapped_operands(outer, mapped_operands(inner), 2)
    assert_matches_stock(lambda f: gradient_of(jax.vmap(jax.vmap(f, inner), outer)), operands)


@pytest.mark.kernel
@pytest.mark.parametrize(("size", "pixels"), [(8, 8), (3, 48)], ids=["shared out", "in turn"])
def test_ensembles_on_several_threads(native, size, pixels):
    x, w = random((size, 2, pixels, pixels, 32)), random((size, 3, 3, 32, 32), 1)
    actual = run(jax.vmap(gradient_of(jax_mkl.conv, (0, 1))), x, w)
    stock = jax.jit(gradient_of(stock_conv, (0, 1)))
    assert_close(actual, [np.stack(parts) for parts in zip(*map(stock, x, w), strict=True)])


def test_vmap_over_nothing(backend):
    operands = mapped_operands((0, 0, 0, 0), size=0)
    gradients = run(jax.vmap(gradient_of(layer_of(jax_mkl.conv))), *operands)
    assert [g.shape for g in gradients] == [a.shape for a in operands]


def test_the_bias_gradient_comes_with_the_filter_gradient(native):
    def filter_grad_line(argnums):
        gradient = gradient_of(layer_of(jax_mkl.conv))
        step = jax.jit(lambda *a: itemgetter(*argnums)(gradient(*a)))
        text = step.lower(*OPERANDS).as_text()
        assert "stablehlo.reduce" not in text
        return next(line for line in text.splitlines() if "jax_mkl_conv_filter_grad" in line)

    assert "tensor<4xf32>" in filter_grad_line((1, 2))
    assert "tensor<4xf32>" not in filter_grad_line((1,))


def test_the_backward_pass_follows_the_backend_of_the_forward_pass():
    def loss(*operands):
        with jax_mkl.backend("xla"):
            return loss_of(layer_of(jax_mkl.conv))(*operands)

    with jax_mkl.backend("native"):
        assert not custom_calls(jax.grad(loss, ALL), *OPERANDS)


SPECS = (P("data"), P(), P(), P("data"))


def test_shard_map_sums_the_weight_gradients(native):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    sharded = partial(jax.shard_map, mesh=mesh, in_specs=SPECS, out_specs=P("data"))
    actual = run(gradient_of(sharded(layer_of(jax_mkl.conv))), *OPERANDS)
    assert_close(actual, jax.jit(gradient_of(layer_of(stock_conv)))(*OPERANDS))


def general(x, w, bias, *, residual, **_):
    numbers = ("NWC", "WIO", "NWC")
    y = jax_mkl.conv_general_dilated(x, w, (2,), "SAME", None, None, numbers, 2)
    return jax.nn.relu(y + bias + residual)


@pytest.mark.parametrize(
    ("axis_type", "conv", "argnums"),
    [
        (AxisType.Auto, jax_mkl.conv, ALL),
        (AxisType.Explicit, jax_mkl.conv, ALL),
        (AxisType.Explicit, jax_mkl.conv, (2,)),
        (AxisType.Explicit, general, ALL),
    ],
)
def test_sharded_jit(native, axis_type, conv, argnums):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    operands = jax.device_put(OPERANDS, tuple(NamedSharding(mesh, spec) for spec in SPECS))
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient_of(layer_of(conv), argnums)).lower(*operands).compile()
        actual = compiled(*operands)
    assert targets_in(compiled)
    assert "all-gather" not in compiled.as_text()
    assert_close(actual, jax.jit(gradient_of(layer_of(stock_conv), argnums))(*OPERANDS))


def test_export_with_a_symbolic_batch(native):
    (batch,) = jax.export.symbolic_shape("batch")
    x, w = random((5, 9, 6)), random((3, 6, 4), 1)
    names = ("conv", "conv_input_grad", "conv_filter_grad")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_mkl_{name}") for name in names]
    exported = jax.export.export(
        jax.jit(gradient_of(jax_mkl.conv, (0, 1))), disabled_checks=allowed
    )(jax.ShapeDtypeStruct((batch, 9, 6), x.dtype), w)
    assert "jax_mkl_conv_filter_grad" in exported.mlir_module()
    assert_close(exported.call(x, w), jax.jit(gradient_of(stock_conv, (0, 1)))(x, w))


def test_auto_leaves_tiny_problems_to_xla_and_takes_layers():
    def calls(x_shape, w_shape):
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (x_shape, w_shape))
        return custom_calls(jax.vmap(gradient_of(jax_mkl.conv, (0, 1)), (0, None)), *shapes)

    assert not calls((4, 2, 2, 1), (2, 2, 1, 1))
    assert len(calls((4, 32, 32, 16), (3, 3, 16, 32))) == 3
