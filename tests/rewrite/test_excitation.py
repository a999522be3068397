"""Squeeze-and-excite under `accelerate`, against stock JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.libraries import library
from tests.rewrite.comparing import (
    QUICKLY,
    assert_close,
    cases,
    check,
    check_transformed,
    compare,
    conv,
    normal,
    with_gradients,
)
from tests.support import targets_in

eqx, hk, nn = library("equinox"), library("haiku"), library("flax.linen")

pytestmark = pytest.mark.usefixtures("native", "quick_compiles")

# Every axis has the same length, so that shapes alone cannot tell a wrong axis from the right one.
X, MIX, KEY = normal(8, 8, 8, 8), normal(8, 8), jax.random.key(0)
# An example has 16 times as many elements as the narrow weights, and fewer than the wide ones.
NARROW, WIDE = normal(1, 1, 8, 4), normal(3, 3, 8, 8) / 8
APART = ["channel_sum", "gate"]


def excited(x, mix):
    return x * jax.nn.sigmoid(x.mean((1, 2)) @ mix)[:, None, None]


def after_a_layer(x, mix):
    return excited(conv(x, WIDE), mix)


def projected(x, mix):
    return jnp.tanh(conv(excited(x, mix), NARROW * mix[0, 0]) + mix[1, :4])


def gated_by_pool(x, mix):
    return jnp.tanh(nn.avg_pool(x, (8, 8)) @ mix) * x


@cases(
    no_other_kernel=(excited, []),
    after_a_layer=(after_a_layer, ["conv", *APART]),
    in_the_weights=(projected, ["channel_sum", "conv+gate+bias+tanh"]),
    one_example=(lambda x, m: projected(x[:1], m), ["channel_sum", "conv+gate+bias+tanh"]),
    before_wide_weights=(lambda x, m: conv(excited(x, m), WIDE), [*APART, "conv"]),
    is_read=(lambda x, m: (y := excited(x, m), conv(y, NARROW)), [*APART, "conv"]),
    other_channels=(lambda x, m: conv(excited(x, m).swapaxes(2, 3), NARROW), [*APART, "conv"]),
    other_examples=(lambda x, m: conv(excited(x, m).swapaxes(0, 1), NARROW), [*APART, "conv"]),
    as_residual=(lambda x, m: conv(x, WIDE) + excited(x, m), [*APART, "conv+residual"]),
    pooled=(gated_by_pool, ["avg_pool", "gate"]),
)
def test_gates(function, expected):
    assert check(function, X, MIX) == expected


@cases(
    transposed_gates=(lambda x, m: x * x.mean((1, 2)).T[:, None, None], APART),
    gates_from_elsewhere=(lambda x, m: (x * m[:, None, None], x.mean((1, 2))), []),
    gates_for_pixels=(lambda x, m: x * x.mean(3, keepdims=True), []),
    mean_of_other_axes=(lambda x, m: x * x.mean((1, 3))[:, None, None], []),
)
def test_what_is_a_gate(function, expected):
    assert check(lambda x, mix: function(conv(x, WIDE), mix), X, MIX) == ["conv", *expected]


@pytest.mark.parametrize("function", [after_a_layer, projected])
def test_transformed(function):
    assert "norm_grad_sums" in check_transformed(function, X, MIX)


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from([1, 2, 3]), max_size=2),
    st.lists(st.sampled_from([2, 7]), min_size=1, max_size=3),
    st.sampled_from([2, 19]),
    st.sampled_from(["float32", "bfloat16", "float16"]),
)
def test_any_shape_and_dtype(examples, pixels, channels, dtype):
    def function(x):
        return conv(X, NARROW), jnp.cos(x.mean(range(len(examples), x.ndim - 1), keepdims=True)) * x

    x = jnp.asarray(normal(*examples, *pixels, channels), dtype)
    found = check(function, x, tolerance=2e-4 if dtype == "float32" else 3e-2)
    assert found == ["conv", *APART]


@pytest.mark.parametrize("function", [after_a_layer, projected])
def test_nan_stays_in_its_example(function):
    x = X.copy()
    x[2, 3, 4, 5] = np.nan
    assert compare(jax_mkl.accelerate(function), function, x, MIX)


def flax_block():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.silu(nn.BatchNorm(False)(nn.Conv(8, (3, 3), feature_group_count=8)(x)))
            gates = nn.sigmoid(nn.Dense(8)(x.mean((1, 2), keepdims=True)))
            return nn.Conv(4, (1, 1))(x * gates)

    return lambda v, x: Block().apply(v, x, mutable="batch_stats")[0], jax.jit(Block().init)(KEY, X)


def haiku_block():
    @hk.transform_with_state
    def block(x):
        x = jax.nn.silu(hk.BatchNorm(True, True, 0.9)(hk.DepthwiseConv2D(1, 3)(x), True))
        gates = jax.nn.sigmoid(hk.Linear(8)(jnp.mean(x, [1, 2])))
        return hk.Conv2D(4, 1)(gates[:, None, None, :] * x)

    params, state = jax.jit(block.init)(KEY, X)
    return lambda params, x: block.apply(params, state, None, x)[0], params


def equinox_block():
    """Channels-first, and written for one example."""

    def build():
        depthwise = eqx.nn.Conv2d(8, 8, 3, padding=1, groups=8, key=KEY)
        norm = eqx.nn.BatchNorm(8, "batch", mode="batch")
        return depthwise, norm, eqx.nn.Linear(8, 8, key=KEY), eqx.nn.Conv2d(8, 4, 1, key=KEY)

    layers, state = eqx.nn.make_with_state(build)()
    arrays, static = eqx.partition(layers, eqx.is_inexact_array)

    def block(arrays, x):
        depthwise, norm, mix, project = eqx.combine(arrays, static)
        unused = jax.tree.map(jnp.asarray, state)  # A state can be used only once.
        x = jax.nn.silu(norm(depthwise(x), unused)[0])
        return project(x * jax.nn.sigmoid(mix(x.mean((1, 2))))[:, None, None])

    return jax.vmap(block, (None, 0), axis_name="batch"), arrays


@pytest.mark.parametrize("build", [flax_block, haiku_block, equinox_block])
def test_libraries(build):
    expected = ["conv+bias", "batch_norm+silu", "channel_sum", "conv+gate+bias"]
    assert check(*build(), X) == expected


@pytest.mark.parametrize("function", [after_a_layer, projected])
@pytest.mark.parametrize("kind", ["explicit", "auto", "manual"])
def test_a_split_batch_is_not_gathered(function, kind):
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    mesh, split = jax.make_mesh((4,), ("devices",), axis_types=types), P("devices")
    ours = jax_mkl.accelerate(function)
    if kind == "manual":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=(split, P()), out_specs=split)

    def gradients(function):
        return jax.jit(jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1)))

    args = jax.device_put(X, NamedSharding(mesh, split)), MIX
    with jax.set_mesh(mesh):
        compiled = gradients(ours).lower(*args).compile(QUICKLY)
        actual = compiled(*args)
    assert_close(actual, gradients(function)(X, MIX))
    assert "norm_grad_sums" in targets_in(compiled)
    assert "all-gather" not in compiled.as_text()


def test_the_gradient_of_the_mean_is_a_bias_of_the_gated_layer():
    ours = jax.jit(with_gradients(jax_mkl.accelerate(projected)))
    assert "add_any" in str(ours.trace(X, MIX).jaxpr)
    assert not re.search(r"stablehlo.add .*tensor<8x8x8x8xf32>", ours.lower(X, MIX).as_text())


def test_by_default_a_kernel_sums_and_xla_multiplies():
    with jax_mkl.backend("auto"):
        ours = with_gradients(jax_mkl.accelerate(after_a_layer))
        targets = compare(ours, with_gradients(after_a_layer), normal(4, 32, 32, 8), MIX)
    assert {target for target in targets if "conv" not in target} == {"norm_grad_sums"}
