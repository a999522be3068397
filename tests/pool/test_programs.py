"""What a compiled pool holds: its custom calls, its residuals, and what other platforms get."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.pool.checks import POOLS, Problem, sample
from tests.support import custom_calls, targets_in

STEM = jax.ShapeDtypeStruct((8, 112, 112, 64), jnp.float32)
GEOMETRY = {"window_shape": (3, 3), "strides": 2, "padding": "SAME"}


def loss_of(op, **options):
    return lambda x: jnp.square(getattr(jax_mkl, op)(x, **GEOMETRY, **options)).sum()


def residuals(pool, x):
    pull_back = jax.eval_shape(lambda x: jax.vjp(pool, x)[1], x)
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(pull_back)]


@pytest.mark.parametrize("backend", ["auto", "onednn"], indirect=True)
@pytest.mark.parametrize(
    ("op", "options", "target"),
    [
        ("max_pool", {}, "max_pool"),
        ("max_pool", {"activation": "relu"}, "max_pool"),
        ("min_pool", {}, "max_pool"),
        ("avg_pool", {}, "avg_pool"),
    ],
)
def test_training_is_one_forward_and_one_backward_call(op, options, target, backend):
    calls = custom_calls(jax.value_and_grad(loss_of(op, **options)), STEM)
    assert calls == [target, f"{target}_backward"]


@pytest.mark.parametrize("op", ["max_pool", "min_pool"])
@pytest.mark.parametrize("activation", [None, "relu6"])
@pytest.mark.parametrize(("window", "dtype"), [((15, 17), np.uint8), ((16, 16), np.int32)])
def test_the_workspace_is_the_only_residual(op, activation, window, dtype, backend):
    pool = partial(getattr(jax_mkl, op), window_shape=window, strides=2, activation=activation)
    assert residuals(pool, STEM) == [(jax.eval_shape(pool, STEM).shape, dtype)]


def test_an_average_has_no_residual(backend):
    assert residuals(partial(jax_mkl.avg_pool, **GEOMETRY), STEM) == []


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: jax_mkl.max_pool(x, **GEOMETRY),
        lambda x: jax_mkl.max_pool_forward(x, **GEOMETRY)[0],
        lambda x: jax_mkl.max_pool_with_argmax(x, **GEOMETRY)[0],
        lambda x: jax.vjp(partial(jax_mkl.max_pool, **GEOMETRY), x)[0],
    ],
    ids=["max_pool", "workspace unused", "argmax unused", "gradient unused"],
)
def test_inference_writes_no_workspace(pool):
    compiled = jax.jit(pool).lower(STEM).compile()
    assert targets_in(compiled) == ["max_pool"]
    assert not re.findall(r"\b(?:u8|s32)\[\d", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


def test_forward_mode_gathers_by_the_workspace():
    pool = partial(jax_mkl.max_pool, **GEOMETRY)
    calls = custom_calls(lambda x, t: jax.jvp(pool, (x,), (t,)), STEM, STEM)
    assert calls == ["max_pool", "max_pool_gather"]


def test_unpool_has_its_own_calls(onednn):
    def loss(y, indices):
        return jnp.square(jax_mkl.max_unpool(y, indices, (224, 224))).sum()

    indices = jax.ShapeDtypeStruct(STEM.shape, jnp.int32)
    assert custom_calls(jax.grad(loss), STEM, indices) == ["max_unpool", "max_unpool_backward"]


def everything(x):
    y, indices = jax_mkl.max_pool_with_argmax(x, **GEOMETRY)
    results = [
        jax_mkl.max_unpool(y, indices, x.shape[1:3]),
        jax_mkl.adaptive_max_pool(x, 5),
        jax_mkl.adaptive_avg_pool(x, 5),
        *(getattr(jax_mkl, op)(x, **GEOMETRY, activation="relu") for op in POOLS),
    ]
    return sum(jnp.square(result).sum() for result in results)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_get_plain_lax(platform):
    def derivatives(x):
        return jax.value_and_grad(everything)(x), jax.jvp(everything, (x,), (x,))

    traced = jax.jit(derivatives).trace(STEM)
    assert "custom_call" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("backend", ["onednn", "xla"], indirect=True)
@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_export_with_a_symbolic_batch(op, backend):
    problem = Problem(op, sample((3, 6, 5, 4)), GEOMETRY)
    targets = ["max_pool", "max_pool_backward", "max_pool_gather", "avg_pool", "avg_pool_backward"]
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_mkl_{name}") for name in targets]
    export = jax.export.export(
        jax.jit(problem.compute), disabled_checks=allowed if backend == "onednn" else []
    )
    exported = export(*jax.export.symbolic_args_specs(problem.arguments, "batch, ..."))
    assert ("@jax_mkl_" in exported.mlir_module()) == (backend == "onednn")
    problem.verify(exported.call(*problem.arguments))


def test_strict_promotion_rules_are_kept(backend):
    def loss(x):
        edges = jax_mkl.avg_pool(x, **GEOMETRY, count_include_pad=False)
        return everything(x) + edges.sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        text = jax.jit(jax.value_and_grad(loss)).lower(STEM).as_text()
    assert ("custom_call" in text) == (backend != "xla")
