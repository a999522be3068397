"""Arguments as people type them, bad arguments, and empty arrays."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from jax_mkl.sweep.oracles import pool as oracle
from tests.pool.checks import POOLS, Problem, assert_same, check, each_route, sample, value_and_vjp
from tests.support import run

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = sample((2, 7, 8, 3))
Y = sample((2, 6, 7, 3))
SLIDING = [*POOLS, "max_pool_with_argmax", "max_pool_forward"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ({"window_shape": 2}, {}),
        ({"window_shape": np.int64(2)}, {}),
        ({"window_shape": [2, 2], "strides": 1, "padding": "valid", "dilation": [1, 1]}, {}),
        ({"window_shape": np.array([2, 2]), "data_format": "nhwc", "padding": 0}, {}),
        ({"strides": np.array([2, 3], np.uint8)}, {"strides": (2, 3)}),
        ({"dilation": np.array(2)}, {"dilation": (2, 2)}),
        ({"padding": "Same"}, {"padding": ((0, 1), (0, 1))}),
        ({"padding": "SAME_LOWER"}, {"padding": ((1, 0), (1, 0))}),
        ({"padding": 1}, {"padding": ((1, 1), (1, 1))}),
        ({"padding": [1, 2]}, {"padding": ((1, 1), (2, 2))}),
        ({"padding": np.array([[1, 0], [2, 3]])}, {"padding": ((1, 0), (2, 3))}),
        ({"window_shape": [2], "padding": (1, 2)}, {"window_shape": (2,), "padding": ((1, 2),)}),
        ({"window_shape": [2], "data_format": "NWC"}, {"window_shape": (2,)}),
        ({"window_shape": [2] * 3, "data_format": "NDHWC"}, {"window_shape": (2, 2, 2)}),
        ({"window_shape": 2, "data_format": "NCHW"}, {"data_format": "channels_first"}),
        ({"data_format": "Channels_First"}, {"data_format": "channels_first"}),
    ],
    ids=str,
)
def test_spellings(typed, meant, onednn):
    default = {"window_shape": (2, 2)}
    expected = oracle.max_pool(oracle.Windows.sliding(X.shape, **default | meant), X)
    assert_same(jax_mkl.max_pool(X, **default | typed), expected.y, X.dtype)


def test_inputs_are_taken_as_jax_numpy_takes_them(onednn):
    expected = oracle.max_pool(oracle.Windows.sliding(X.shape, (2, 2)), X).y
    for x in X.astype(np.float64), np.asfortranarray(X), jnp.asarray(X):
        assert_same(jax_mkl.max_pool(x, 2), expected, np.float32)


def test_an_int_output_size_or_spatial_shape_stands_for_every_axis(onednn):
    assert jax.eval_shape(lambda: jax_mkl.adaptive_avg_pool(X, 4)).shape == (2, 4, 4, 3)
    indices = np.zeros(X.shape, np.int32)
    assert jax.eval_shape(lambda: jax_mkl.max_unpool(X, indices, 9)).shape == (2, 9, 9, 3)


@pytest.mark.parametrize("op", SLIDING)
def test_positional_order_and_defaults(op):
    parameters = inspect.signature(getattr(jax_mkl, op)).parameters.values()
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert positional == ["x", "window_shape", "strides", "padding"]
    defaults = {"strides": None, "padding": "VALID", "dilation": 1, "ceil_mode": False}
    assert defaults.items() <= {p.name: p.default for p in parameters}.items()


def assert_refused(op, name, shown, *args, **keywords):
    """Tracing alone raises, with a message that names the op, the argument and its value."""
    with pytest.raises((ValueError, TypeError)) as caught:
        jax.eval_shape(lambda: getattr(jax_mkl, op)(*args, **keywords))
    message = str(caught.value)
    assert message.startswith(f"{op}: ")
    assert name in message
    assert shown in message


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("window_shape", v) for v in [-1, 0, 3505357736, (2, 2**31), (2**16, 2**16), 2.0, None]),
        *(("window_shape", v) for v in [(), (2, 2, 2, 2), "2", True, ((2, 2), (2, 2))]),
        *(("strides", v) for v in [0, -1, (), (1,), (1, 2, 2, 1), 2**31, 1.5, "SAME"]),
        *(("dilation", v) for v in [0, (1, -1), (1, 1, 1), 2**31 - 1]),
        *(("padding", v) for v in ["FULL", None, 0.5, 2**31, -(2**31), (1, 1, 1), ((1, 1),)]),
        ("padding", ((1, 1, 1), (1, 1, 1))),
        *(("data_format", v) for v in ["HWCN", "NWC", "NCDHW", None]),
        *(("ceil_mode", v) for v in ["yes", None]),
    ],
    ids=str,
)
def test_a_bad_window(name, value):
    keywords = {"window_shape": (2, 2), name: value}
    for op in SLIDING:
        assert_refused(op, name, repr(value), X, **keywords)
    workspace = np.zeros(Y.shape, np.uint8)
    assert_refused("max_pool_backward", name, repr(value), Y, workspace, X.shape, **keywords)


@pytest.mark.parametrize("value", ["gelu", "swish", (1, 0), (0, np.nan), (0, 1, 2), 6], ids=str)
def test_a_bad_activation(value):
    for op in [*POOLS, "max_pool_forward"]:
        assert_refused(op, "activation", repr(value), X, 2, activation=value)


def test_a_bad_count_include_pad():
    assert_refused("avg_pool", "count_include_pad", "'no'", X, 2, count_include_pad="no")


@pytest.mark.parametrize("op", SLIDING)
def test_a_bad_input(op):
    assert_refused(op, "window_shape", "(7, 8)", X[0, ..., 0], (2, 2, 2))
    assert_refused(op, "window_shape", "(7, 8)", X[0, ..., 0], 2)
    assert_refused(op, "x", "complex64", X.astype(np.complex64), 2)
    assert_refused(op, "x", "list", X.tolist(), 2)
    assert_refused(op, "ceil_mode", "-1", X, 2, padding=-1, ceil_mode=True)


def test_a_traced_window():
    with pytest.raises(TypeError, match=r"max_pool: window_shape.*static"):
        jax.jit(jax_mkl.max_pool)(X, 2)


@pytest.mark.parametrize("value", [-1, (2, 2, 2, 2), (), 1.5, 2**31], ids=str)
def test_a_bad_output_size(value):
    for op in "adaptive_max_pool", "adaptive_avg_pool":
        assert_refused(op, "output_size", repr(value), X, value)
    assert_refused("max_unpool", "spatial_shape", repr(value), X, X.astype(np.int32), value)


def test_bad_indices():
    assert_refused("max_unpool", "indices", "float32", X, X, (9, 9))
    assert_refused("max_unpool", "indices", str(Y.shape), X, Y.astype(np.int32), (9, 9))


def test_positions_that_int32_cannot_hold():
    x = jax.ShapeDtypeStruct((1, 2**16, 2**16, 1), jnp.float32)
    with pytest.raises(ValueError, match=r"max_pool_with_argmax: .*65536"):
        jax.eval_shape(partial(jax_mkl.max_pool_with_argmax, window_shape=2), x)


def test_a_bad_workspace_or_cotangent():
    op, workspace = "max_pool_backward", np.zeros(Y.shape, np.uint8)
    assert_refused(op, "workspace", "float32", Y, Y, X.shape, 2)
    assert_refused(op, "workspace", "(1, 6, 7, 3)", Y, workspace[:1], X.shape, 2)
    assert_refused(op, "dy", "(2, 5, 7, 3)", Y[:, 1:], workspace[:, 1:], X.shape, 2)
    assert_refused(op, "input_shape", "(2, 7, 8, 4)", Y, workspace, (2, 7, 8, 4), 2)
    assert_refused(op, "input_shape", "(2, -7, 8, 3)", Y, workspace, (2, -7, 8, 3), 2)


@each_route
@pytest.mark.parametrize(
    ("window", "dtype", "data_format"),
    [
        (3, np.uint8, "channels_last"),
        (3, np.uint8, "channels_first"),
        (16, np.int32, "channels_last"),
    ],
)
def test_offsets_that_point_at_no_element_send_nothing(window, dtype, data_format, backend):
    shape = (2, 17, 17, 17)
    geometry = {"window_shape": (window, window), "padding": 2, "data_format": data_format}
    windows = oracle.Windows.sliding(shape, **geometry)
    offsets = np.random.default_rng(0).integers(-3, window**2 + 3, windows.pooled_shape)
    offsets.flat[:2] = np.iinfo(dtype).max, -np.iinfo(dtype).max
    offsets, dy = offsets.astype(dtype), sample(offsets.shape, kind="ties")
    chosen = windows.rows(offsets)[..., None] == np.arange(window**2)
    backward = partial(jax_mkl.max_pool_backward, input_shape=shape, **geometry)
    expected = windows.scatter_add(chosen * windows.rows(dy)[..., None])
    assert_same(run(backward, dy, offsets), expected, np.float32)


@pytest.mark.parametrize("shape", [(0, 4, 4, 3), (2, 0, 4, 3), (2, 4, 4, 0), (2, 1, 1, 3)], ids=str)
def test_empty_results(shape, backend):
    x, y = np.ones(shape, np.float32), np.ones(oracle.Windows.sliding(shape, (3, 3)).pooled_shape)

    def compute(x, dy):
        pools = [partial(getattr(jax_mkl, op), window_shape=3) for op in POOLS]
        return [value_and_vjp(pool, x, dy) for pool in pools], jax_mkl.max_pool_with_argmax(x, 3)

    results, (_, indices) = run(compute, x, y)
    assert_same(indices, y, np.int32)
    for value, gradient in results:
        assert_same(value, y, np.float32)
        assert_same(gradient, np.zeros_like(x))


def test_windows_over_the_padding_of_an_empty_input(backend):
    x = np.ones((2, 0, 3), np.float32)
    check(*(Problem(op, x, {"window_shape": (2,), "padding": 2}) for op in POOLS))


def test_many_channels_of_an_empty_input(onednn):
    y = jax_mkl.avg_pool(np.ones((1, 0, 2**20), np.float32), 2, padding=1)
    assert_same(y, np.zeros((1, 1, 2**20), np.float32))


def test_unpool_from_and_to_nothing(backend):
    def compute(y, indices):
        return [jax_mkl.max_unpool(y[:, :0], indices[:, :0], 2), jax_mkl.max_unpool(y, indices, 0)]

    zeros, empty = run(compute, np.ones((2, 4, 3)), np.zeros((2, 4, 3), np.int32))
    assert_same(zeros, np.zeros((2, 2, 3), np.float32))
    assert_same(empty, np.zeros((2, 0, 3), np.float32))


def test_the_largest_sizes_cost_nothing(backend):
    most = 2**31 - 1
    assert jax_mkl.max_pool(X, (most, 1)).shape == (2, 0, 8, 3)
    assert_same(jax_mkl.max_pool(X, 1, most), X[:, :1, :1])
    assert_same(jax_mkl.avg_pool(X, 1, dilation=most), X)
