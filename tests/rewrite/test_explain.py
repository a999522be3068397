"""What `explain` lists, against the programs that are really lowered."""

import pickle
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from jax_mkl import accelerate, explain
from tests.libraries import library
from tests.rewrite.comparing import conv, normal

nn = library("flax.linen")


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            y = nn.BatchNorm(use_running_average=False)(nn.Conv(32, (3, 3), use_bias=False)(x))
            x = nn.relu(x + y)
        x = nn.avg_pool(nn.max_pool(x, (2, 2), (2, 2)), (3, 3))
        return nn.Dense(10)(x.mean((1, 2)))


class Concatenating(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            y = nn.relu(nn.BatchNorm(use_running_average=False)(x))
            x = jnp.concatenate([x, nn.Conv(32, (1, 1), use_bias=False)(y)], -1)
        return nn.BatchNorm(use_running_average=False)(x)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x.reshape(8, -1, 256)
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return nn.Dense(256)(nn.gelu(nn.Dense(256)(nn.RMSNorm()(x))))


class Resizing(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.GroupNorm(4)(nn.Conv(32, (1, 1))(x))
        return nn.Conv(8, (3, 3))(jax.image.resize(x, (8, 128, 128, 32), "linear"))


class Looping(nn.Module):
    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.ones, (3, 3, 32, 32))
        turn = jax.checkpoint(lambda x, _: (nn.silu(conv(x, w)), conv(x, 2 * w)))
        return lax.cond(x.sum() > 0, lambda x: lax.scan(turn, x, length=2)[0], jnp.sin, x)


def instructions_of(function, *args):
    """With each function of the module counted as often as it is called."""
    text = jax.jit(function).lower(*args).as_text()
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)(?=func\.func|\Z)", text, re.S))

    def count(body):
        found = Counter(re.findall(r"custom_call @jax_mkl_(\w+)", body))
        found.update(re.findall(r"stablehlo\.(dot_general|convolution)\b", body))
        return sum((count(bodies[name]) for name in re.findall(r"\bcall @([\w.]+)", body)), found)

    return count(bodies["main"])


def family(name):
    """Of an op or a target. Each of a product's directions is one call."""
    if re.search("conv|dense|resize|matmul", name):
        return "product"
    return next((kind for kind in ("norm", "pool") if kind in name), name)


def assert_true_to(report, instructions):
    on_xla = instructions.pop("dot_general", 0) + instructions.pop("convolution", 0)
    assert sum(family(row.op) == "product" for row in report if not row.kernel) == on_xla
    with_calls = [row for row in report if row.kernel not in (None, "in the layers beside it")]
    fused = [row for row in with_calls if re.search("norm's|on load", " ".join(row.fused))]
    assert len(fused) == instructions["fused_conv"]
    listed = Counter(family(row.op) for row in with_calls)
    lowered = Counter(map(family, instructions.elements()))
    # The row of a whole batch or group norm stands for the one or two passes that are not fused.
    whole = sum(row.op in ("batch_norm", "group_norm") for row in with_calls)
    assert 0 <= lowered.pop("norm", 0) - listed.pop("norm", 0) <= whole
    assert listed == lowered
    assert all(bool(row.kernel) != bool(row.reason and row.remedy) for row in report)


@pytest.mark.parametrize(
    "model", [Residual(), Concatenating(), Attention(), Resizing(), Looping()], ids=type
)
def test_rows_are_the_calls_of_the_lowered_program(model):
    x = array(8, 32, 32, 32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)

    def loss(variables, x):
        return jnp.square(model.apply(variables, x, mutable=True)[0]).mean()

    step = partial(jax.value_and_grad, argnums=(0, 1))
    for explained, run in [
        (loss, accelerate(loss)),
        (step(loss), accelerate(step(loss))),
        (step(accelerate(loss)), step(accelerate(loss))),
    ]:
        report = explain(explained, variables, x)
        assert any(row.kernel for row in report)
        assert_true_to(report, instructions_of(run, variables, x))


def test_a_norm_that_the_layers_beside_it_take_over_keeps_its_row():
    def function(x, w):
        return conv(jax.nn.relu6(jax.nn.standardize(conv(x, w), (0, 1, 2))), -w)

    arguments = array(8, 32, 32, 32), array(1, 1, 32, 32)
    report = explain(function, *arguments)
    assert [(row.op, row.fused) for row in report] == [
        ("conv", ("norm's statistics",)),
        ("batch_norm", ("relu6",)),
        ("conv", ("norm and relu6 on load",)),
    ]
    assert instructions_of(accelerate(function), *arguments) == {"fused_conv": 2}
    assert [(row.op, row.calls) for row in report.profile(1) if row.kernel] == [("conv", 1)] * 2


def test_what_is_never_used_has_no_row():
    def function(x, w):
        return lax.scan(lambda x, _: (conv(x, w), jnp.fft.fft(conv(x, -w))), x, length=2)[0]

    assert [row.op for row in explain(function, array(8, 16, 16, 16), array(3, 3, 16, 16))] == [
        "conv"
    ]


@pytest.mark.parametrize("shape", [(8, 64, 64, 32), (8, 32, 64, 64), (512, 512)])
def test_a_resize_is_no_dense_layer_and_has_no_batch_norm(shape):
    larger = tuple(2 * size if size >= 64 else size for size in shape)

    def loss(x):
        return jnp.square(jax.image.resize(x, larger, "linear")).sum()

    for function in (jax.grad(loss), jax.grad(accelerate(loss))):
        report = explain(function, array(*shape))
        assert [row.op for row in report] == ["resize"] * 2
        assert "norm" not in str(report)


def test_nor_is_any_product_with_a_matrix_that_the_program_makes():
    def transform(x):
        return x @ jnp.cos(jnp.outer(jnp.arange(256.0), jnp.arange(256.0)))

    ((op, kernel),) = [(row.op, row.kernel) for row in explain(transform, array(512, 256))]
    assert op == "matmul"
    assert bool(kernel) == ("conv" in instructions_of(accelerate(transform), array(512, 256)))


def frozen_norm(x, mean, variance):
    return (x - mean) * (lax.rsqrt(variance + 1e-5) * mean)


SQUARE, CUBE, VECTOR = array(256, 256), array(4, 256, 256), array(256)
HALF = array(256, 256, dtype="bfloat16")
KEPT = {
    "few rows": (jnp.dot, [array(8, 256), SQUARE], "dense", "8 rows by 65536", "larger batch"),
    "narrow": (jnp.dot, [array(2**16, 256), array(256, 10)], "dense", "fewer than 16", "nothing"),
    "batched": (jnp.matmul, [CUBE, CUBE], "batched_matmul", "batch of products", "nothing"),
    "two axes": (
        jnp.tensordot,
        [CUBE, SQUARE],
        "matmul",
        "their first or their last axes",
        "nothing",
    ),
    "integers": (jnp.dot, [array(256, 256, dtype="int32")] * 2, "dense", "int32", "float32"),
    "widening": (
        partial(jnp.dot, preferred_element_type="float32"),
        [HALF, HALF],
        *("dense", "differ in type", "one type"),
    ),
    "algorithm": (
        partial(jnp.dot, precision="F32_F32_F32"),
        [SQUARE, SQUARE],
        *("dense", "named algorithm", "precision"),
    ),
    "first axes": (
        partial(jnp.tensordot, axes=(0, 0)),
        [SQUARE, SQUARE],
        *("dense", "transpose", "nothing"),
    ),
    "softmax": (jax.nn.softmax, [SQUARE], "softmax", "not replaced", "jax_mkl.softmax"),
    "log softmax": (jax.nn.log_softmax, [SQUARE], "logsumexp", "2^20", "nothing"),
    "logsumexp": (jax.nn.logsumexp, [SQUARE], "logsumexp", "2^20", "nothing"),
    "small norm": (jax.nn.standardize, [array(2, 32)], "layer_norm", "do not pay", "native"),
    "other norm": (lambda x: x / x.std(1, ddof=1)[:, None], [SQUARE], "norm", "not a", "jax_mkl's"),
    "16-bit norm": (jax.nn.standardize, [HALF], "norm", "16 bits", "float32"),
    "16-bit deviation": (lambda x: x / x.std(0), [HALF], "norm", "16 bits", "float32"),
    "16-bit RMS norm": (
        lambda x: x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-6),
        [HALF],
        *("norm", "16 bits", "float32"),
    ),
    "frozen norm": (frozen_norm, [CUBE, VECTOR, VECTOR], "batch_norm", "given", "nothing"),
    "fft": (jnp.fft.rfft2, [SQUARE], "fft", "no kernel", "nothing"),
    "sort": (jnp.sort, [SQUARE], "sort", "no kernel", "nothing"),
    "cholesky": (jnp.linalg.cholesky, [SQUARE], "cholesky", "no kernel", "nothing"),
    "embedding": (jnp.take, [VECTOR, array(2**16, dtype="int32")], "gather", "no kern", "nothing"),
}


@pytest.mark.parametrize("case", KEPT)
def test_what_xla_keeps_is_listed_with_the_reason_and_the_remedy(case):
    function, args, op, reason, remedy = KEPT[case]
    (row,) = report = explain(function, *args)
    assert (row.op, row.kernel, row.backend) == (op, None, "xla")
    assert reason in row.reason
    assert remedy in row.remedy
    assert row.remedy in str(report)
    assert set(instructions_of(accelerate(function), *args)) <= {"dot_general"}


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.standardize,
        lambda x: conv(x, jnp.ones((1, 1, 4, 4))),
        partial(nn.max_pool, window_shape=(2, 2)),
        jax_mkl.softmax,
    ],
)
def test_a_backend_that_is_offered_does_give_a_kernel(function):
    (row,) = explain(function, array(1, 4, 4, 4))
    assert 'backend("native")' in row.remedy
    with jax_mkl.backend("native"):
        assert explain(function, array(1, 4, 4, 4))[0].kernel


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(),
        nn.RMSNorm(),
        nn.GroupNorm(2),
        nn.BatchNorm(use_running_average=False),
        nn.BatchNorm(use_running_average=True),
        nn.Conv(4, (1, 1)),
        nn.Dense(32),
        nn.Sequential([partial(nn.avg_pool, window_shape=(2, 2))]),
        nn.Sequential([partial(nn.max_pool, window_shape=(2, 2))]),
        nn.Sequential([nn.softmax]),
    ],
    ids=type,
)
def test_what_xla_keeps_has_the_same_row_in_a_gradient(layer):
    x = array(1, 4, 4, 4)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)

    def loss(weights, statistics, x):
        return jnp.sin(layer.apply({**weights, **statistics}, x, mutable=True)[0]).sum()

    arguments = {"params": variables.pop("params", {})}, variables, x
    (forward,) = explain(loss, *arguments)
    first, *gradients = explain(jax.grad(loss, (0, 2)), *arguments)
    assert forward.reason
    assert replace(first, where=forward.where) == forward
    assert all(row.reason and "transpose(" in row.where for row in gradients)


def test_it_follows_the_winograd_option_of_enable():
    def kernels():
        operands = array(8, 28, 28, 64), array(3, 3, 64, 64)
        step = jax.value_and_grad(lambda x, w: conv(x, w).sum())
        return ["winograd" in explain(function, *operands)[0].kernel for function in (conv, step)]

    jax_mkl.enable(winograd=True)
    try:
        assert kernels() == [True, True]
    finally:
        jax_mkl.disable()
    assert kernels() == [False, False]


def test_an_optimiser_has_no_heavy_op():
    optax = library("optax")
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3))
    weights = {"w": normal(32, 32), "b": normal(32)}
    assert list(explain(optimiser.update, weights, optimiser.init(weights))) == []


def test_where_has_the_scopes_outside_a_loop_too():
    @jax.named_scope("outer")
    def function(x):
        return lax.fori_loop(0, 2, jax.named_scope("inner")(lambda _, x: x @ x), x)

    assert [row.where for row in explain(function, SQUARE)] == ["outer/inner"]


def test_an_explanation_is_compared_and_pickled_by_its_rows():
    report = explain(jnp.dot, SQUARE, np.ones((256, 8), np.float32))
    copy = pickle.loads(pickle.dumps(report))
    assert copy == report == explain(jnp.dot, SQUARE, array(256, 8))
    with pytest.raises(ValueError, match="call explain again"):
        copy.profile()
