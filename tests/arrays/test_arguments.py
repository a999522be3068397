"""Arguments as people type them, and as they get them wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from jax_mkl import add, reduce_max, reduce_min, reorder, to_plain
from tests.arrays.checks import assert_blocked, assert_same, blocked, sample

X = sample((2, 3, 4, 5))
B = blocked(X)
WHOLE = (-1,) * 4

REFUSED = [
    (lambda: reorder(X, "NHWC", "nChw4c"), "reorder: target must be .* got 'nChw4c'"),
    (lambda: reorder(X, "NHHC", "NHWC"), "reorder: source must be .* got 'NHHC'"),
    (lambda: reorder(X, "ABCD", "ABCD"), "reorder: source must be"),
    (lambda: reorder(X, None, "NHWC"), "reorder: source must be .* got None"),
    (lambda: reorder(X, "NHWC", "NCDW"), "different axes"),
    (lambda: reorder(X, "NHWC", "nCw8c"), "different axes"),
    (lambda: reorder(X, "NWC", "NCW"), r"3 axes, but x has shape \(2, 3, 4, 5\)"),
    (lambda: reorder(X, "nChw8c", "NHWC"), "x must be a Blocked"),
    (lambda: reorder(B, "nChw8c", "NHWC"), "source must be the layout of .*nChw16c"),
    (lambda: jax_mkl.slice(X, (0, 0, 0), WHOLE), "slice: begin must have one entry"),
    (lambda: jax_mkl.slice(X, (0, 0, 0, -1), WHOLE), "slice: begin must be from 0"),
    (lambda: jax_mkl.slice(X, (0,) * 4, (1, 1, 1, -2)), "slice: size must be from -1"),
    (lambda: jax_mkl.slice(X, (0, 4, 0, 0), WHOLE), "out of range in axis 1"),
    (lambda: jax_mkl.slice(B, (0, 0, 0, 1), (1, 1, 1, 5)), "out of range in axis 3"),
    (lambda: jax_mkl.slice(X, (0.5, 0, 0, 0), WHOLE), "begin must be made of integers"),
    (lambda: jax.jit(lambda b: jax_mkl.slice(X, b, WHOLE))(np.zeros(4, int)), "cannot be traced"),
    (lambda: reduce_min(X, (1, -3)), r"reduce_min: axis=\(1, -3\) repeats"),
    (lambda: reduce_max(X, 4), "reduce_max: axis=4 is out of range"),
    (lambda: reduce_min(X, np.array([0.0])), "axis must be made of integers"),
    (lambda: jax.jit(reduce_min)(X, 0), "axis cannot be traced"),
    (lambda: reduce_min(X[:, :0], 1), "is empty, which needs initial"),
    (lambda: reduce_min(X, initial=np.ones(2)), "initial must be a scalar"),
    (lambda: reduce_min(X.astype(np.int8), initial=300), "initial must be a value of int8"),
    (lambda: reduce_min(X, initial=10**400), "reduce_min: initial is too large"),
    (lambda: add(X, -(2**64)), "add: y is too large .* got -18446744073709551616"),
    (lambda: reduce_min(X, 0, "yes"), "keepdims must be True or False"),
    (lambda: reduce_min(X * 1j), "x must have a real dtype"),
    (lambda: add(X, X[..., :2]), r"add: .*broadcast.*\(2, 3, 4, 2\)"),
    (lambda: add(B, X[..., :2]), "add: .*broadcast"),
    (lambda: add(B, blocked(X[:, :2])), "add: .*broadcast"),
    (lambda: add(B, blocked(X[0], "NWC")), "y must have the axes of"),
    (lambda: add(X, X, activation="gelu"), "add: activation must be"),
    (lambda: jax_mkl.max_pool(B, (2, 2, 2)), "window_shape must have 2 entries"),
    (lambda: jax_mkl.max_pool(B, 2, data_format="NWC"), "data_format must have the axes"),
    (lambda: jax_mkl.max_unpool(B, X.astype(int), 4), "indices must be blocked like"),
    (lambda: jax_mkl.max_pool_backward(B, B, (2, 3, 4, 6), 1), "input_shape must have the batch"),
    (lambda: jax_mkl.batch_norm(B, np.ones(16)), r"scale must have shape \(5,\)"),
    (lambda: jax_mkl.batch_norm(B, residual=blocked(X[..., :4])), "residual must broadcast"),
    (lambda: to_plain(jax_mkl.Blocked(X, B.format)), "must end in axes of"),
    (lambda: to_plain(jax_mkl.Blocked(None, B.format)), "must hold an array"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        reduce_min,
        reduce_max,
        jax_mkl.softmax,
        jax_mkl.layer_norm,
        jax_mkl.rms_norm,
        lambda x: jax_mkl.group_norm(x, 1),
        lambda x: jax_mkl.dense(x, np.ones((5, 2))),
        lambda x: jax_mkl.conv_transpose(x, np.ones((1, 1, 5, 2))),
        lambda x: jax_mkl.conv_filter_grad(x, X, (1, 1, 5, 5)),
        lambda x: jax_mkl.conv_general_dilated(x, np.ones((2, 3, 1, 1)), (1, 1), "SAME"),
        lambda x: jax_mkl.batch_norm(X, residual=x),
        lambda x: x + x,
        lambda x: 2 * x,
        jnp.sum,
        np.asarray,
    ],
)
def test_what_cannot_take_a_blocked_names_to_plain(call):
    with pytest.raises(TypeError, match="to_plain"):
        call(B)


def test_doing_nothing_is_free(backend):
    x = jnp.asarray(X)
    assert reorder(x, "NHWC", "nhwc") is x
    assert reorder(B, "nChw16c", "nChw16c") is B
    for value in (x, B):
        assert jax_mkl.slice(value, (0,) * 4, (2, -1, 4, -1)) is value
    for value in (x, X):
        assert to_plain(value) is value


def test_other_plain_layouts(onednn):
    for source, target, order in [("X", "X", [0]), ("NC", "CN", [1, 0]), ("TNC", "NTC", [1, 0, 2])]:
        x = X[(0,) * (4 - len(order))]
        assert_same(reorder(x, source, target), x.transpose(order))


def test_arrays_as_static_arguments():
    axes, begin = jnp.array([0, -1]), jnp.array([1, 0, 0, 2])

    def function(x):
        reduced = [reduce_min(x, axis) for axis in (axes, np.array([3, 0]), np.int64(1), (), None)]
        return *reduced, jax_mkl.slice(x, begin, np.array(WHOLE))

    expected = (X.min((0, 3)), X.min((0, 3)), X.min(1), X, X.min(), X[1:, ..., 2:])
    jax.tree.map(assert_same, jax.jit(function)(X), expected)


def test_add_promotes_as_jax_numpy_does():
    half, byte = X.astype(jnp.bfloat16), X.astype(np.int8)
    for x, y in [(half, 2.0), (byte, 1), (byte, half), (byte, 0.5), (X > 0, X > 1)]:
        assert jax.eval_shape(add, x, y).dtype == jax.eval_shape(jnp.add, x, y).dtype
    assert jax.eval_shape(add, blocked(half), 2.0).dtype == jnp.bfloat16


def test_empty_arrays(backend):
    def everything(x):
        nothing = lambda a: jax_mkl.slice(a, (0, 0, 0, 5), WHOLE)  # noqa: E731
        return (
            reduce_min(x[:0], 1),
            reduce_max(x[:, :0], 1, initial=3),
            add(x[:0], x[0]),
            to_plain(reorder(x[..., :0], "NHWC", "nChw8c")),
            jax.grad(lambda a: nothing(a).sum())(x),
            nothing(reorder(x, "NHWC", "nChw16c")),
        )

    *results, cut = jax.jit(everything)(X)
    expected = [X[:0, 0], np.full_like(X[:, 0], 3), X[:0], X[..., :0], 0 * X]
    jax.tree.map(assert_same, results, expected)
    assert_blocked(cut, X[..., :0])
