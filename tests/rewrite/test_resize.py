"""Stock resizes under `accelerate` and `enable()`."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from tests.libraries import library
from tests.rewrite.comparing import (
    assert_close,
    check,
    check_transformed,
    enabled,
    normal,
    with_gradients,
)
from tests.support import custom_calls, run, targets_in

keras = library("keras")
pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(2, 6, 6, 3)
LARGE = jax.ShapeDtypeStruct((4, 32, 32, 32), np.float32)


def to(shape, method="linear", **options):
    return lambda x: jax.image.resize(x, shape, method, **options)


def coordinates(size):
    return jnp.arange(size, dtype=np.float32)


def doubled(x):
    return jnp.repeat(jnp.repeat(x, 2, 1), 2, 2)


def shifted(x, scale):
    moved = jnp.full(2, 3.0)
    return jax.image.scale_and_translate(x, (2, 12, 12, 3), (1, 2), scale, moved, "linear")


SPELLINGS = {
    **{m: to((2, 12, 12, 3), m) for m in ("nearest", "cubic")},
    "area": to((2, 6, 4, 3), "area"),
    "PyTorch's cubic": to((2, 6, 13, 3), "cubic-pytorch", antialias=False),
    "up and down": to((2, 13, 4, 3)),
    "ties": to((2, 3, 41, 3), "nearest"),
    "to one pixel": to((2, 1, 1, 3)),
    "from one pixel": lambda x: to((2, 13, 4, 3))(x[:, :1, :1]),
    "batch and channels": to((3, 6, 6, 5)),
    "mapped": jax.vmap(to((2, 13, 5), "nearest"), 2, 1),
    "moved": lambda x: shifted(x, jnp.full(2, 1.25)),
    "indexing": lambda x: x[:, (coordinates(15) * 0.4).astype(int)],
    "repeat": lambda x: x.repeat(3, 2).repeat(2, 1),
    "broadcast": lambda x: jnp.broadcast_to(x[:, :, None, :, None], (2, 6, 2, 6, 3, 3)).reshape(
        2, 12, 18, 3
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_one_op(native, name):
    assert check(SPELLINGS[name], X, tolerance=1e-5) == ["resize"]


def test_bfloat16(native):
    assert check(to((2, 13, 13, 3)), X.astype(jnp.bfloat16), tolerance=2e-2) == ["resize"]


def test_second_derivatives_under_vmap(native):
    assert set(check_transformed(to((2, 6, 13, 3)), X)) == {"resize"}


def test_two_resizes_and_a_step_that_is_also_read(native):
    def twice(x):
        rows = to((2, 13, 6, 3))(x)
        return rows, to((2, 6, 13, 3))(to((2, 13, 13, 3))(rows))

    assert check(twice, X, tolerance=1e-5) == ["resize"] * 2


LOOKALIKES = {
    "a dense table": lambda x: x @ jnp.cos(jnp.outer(coordinates(3), coordinates(8))),
    "an identity": lambda x: x @ jnp.eye(3),
    "a reversal": lambda x: x[:, (5 - coordinates(6)).astype(int)],
    "indices out of range": lambda x: jnp.take(x, (2 * coordinates(6)).astype(int), 1),
    "a part of an axis": lambda x: x[:, (coordinates(12) / 8).astype(int)],
    "a repeated edge": lambda x: x[:, jnp.minimum(coordinates(60), 5).astype(int)],
    "indices that XLA may round either way": lambda x: x[
        :, jnp.round((coordinates(21) + 0.5) * (6 / 21) - 0.5).astype(int)
    ],
    "a tiling": lambda x: jnp.tile(x, (1, 2, 2, 1)),
    "repeated heads": lambda x: x.repeat(4, 2),
    "a broadcast cut elsewhere": lambda x: jnp.broadcast_to(
        x[:, :, None, :, None], (2, 6, 2, 6, 3, 3)
    ).reshape(2, 18, 12, 3),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_resize_is_left(native, name):
    assert not custom_calls(with_gradients(jax_mkl.accelerate(LOOKALIKES[name])), X)


def test_a_dense_table_or_a_long_repeat_takes_no_memory_to_match():
    def function(x, signal):
        angles = jnp.outer(coordinates(1024), coordinates(1024))
        tables = [jnp.sin(angles), jnp.tril(jnp.cos(angles)), jnp.tril(angles)]
        return [x @ table for table in tables], signal.repeat(8, 1)

    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(2, 1024), (2, 2**20)]]
    tracemalloc.start()
    try:
        jax.eval_shape(jax_mkl.accelerate(function), *arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8e6


def test_a_pixel_on_the_edge_is_in_or_out_as_in_stock_jax(native):
    def moved(x):
        scale, translation = jnp.full(1, 1.3), jnp.full(1, 1.5)
        return jax.image.scale_and_translate(x, (20,), (0,), scale, translation, "linear")

    jax.config.update("jax_disable_most_optimizations", False)  # `quick_compiles` restores it.
    x = np.arange(1, 11, dtype=np.float32)
    assert_close(run(jax_mkl.accelerate(moved), x), jax.jit(moved)(x), 1e-5)


@pytest.mark.parametrize(
    ("before", "after", "method"),
    [
        ((200_000,), (300_000,), "nearest"),
        ((100_000, 3), (100_000, 6), "linear"),
        ((20_000, 2, 2), (20_000, 6, 6), "linear"),
    ],
    ids=["one long signal", "short rows", "no step of tiny images"],
)
def test_what_xla_does_faster_in_both_directions_is_left(before, after, method):
    x = jax.ShapeDtypeStruct(before, np.float32)
    assert "jax_mkl" not in str(jax.make_jaxpr(jax_mkl.accelerate(to(after, method)))(x))


def test_a_scale_that_is_an_argument_is_left_and_explained(native):
    rows = jax_mkl.explain(shifted, X, np.ones(2, np.float32))
    assert [(row.op, row.kernel) for row in rows] == [("resize", None)] * 2
    assert all("scale or translation" in row.reason and "resize" in row.remedy for row in rows)


def test_a_small_resize_is_left_and_explained():
    rows = jax_mkl.explain(to((2, 6, 13, 3)), X)
    assert [(row.op, row.reason) for row in rows] == [
        ("resize", "468 elements do not pay for a call")
    ]


@pytest.mark.parametrize(
    ("function", "forward"),
    [
        (doubled, 1),
        (lambda x: doubled(x) + 1, 0),
        (to((4, 8, 8, 32), "nearest"), 0),
        (lambda x: x.repeat(2, 2).repeat(2, 3), 0),
        (lambda x: to((4, 50, 50, 32), "nearest")(x)[:, :8, :8], 0),
        (lambda x: to((2048, 64), "nearest")(x.reshape(512, 256)), 0),
    ],
    ids=["repeat", "fusible repeat", "few pixels", "channels first", "crop", "few columns"],
)
def test_a_copy_that_xla_does_better_still_gets_its_gradient(function, forward):
    accelerated = jax_mkl.accelerate(function)
    assert len(custom_calls(accelerated, LARGE)) == forward
    assert len(custom_calls(with_gradients(accelerated), LARGE)) == forward + 1


@pytest.mark.parametrize("method", ["linear", "repeat"])
def test_between_channels_first_layers_nothing_is_transposed(native, method):
    def model(x, w):
        x = lax.conv(x, w, (1, 1), "SAME")
        x = x.repeat(2, 2).repeat(2, 3) if method == "repeat" else to((2, 8, 12, 12), method)(x)
        return lax.conv(x, w, (1, 1), "SAME")

    x, w = normal(2, 8, 6, 6), normal(8, 8, 3, 3)
    assert check(model, x, w) == ["conv", "resize", "conv"]
    program = jax.make_jaxpr(jax_mkl.accelerate(model))(x, w)
    moved = [eqn.invars[0].aval.shape for eqn in program.eqns if eqn.primitive.name == "transpose"]
    assert [shape for shape in moved if shape != w.shape] == [x.shape, (2, 12, 12, 8)]


@pytest.mark.parametrize(
    ("data_format", "methods"),
    [
        ("channels_last", ["nearest", "bilinear", "bicubic", "lanczos3", "lanczos5"]),
        ("channels_first", ["nearest", "bilinear"]),
    ],
)
def test_keras(native, data_format, methods):
    layers = [keras.layers.UpSampling2D(2, data_format, method) for method in methods]
    x = X if data_format == "channels_last" else X.transpose(0, 3, 1, 2)

    def each(x):
        return [layer(x) for layer in layers]

    expected = jax.jit(each)(x)
    with enabled():
        compiled = jax.jit(each).lower(x).compile()
    assert targets_in(compiled) == ["resize"] * len(methods)
    assert_close(compiled(x), expected, 1e-5)


def test_enable_takes_them_under_the_backend_that_they_were_traced_with():
    x, functions = normal(*LARGE.shape), [to((4, 64, 64, 32), m) for m in ("linear", "nearest")]
    functions.append(doubled)

    def each(x):
        return [function(x) for function in functions]

    expected = jax.jit(with_gradients(each))(x)
    with enabled():
        assert custom_calls(each, x)
        assert_close(jax.jit(with_gradients(each))(x), expected, 1e-5)
        with jax_mkl.backend("xla"):
            assert not custom_calls(each, x)
        x[0, 0, 0, 0] = np.nan
        assert np.isnan(functions[0](x)).sum() == 9
