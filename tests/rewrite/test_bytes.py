"""Stock convolutions and products of bytes, with sums in int32, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from jax_mkl.sweep.draws import any_bits
from jax_mkl.sweep.oracles.conv import Convolution
from tests.support import custom_calls, targets_in

pytestmark = pytest.mark.usefixtures("quick_compiles")

draw = partial(any_bits, np.random.default_rng(0))
PROBLEM = Convolution(2, (12, 12), (3, 3), 24, 32, padding=1)
X, W = (draw(shape, np.int8) for shape in PROBLEM.shapes[:2])
Y = PROBLEM.expected(X, W, np.zeros(PROBLEM.shapes[2]))[0].astype(np.int32)
ROWS, MATRIX = draw((2, 40, 160), np.uint8), draw((160, 96), np.int8)
PRODUCT = ROWS.astype(np.int32) @ MATRIX
matmul = partial(jnp.matmul, preferred_element_type=np.int32)


def conv(x, w, padding="SAME", **options):
    options = {
        "dimension_numbers": ("NHWC", "HWIO", "NHWC"),
        "preferred_element_type": np.int32,
    } | options
    return lax.conv_general_dilated(x, w, (1, 1), padding, **options)


def both(x, w, rows, matrix):
    return conv(x, w), matmul(rows, matrix)


def check(function, operands, expected, calls):
    compiled = jax.jit(function).lower(*operands).compile()
    assert len(targets_in(compiled)) == calls
    equal = partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(equal, compiled(*operands), expected)


@pytest.mark.parametrize("fuse", [True, False])
def test_enable(fuse):
    jax_mkl.enable(fuse=fuse)
    try:
        check(lambda *operands: both(*operands), (X, W, ROWS, MATRIX), (Y, PRODUCT), 2)
        with jax_mkl.backend("xla"):
            assert not custom_calls(lambda *operands: both(*operands), X, W, ROWS, MATRIX)
    finally:
        jax_mkl.disable()


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("maps_weights", [True, False])
def test_vmap(outside, maps_weights):
    x, rows = np.stack([X, X[::-1]]), np.stack([ROWS, ROWS[::-1]])
    w, matrix = (np.stack([a, a]) if maps_weights else a for a in (W, MATRIX))
    mapped = partial(jax.vmap, in_axes=(0, 0 if maps_weights else None) * 2)
    function = mapped(jax_mkl.accelerate(both)) if outside else jax_mkl.accelerate(mapped(both))
    expected = np.stack([Y, Y[::-1]]), np.stack([PRODUCT, PRODUCT[::-1]])
    check(function, (x, w, rows, matrix), expected, 2)


@pytest.mark.parametrize(
    ("formula", "shapes", "dtypes"),
    [
        ("ik,jk->ij", ((5, 36), (20, 36)), ("int8", "int8")),
        ("ki,kj->ji", ((37, 5), (37, 20)), ("int8", "uint8")),
        ("bihk,hbkj->bhij", ((2, 5, 3, 9), (3, 2, 9, 17)), ("uint8", "uint8")),
        ("ikl,lajk->iaj", ((5, 3, 6), (6, 2, 9, 3)), ("uint8", "int8")),
        ("k,k->", ((50,), (50,)), ("int8", "int8")),
    ],
)
def test_any_axes_and_signs(native, formula, shapes, dtypes):
    operands = list(map(partial(any_bits, np.random.default_rng(1)), shapes, dtypes))
    product = partial(jnp.einsum, formula, preferred_element_type=np.int32)
    expected = np.einsum(formula, *(operand.astype(np.int32) for operand in operands))
    check(jax_mkl.accelerate(product), operands, expected, 1)


def test_what_surrounds_a_convolution_stays_in_integers():
    def layer(x, w, bias):
        upsampled = jnp.repeat(jnp.repeat(x, 2, 1), 2, 2)
        y = conv(jnp.pad(upsampled, ((0, 0), (1, 1), (1, 1), (0, 0))), w, "VALID")
        return jnp.maximum((y + bias) * 3 + y, 0)

    x, bias = X[:, :6, :6], np.arange(32, dtype=np.int32) + 2**24
    y = PROBLEM.expected(x.repeat(2, 1).repeat(2, 2), W, np.zeros(Y.shape))[0].astype(np.int32)
    check(jax_mkl.accelerate(layer), (x, W, bias), np.maximum((y + bias) * 3 + y, 0), 1)


def test_a_gradient_passes_by():
    def loss(scale):
        return (matmul(ROWS, MATRIX)[0, 0] * scale).sum()

    gradient = jax.grad(jax_mkl.accelerate(loss))
    np.testing.assert_array_equal(jax.jit(gradient)(np.ones(96, np.float32)), PRODUCT[0, 0])


def test_explain():
    def model(x, w, rows, matrix):
        narrow = conv(x, w, preferred_element_type=None)
        return *both(x, w, rows, matrix), narrow, matmul(matrix[:1, :8], matrix[:8])

    narrow, convolution, product, tiny = jax_mkl.explain(model, X, W, ROWS, MATRIX).rows
    assert [row.op for row in (convolution, product)] == ["integer_conv", "integer_dense"]
    assert all(row.kernel for row in (convolution, product))
    assert "preferred_element_type=int32" in narrow.reason
    assert "too small" in tiny.reason


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_freeze_packs_the_weights_once(dtype):
    x, w, matrix = X.view(dtype), W.view(dtype), MATRIX.view(dtype)

    def model(x, row):
        first = {"dimension_numbers": ("NHWC", "OIHW", "NHWC")}
        y = conv(x, w.transpose(3, 2, 0, 1).copy(), **first)
        return y, matmul(row, matrix), matmul(matrix.T.copy() // 2, row.T)

    frozen = jax_mkl.freeze(model, x, ROWS[0, :1])
    for batch in (1, 2):
        row = ROWS[0, :batch]
        wide = row.astype(np.int32)
        y = PROBLEM.expected(x, w, np.zeros(Y.shape))[0].astype(np.int32)
        expected = y[:batch], wide @ matrix, (matrix.T // 2) @ wide.T
        jax.tree.map(
            partial(np.testing.assert_array_equal, strict=True), frozen(x[:batch], row), expected
        )
    assert custom_calls(frozen, x, ROWS[0, :1]).count("quantized_conv") == 3
    layers = [row for row in frozen.explain().rows if row.layer is not None]
    assert [(row.op, row.dtype) for row in layers] == [
        (op, dtype) for op in ("conv", "dense", "dense")
    ]
    assert not layers[1].kernel.endswith("_pairs")
