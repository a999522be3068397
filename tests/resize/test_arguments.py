"""The forms of `resize`'s arguments, and its errors."""

import jax
import numpy as np
import pytest

import jax_mkl

X = np.ones((2, 4, 5, 3), np.float32)


def program(*args, **options):
    return str(jax.make_jaxpr(lambda x: jax_mkl.resize(x, *args, **options))(X))


@pytest.mark.parametrize(
    "name",
    [
        *("Nearest", "bilinear", "trilinear", "triangle", "BICUBIC", "tricubic"),
        *("bicubic-pytorch", "lanczos3", "lanczos5", "area"),
    ],
)
def test_a_method_by_any_of_its_names(name):
    method = jax.image.ResizeMethod.from_string(name.lower())
    programs = {each: program(7, each, antialias=False) for each in jax.image.ResizeMethod}
    assert len(set(programs.values())) == len(programs)
    assert program(7, name, antialias=False) == programs[method]


@pytest.mark.parametrize(
    ("shape", "size", "data_format", "expected"),
    [
        ((2, 4, 5, 3), 6, "channels_last", (2, 6, 6, 3)),
        ((2, 4, 5, 3), [6], "channels_last", (2, 4, 6, 3)),
        ((4, 5, 3), np.array([6, 2]), "nhwc", (6, 2, 3)),
        ((7, 2, 3, 4, 5), (6, 2), "NCHW", (7, 2, 3, 6, 2)),
        ((1, 2, 2, 2, 2, 3), 5, "channels_last", (1, 5, 5, 5, 5, 3)),
        ((2, 4, 5, 3), (4, 5), "channels_last", (2, 4, 5, 3)),
        ((2, 4, 5, 3), (0, 7), "channels_last", (2, 0, 7, 3)),
        ((0, 4, 5, 3), 6, "channels_last", (0, 6, 6, 3)),
        ((2, 4, 5, 0), 6, "channels_last", (2, 6, 6, 0)),
    ],
)
def test_shapes(native, shape, size, data_format, expected):
    y = jax_mkl.resize(np.ones(shape, np.float32), size, data_format=data_format)
    np.testing.assert_allclose(y, np.ones(expected, np.float32), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1, 2]}, TypeError, "x must be an array"),
        ({"x": X[:, :0]}, ValueError, "x has no pixels"),
        ({"x": X[0, 0]}, ValueError, "1 or more spatial axes"),
        ({"size": (2, 8, 8, 3)}, ValueError, r"size=\(2, 8, 8, 3\) needs an input with 4 spatial"),
        ({"size": (8, -1)}, ValueError, r"size must be from 0 .* got \(8, -1\)"),
        ({"size": 2.0}, TypeError, "size must be made of integers, got 2.0"),
        ({"size": 2**30}, ValueError, "at most 16777216 pixels"),
        ({"method": "gaussian"}, ValueError, "method must be one of .* got 'gaussian'"),
        ({"method": 1}, ValueError, "method must be one of .* got 1"),
        ({"antialias": "no"}, TypeError, "antialias must be True or False"),
        ({"align_corners": None}, TypeError, "align_corners must be True or False"),
        ({"data_format": "NCW"}, ValueError, "data_format='NCW' has 1 spatial axes"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=f"resize: .*{message}"):
        jax_mkl.resize(**{"x": X, "size": 8, **change})


def test_sizes_must_be_known_while_tracing():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(jax_mkl.resize)(X, 8)
    image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, h, 5, 3"), np.float32)
    with pytest.raises(ValueError, match="only batch axes can be symbolic"):
        jax.eval_shape(lambda x: jax_mkl.resize(x, 8), image)
