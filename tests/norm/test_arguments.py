"""Arguments as people type them, bad ones, and what "auto" makes of a problem."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from jax_mkl import batch_norm, group_norm, layer_norm, rms_norm, softmax
from jax_mkl.sweep.oracles import norm as oracle
from tests.norm.support import assert_close, normal, with_gradients

X = normal(0, (2, 3, 4))


@pytest.mark.parametrize(
    ("op", "options", "error", "message"),
    [
        (batch_norm, {"x": [1.0]}, TypeError, "x must be an array, got a list"),
        (batch_norm, {"x": 1.0}, ValueError, "a channel axis, got shape ()"),
        (batch_norm, {"scale": np.ones(3)}, ValueError, "scale must have shape (4,)"),
        (batch_norm, {"bias": np.ones((2, 4))}, ValueError, "shape (2, 3, 4), got (2, 4)"),
        (batch_norm, {"mean": np.ones(4)}, ValueError, "together, got only mean"),
        (batch_norm, {"mean": 0, "var": np.ones(5)}, ValueError, "var must have shape (4,)"),
        (batch_norm, {"residual": X.T}, ValueError, "residual must have shape (2, 3, 4)"),
        (
            batch_norm,
            {"epsilon": -1},
            ValueError,
            "epsilon must be finite and not negative, got -1",
        ),
        (batch_norm, {"epsilon": 10**400}, ValueError, "epsilon must be finite"),
        (batch_norm, {"scale": 10**400}, ValueError, "scale is too large for JAX's integers"),
        (batch_norm, {"epsilon": "1"}, TypeError, "epsilon must be a number, got '1'"),
        (batch_norm, {"activation": "step"}, ValueError, "got 'step'"),
        (batch_norm, {"axis_name": "n"}, ValueError, "axis_name must name axes"),
        (batch_norm, {"data_format": "NDHWC"}, ValueError, "3 spatial axes"),
        (batch_norm, {"dtype": np.int8}, TypeError, "dtype must be a floating-point type"),
        (group_norm, {"num_groups": 3}, ValueError, "divide the 4 channels"),
        (group_norm, {"num_groups": 0}, ValueError, "num_groups must be from 1"),
        (group_norm, {"num_groups": 2.0}, TypeError, "num_groups must be made of integers"),
        (group_norm, {"num_groups": 2, "scale": np.ones(2)}, ValueError, "got (2,)"),
        (layer_norm, {"axis": 3}, ValueError, "axis=3 is out of range"),
        (layer_norm, {"axis": (2, -1)}, ValueError, "axis=(2, -1) repeats an axis"),
        (layer_norm, {"axis": 1, "scale": np.ones(4)}, ValueError, "must have shape (3,)"),
        (rms_norm, {"epsilon": np.nan}, ValueError, "got nan"),
        (rms_norm, {"x": X * 1j}, TypeError, "x must have a real dtype"),
        (softmax, {"axis": ()}, ValueError, "at least one axis"),
        (softmax, {"axis": 0.5}, TypeError, "axis must be made of integers, got 0.5"),
    ],
)
def test_bad_arguments(op, options, error, message):
    with pytest.raises(error, match=f"^{op.__name__}: .*{re.escape(message)}"):
        op(**{"x": X, **options})


def test_axes_may_be_a_concrete_jax_array_inside_jit():
    axes = jnp.array([1, 2])
    y = jax.jit(lambda x: layer_norm(x, axis=axes))(X)
    assert_close(y, oracle.Norm(X, (1, 2), 1, 0, epsilon=1e-6).y)


def test_a_traced_epsilon_is_refused():
    with pytest.raises(TypeError, match="layer_norm: epsilon cannot be traced"):
        jax.jit(lambda epsilon: layer_norm(X, epsilon=epsilon))(0.1)


@pytest.mark.parametrize(
    ("x", "scale", "dtype", "result"),
    [
        ("bfloat16", None, None, "bfloat16"),
        ("bfloat16", 2.0, None, "bfloat16"),
        ("bfloat16", np.ones(4, np.float32), None, "float32"),
        ("bfloat16", np.ones(4, np.float32), jnp.bfloat16, "bfloat16"),
        ("float32", np.ones(4, np.float16), np.float16, "float16"),
        ("float8_e4m3fn", None, None, "float8_e4m3fn"),
        ("int8", None, None, "float32"),
        ("bool", np.ones(4, np.int32), None, "float32"),
    ],
)
def test_result_dtypes(x, scale, dtype, result):
    def function(x):
        y, *statistics = batch_norm(x, scale, dtype=dtype)
        others = [op(x, scale=scale, dtype=dtype) for op in (layer_norm, rms_norm)]
        return [y, *others, group_norm(x, 2, scale, dtype=dtype)], statistics

    outputs, statistics = jax.eval_shape(function, jax.ShapeDtypeStruct(X.shape, jnp.dtype(x)))
    assert {y.dtype.name for y in outputs} == {result}
    assert {statistic.dtype.name for statistic in statistics} == {"float32"}


def test_inputs_are_not_rounded_to_a_narrow_result_first():
    x = np.int32([1001, 1002])
    assert layer_norm(x, dtype=jnp.bfloat16).tolist() == [-1, 1]
    assert_close(softmax(x), np.array([1, np.e]) / (1 + np.e))


def test_spelled_layouts_take_any_number_of_batch_axes(onednn):
    x = normal(0, (2, 3, 4, 5))
    standard = partial(oracle.Norm, scale=1, bias=0, epsilon=1e-6)
    y, _, _ = batch_norm(x, epsilon=1e-6, data_format="ncw")
    assert_close(y, standard(x, (0, 1, 3)).y)
    assert_close(group_norm(x, 4, data_format="NCW"), standard(x, 3).y)
    assert_close(group_norm(x, 1, data_format="NDHWC"), standard(x, None).y)


def test_parameters_and_residuals_broadcast(onednn):
    scale = normal(1, 4)
    want = oracle.Norm(X, (1, 2), scale, 2, epsilon=1e-6).y
    assert_close(layer_norm(X, scale, 2, axis=np.array([-1, 1])), want)
    want = oracle.Norm(X, (0, 1), 3, 0, residual=X[0], epsilon=1e-5).y
    assert_close(batch_norm(X, 3, residual=X[0])[0], want)


def test_onednn_refuses_float64(onednn):
    with jax.enable_x64(True), pytest.raises(ValueError, match=r"no custom call.*float64"):
        softmax(np.ones(3))


@pytest.mark.parametrize(
    ("op", "shape", "calls"),
    [
        (batch_norm, (16, 7, 7, 512), 4),
        (batch_norm, (64, 32, 32, 1), 4),
        (batch_norm, (2, 2, 2, 2), 0),
        (batch_norm, (2, 50000), 0),
        (partial(group_norm, num_groups=2), (8, 16, 16, 32), 4),
        (partial(group_norm, num_groups=2), (512, 64), 2),
        (layer_norm, (8, 197, 96), 2),
        (partial(layer_norm, axis=1), (8, 96, 197), 0),
        (rms_norm, (1, 1000000), 0),
        (softmax, (8, 197, 197), 2),
        (rms_norm, (100000, 2), 0),
        (softmax, (8, 10), 0),
    ],
)
def test_auto_leaves_to_xla_what_does_not_pay(op, shape, calls):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    with jax_mkl.backend("auto"):
        lowered = jax.jit(with_gradients(op)).lower(jax.eval_shape(op, x), x)
    assert lowered.as_text().count("custom_call @jax_mkl_") == calls
