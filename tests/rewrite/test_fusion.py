"""Norms, sums and concatenations that move into neighbouring kernels when a program is compiled."""

import contextlib
import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.sweep import fused, worker
from jax_mkl.sweep.oracles.conv import Convolution
from tests.rewrite.comparing import QUICKLY, assert_close, enabled, kernels_in, normal

pytestmark = pytest.mark.usefixtures("native")

PASSES = [None, "moments", "affine", "grad_sums", "input_grad"]


def calls_in(lowered):
    """How often each custom call is made. A fused one is named by its stages, in their order."""

    def describe(target, attributes):
        def number(name):
            return int(re.search(rf"\b{name} = (?:array<i64: |dense<\[?)(\d+)", attributes)[1])

        if target != "fused_conv":
            return target
        layer = ["conv", "conv_input_grad", "conv_filter_grad"][number("direction")]
        source, factor, tally = (PASSES[number(role)] for role in ("source", "factor", "tally"))
        return ">".join(filter(None, [source, factor, layer, tally]))

    return Counter(describe(*call) for call in kernels_in(lowered))


def conv(x, w, stride=1):
    return lax.conv_general_dilated(
        x,
        w,
        (stride, stride),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // w.shape[2],
    )


def norm(x, axes=(0, 1, 2), axis_name=None):
    def mean(values):
        local = values.mean(axes, keepdims=True)
        return lax.pmean(local, axis_name) if axis_name else local

    centred = x - mean(x)
    scale, bias = (wave(jnp.arange(1.0, x.shape[-1] + 1)) for wave in (jnp.sin, jnp.cos))
    return centred * lax.rsqrt(mean(centred * centred) + 1e-3) * scale + bias


def group_norm(x):
    groups = x.reshape(*x.shape[:-1], 4, -1)
    centred = groups - groups.mean((1, 2, 4), keepdims=True)
    groups = centred * lax.rsqrt((centred * centred).mean((1, 2, 4), keepdims=True) + 1e-3)
    return groups.reshape(x.shape) * jnp.sin(jnp.arange(1.0, x.shape[-1] + 1))


def inverted_residual(weights, x, activation=jax.nn.relu6, norm=norm):
    expand, depthwise, project = weights
    y = activation(norm(conv(x, expand)))
    y = activation(norm(conv(y, depthwise)))
    return norm(conv(y, project)) + x


WEIGHTS = normal(1, 1, 16, 40), normal(3, 3, 1, 40), normal(1, 1, 40, 16)
X = normal(8, 9, 7, 16)


def step_of(block):
    def loss(weights, x):
        y = block(weights, x)
        return (y * normal(*y.shape[1:], seed=5)).sum(), y

    return jax.grad(loss, (0, 1), has_aux=True)


def check(function, *args, tolerance=2e-4):
    """It must give what stock JAX gives. Gives its custom calls."""
    lowered = jax.jit(jax_mkl.accelerate(function)).lower(*args)
    expected = jax.jit(function).lower(*args).compile(QUICKLY)(*args)
    assert_close(lowered.compile(QUICKLY)(*args), expected, tolerance)
    return calls_in(lowered)


@pytest.mark.parametrize("activation", [jax.nn.relu6, jax.nn.silu])
@pytest.mark.parametrize(
    "norm",
    [norm, functools.partial(norm, axes=(1, 2)), group_norm],
    ids=["batch norm", "instance norm", "group norm"],
)
def test_only_the_last_norm_of_an_inverted_residual_makes_passes_of_its_own(activation, norm):
    block = functools.partial(inverted_residual, activation=activation, norm=norm)
    assert check(step_of(block), WEIGHTS, X) == {
        "conv>moments": 1,
        "affine>conv>moments": 2,
        "norm_affine": 1,
        "norm_grad_sums": 1,
        "input_grad>conv_input_grad>grad_sums": 2,
        "input_grad>conv_input_grad": 1,
        "affine>input_grad>conv_filter_grad": 2,
        "input_grad>conv_filter_grad": 1,
    }


def test_the_line_gives_the_same_fusions_wherever_it_stands():
    def lowered(function):
        return calls_in(jax.jit(function).lower(WEIGHTS, X))

    inside = lowered(step_of(jax_mkl.accelerate(inverted_residual)))
    assert inside["affine>conv>moments"] == 2
    assert lowered(jax_mkl.accelerate(step_of(inverted_residual))) == inside
    with enabled():
        assert lowered(step_of(inverted_residual)) == inside


def test_an_accelerated_call_does_not_change_the_programs_after_it():
    def by_hand(w, x):
        return jax_mkl.batch_norm(jax_mkl.conv(x, w))

    assert "conv>moments" in calls_in(jax.jit(jax_mkl.accelerate(by_hand)).lower(WEIGHTS[0], X))
    assert "norm_moments" in calls_in(jax.jit(by_hand).lower(WEIGHTS[0], X))


def test_residual_blocks_add_their_gradients_in_a_kernel():
    def blocks(weights, x):
        x = jax.nn.relu(norm(conv(x, weights[0])))
        for w in weights[1:]:
            x = jax.nn.relu(norm(conv(x, w)) + x)
        return x

    weights = [normal(3, 3, 16, 16, seed=seed) for seed in range(3)]
    calls = check(step_of(blocks), weights, X)
    assert (calls["conv>moments"], calls["conv_input_grad>grad_sums"]) == (3, 2)
    text = jax.jit(jax_mkl.accelerate(step_of(blocks))).lower(weights, X).as_text()
    assert not re.search(r"stablehlo.add .*tensor<8x9x7x16xf32>", text)


@pytest.mark.parametrize("new_first", [False, True])
def test_a_dense_block_reads_each_channel_once_for_its_statistics(new_first):
    def block(weights, x):
        for w in weights:
            parts = [x, conv(jax.nn.relu(norm(x)), w)]
            x = jnp.concatenate(parts[::-1] if new_first else parts, -1)
        return norm(x)

    weights = [normal(1, 1, inputs, 12) for inputs in (16, 28, 40)]
    calls = check(step_of(block), weights, X)
    assert (calls["norm_moments"], calls["affine>conv>moments"], calls["concatenate"]) == (1, 3, 3)
    text = jax.jit(jax_mkl.accelerate(step_of(block))).lower(weights, X).as_text()
    assert not re.search(r"stablehlo.add .*tensor<8x9x7x\d+xf32>", text)


def test_a_norm_that_something_else_reads_is_stored():
    def block(weights, x):
        y = jax.nn.relu(norm(x))
        return conv(y, weights[0])[..., :16] * y

    calls = check(step_of(block), WEIGHTS, X)
    assert (calls["norm_affine"], calls["conv"]) == (1, 1)


def test_a_gradient_that_something_else_reads_is_not_overwritten():
    def both(weights, x):
        y, first = jax.vjp(lambda x: jax.nn.silu(norm(x)), x)
        z, second = jax.vjp(lambda y: conv(y, weights[0]), y)
        (dy,) = second(z)
        return dy, first(dy)

    assert check(both, WEIGHTS, X)["norm_grad_sums"] == 1


def in_a_loop(weights, x):
    return lax.scan(lambda x, _: (inverted_residual(weights, x), None), x, length=2)[0]


def in_a_branch(weights, x):
    return lax.cond(x.max() > 0, inverted_residual, lambda _, x: x, weights, x)


def twice(weights, x):
    return jax.jit(inverted_residual)(weights, jax.jit(inverted_residual)(weights, x))


def with_effects(weights, x):
    total = jax.new_ref(jnp.zeros_like(x))
    total[...] += inverted_residual(weights, x)
    jax.debug.callback(lambda _: None, x, ordered=True)
    return total[...]


@pytest.mark.parametrize(
    ("block", "forward"),
    [
        # The gradient is a program of its own, for which a norm's result has to be stored.
        (in_a_loop, "conv>moments"),
        (in_a_branch, "conv>moments"),
        (twice, "affine>conv>moments"),
        (jax.checkpoint(inverted_residual), "affine>conv>moments"),
        (with_effects, "affine>conv>moments"),
    ],
)
def test_nested_programs_are_fused(block, forward):
    with jax.enable_checks():
        calls = check(step_of(block), WEIGHTS, X, tolerance=1e-3)
    assert {forward, "input_grad>conv_input_grad>grad_sums"} <= set(calls)


def test_second_derivatives_and_mapped_steps_are_right():
    smooth = functools.partial(inverted_residual, activation=jax.nn.silu)

    def squared_gradient(weights, x):
        return sum((part**2).sum() for part in step_of(smooth)(weights, x)[0][0])

    assert any(">" in call for call in check(jax.grad(squared_gradient), WEIGHTS, X))
    mapped = jax.vmap(step_of(smooth), (None, 0))
    assert check(mapped, WEIGHTS, np.stack([X, X[::-1] + 1]))["conv>moments"]


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_split_batch_stays_split(mode):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    block, specs = inverted_residual, (P(), P("data"))
    if mode == "shard_map":
        shared = functools.partial(block, norm=functools.partial(norm, axis_name="data"))
        block = jax.shard_map(shared, in_specs=specs, out_specs=P("data"))
    expected = jax.jit(step_of(inverted_residual))(WEIGHTS, X)
    operands = jax.device_put((WEIGHTS, X), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh), jax.enable_checks():
        lowered = jax.jit(jax_mkl.accelerate(step_of(block))).lower(*operands)
        compiled = lowered.compile(QUICKLY)
    assert "all-gather" not in compiled.as_text()
    # Where XLA splits the program, each op is called apart.
    assert ("conv>moments" in calls_in(lowered)) == (mode == "shard_map")
    assert_close(compiled(*operands), expected)


def test_autotuning_times_a_fused_layer_as_a_whole():
    x = normal(4, 24, 24, 16)
    with contextlib.ExitStack() as stack, jax_mkl.backend("auto"):
        jax_mkl.autotune()
        stack.callback(jax_mkl.autotune, False)
        assert check(lambda w, x: norm(conv(x, w)), WEIGHTS[0], x)


@pytest.mark.kernel
def test_statistics_stay_right_far_from_zero_and_keep_a_nan_to_its_channel():
    def statistics(w, x):
        return jax_mkl.batch_norm(jax_mkl.conv(x, w, groups=24))[1:]

    x, w = normal(8, 40, 40, 24) + np.float32(1e5), np.zeros((3, 3, 1, 24), np.float32)
    x[..., 1], x[5, 7, 9, 2], w[1, 1] = 3e7, np.nan, 1
    lowered = jax.jit(jax_mkl.accelerate(statistics)).lower(w, x)
    assert calls_in(lowered) == {"conv>moments": 1}
    mean, variance = lowered.compile()(w, x)
    np.testing.assert_allclose(mean, x.mean((0, 1, 2), np.float64), rtol=1e-7)
    np.testing.assert_allclose(variance, x.var((0, 1, 2), np.float64), rtol=1e-5)


@pytest.mark.kernel
@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_random_layers_between_norms_agree_with_numpy(seed):
    random = np.random.default_rng(seed)
    assert not list(worker.faults_of(fused.draw(random, 0.03), random, [1, 3]))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "problem",
    [
        Convolution(3, (23, 40), (5, 5), 1, 1, 136, strides=2, padding=2),
        Convolution(2, (30, 50), (3, 3), 1, 1, 100, dilation=3, padding=3),
        Convolution(2, (9, 9), (1, 1), 1100, 72),
        Convolution(2, (20, 20), (1, 1), 72, 1100),
        Convolution(3, (11, 13), (1, 1), 150, 410),
    ],
    ids=["ring with a stride", "ring with gaps", "many inputs", "many outputs", "wide"],
)
def test_layers_of_several_bands_or_blocks(problem):
    case = fused.BetweenNorms(problem, "relu6", has_terms=True)
    assert not list(worker.faults_of(case, np.random.default_rng(0), [1, 4]))
