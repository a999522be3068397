"""One call of each op, with all of its gradients, against the oracle."""

import numpy as np

import jax_mkl
from jax_mkl.sweep.oracles import norm as oracle
from tests.norm.support import assert_close, normal, with_gradients
from tests.support import run

# Large enough that a channel of two or three close values is still well conditioned.
EPSILON = 0.01


def _data_format(first):
    return "channels_first" if first else "channels_last"


def _statistics_dtype(dtype):
    return "float64" if dtype == "float64" else "float32"


def check_batch_norm(
    shape, dtype="float32", *, first=False, activation=None, residual=False, given=False
):
    channel = min(1, len(shape) - 1) if first else len(shape) - 1
    axes = tuple(axis for axis in range(len(shape)) if axis != channel)
    count, statistics = shape[channel], _statistics_dtype(dtype)
    arrays = {
        "x": normal(0, shape, dtype, mean=2),
        "scale": normal(1, count, dtype, spread=2),
        "bias": normal(2, count, dtype, spread=2),
    }
    if residual:
        arrays["residual"] = normal(3, shape, dtype)
    if given:
        arrays["mean"] = normal(4, count, statistics, mean=2)
        arrays["var"] = np.exp(normal(5, count, statistics))
    dmean, dvar = normal(6, (2, count), statistics)

    def spread(vector):
        return np.expand_dims(vector, axes)

    want = oracle.Norm(
        arrays["x"],
        axes,
        spread(arrays["scale"]),
        spread(arrays["bias"]),
        epsilon=EPSILON,
        residual=arrays.get("residual", 0),
        activation=activation,
        given=given and (spread(arrays["mean"]), spread(arrays["var"])),
    )
    dy = want.cotangent(dtype)
    options = {"epsilon": EPSILON, "activation": activation, "data_format": _data_format(first)}
    function = with_gradients(lambda arrays: jax_mkl.batch_norm(**arrays, **options))
    (y, mean, var), (gradients,) = run(function, (dy, dmean, dvar), arrays)
    assert (y.dtype, mean.dtype, var.dtype) == (dtype, statistics, statistics)
    assert_close(y, want.y, dtype)
    assert_close((mean, var), (want.mean.ravel(), want.var.ravel()), statistics)
    expected = want.gradients(dy, spread(dmean), spread(dvar))
    for name, gradient in gradients.items():
        assert_close(gradient, expected[name].reshape(gradient.shape), dtype, floor=4)


def check_group_norm(shape, groups, dtype="float32", *, first=False, activation=None):
    count = shape[1 if first else -1]
    x = normal(0, shape, dtype, mean=2)
    scale, bias = normal(1, (2, count), dtype, spread=2)
    if first:
        view, along, axes = (shape[0], groups, count // groups, -1), (1, groups, -1, 1), (2, 3)
    else:
        view, along, axes = (shape[0], -1, groups, count // groups), (1, 1, groups, -1), (1, 3)
    options = {"epsilon": EPSILON, "activation": activation}
    want = oracle.Norm(x.reshape(view), axes, scale.reshape(along), bias.reshape(along), **options)
    dy = want.cotangent(dtype)

    def function(x, *parameters):
        return jax_mkl.group_norm(
            x, groups, *parameters, data_format=_data_format(first), **options
        )

    y, gradients = run(with_gradients(function), dy.reshape(shape), x, scale, bias)
    assert y.dtype == dtype
    assert_close(y, want.y.reshape(shape), dtype)
    expected = want.gradients(dy)
    for name, gradient in zip(["x", "scale", "bias"], gradients, strict=True):
        assert_close(gradient, expected[name].reshape(gradient.shape), dtype, floor=4)


def check_row_norm(shape, axes, dtype="float32", *, rms=False, mean=2.0):
    along = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    x = normal(0, shape, dtype, mean=mean)
    scale, bias = normal(1, (2, *(shape[axis] for axis in sorted(axes))), dtype)
    shift = 0 if rms else bias.reshape(along)
    want = oracle.Norm(x, tuple(axes), scale.reshape(along), shift, epsilon=EPSILON, rms=rms)
    dy = want.cotangent(dtype)
    op, args = (jax_mkl.rms_norm, [x, scale]) if rms else (jax_mkl.layer_norm, [x, scale, bias])
    y, gradients = run(with_gradients(lambda *a: op(*a, epsilon=EPSILON, axis=axes)), dy, *args)
    assert y.dtype == dtype
    assert_close(y, want.y, dtype)
    expected = want.gradients(dy)
    for name, gradient in zip(["x", "scale", "bias"], gradients, strict=False):
        assert_close(gradient, expected[name].reshape(gradient.shape), dtype, floor=4)


def check_softmax(shape, axes, dtype="float32"):
    x, dy = normal(0, shape, dtype, mean=-200, spread=3), normal(1, shape, dtype)
    y, (dx,) = run(with_gradients(lambda x: jax_mkl.softmax(x, axes)), dy, x)
    want_y, want_dx = oracle.softmax(x, tuple(axes), dy)
    assert y.dtype == dtype
    assert_close(y, want_y, dtype, floor=0)
    assert_close(dx, want_dx, dtype, floor=4 * want_y.max())
