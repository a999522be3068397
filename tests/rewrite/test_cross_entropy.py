"""`logsumexp`, `log_softmax` and cross-entropy under `accelerate`, against stock JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.ops.norm.exp_sum import exp_sum
from jax_mkl.rewrite.patterns import logsumexp
from tests.libraries import library
from tests.rewrite.comparing import (
    KNOWN_FLAGS,
    QUICKLY,
    assert_close,
    cases,
    check,
    check_transformed,
    compare,
    conv,
    normal,
    only,
    with_gradients,
)
from tests.support import run, targets_in

optax = library("optax")

CLASSES = 131
X = 4 * normal(4, 16, CLASSES)
LABELS = np.random.default_rng(0).integers(CLASSES, size=X.shape[:2])
KERNELS = {"exp_sum", "exp_sum_backward"}


@pytest.fixture
def small(monkeypatch):
    """Takes logits of these tests' size."""
    monkeypatch.setattr(logsumexp, "_FEWEST_ELEMENTS", 2**13)


def picked(x, labels=LABELS, **options):
    return jnp.take_along_axis(jax.nn.log_softmax(x), labels[..., None], -1, **options)


def indexed(x, labels=LABELS):
    return jax.nn.log_softmax(x)[np.arange(4)[:, None], np.arange(16), labels]


def one_hot(x, labels=LABELS, axis=-1, smoothing=0):
    weights = jax.nn.one_hot(labels, CLASSES)
    return (jax.nn.log_softmax(x) * (weights + smoothing if smoothing else weights)).sum(axis)


def by_hand(x):
    peak = x.max(-1, keepdims=True)  # Its derivative is not stopped.
    return jnp.exp(x - peak).sum(-1)


def channels_first(x):
    y = conv(x[None], jnp.cos(x[0, :1, :1]) * jnp.eye(CLASSES)[None, None])
    return jax.nn.logsumexp(jnp.moveaxis(y, -1, 1) / 2, 1, keepdims=True)


@pytest.mark.usefixtures("small")
@cases(
    optax=(lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS), True),
    mapped=(jax.vmap(jax.vmap(jax.nn.logsumexp)), True),
    by_hand=(by_hand, True),
    channels_first=(channels_first, True),
    softmax=(jax.nn.softmax, False),
    weighted=(lambda x: jax.nn.logsumexp(x, -1, b=x**2), False),
    masked=(lambda x: jax.nn.logsumexp(x, -1, where=X > 0), False),
    other_axis=(partial(jax.nn.logsumexp, axis=1), False),
    never_stored=(lambda x: jax.nn.logsumexp(x[:, :1] + x[:1], -1), False),
)
def test_spellings(function, expected):
    assert ("logsumexp" in check(function, X)) == expected


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("index", [0, 1], ids=["value", "sign"])
def test_one_result_of_a_signed_logsumexp(index):
    def function(x):
        return jax.nn.logsumexp(x, -1, return_sign=True)[index]

    jax_mkl.enable()
    try:
        result = run(function, X)
    finally:
        jax_mkl.disable()
    total = np.exp(X).sum(-1)
    assert_close(result, (np.log(total), np.sign(total))[index])


def test_only_large_logits_are_taken():
    for rows, is_taken in [(1024, True), (1023, False)]:
        (row,) = jax_mkl.explain(jax.nn.log_softmax, jax.ShapeDtypeStruct((rows, 1024), "float32"))
        assert (row.op, bool(row.kernel)) == ("logsumexp", is_taken)


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("function", "is_picked"),
    [
        (picked, True),
        (partial(picked, mode="clip"), True),
        (indexed, True),
        (lambda x, labels: jax.nn.log_softmax(x)[..., labels[1]], False),
        (partial(picked, mode="fill", fill_value=0), False),
        (one_hot, True),
        (partial(one_hot, axis=(0, 2)), True),
        (partial(one_hot, axis=1), False),
        (partial(one_hot, smoothing=0.01), False),
    ],
    ids=[
        "take",
        "clip",
        "index",
        "many labels",
        "fill with zero",
        "one hot",
        "more axes",
        "not classes",
        "smoothed",
    ],
)
def test_labels_in_and_out_of_range(function, is_picked):
    labels = LABELS.copy()
    labels[0, :4] = -1, -CLASSES - 1, CLASSES, 255
    stock = partial(function, labels=labels)
    ours = with_gradients(jax_mkl.accelerate(stock))
    assert set(compare(ours, with_gradients(stock), X + 1e4)) == KERNELS
    program = jax.make_jaxpr(jax_mkl.accelerate(stock))(X)
    assert (f"f32[4,16,{CLASSES}] = sub" not in str(program)) == is_picked


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("function", [partial(jax.nn.logsumexp, axis=-1), picked])
def test_rows_that_are_not_finite(function):
    x = X.copy()
    x[0, :3, 5], x[0, 3], x[0, 4, :2] = (np.nan, np.inf, -np.inf), -np.inf, (np.inf, np.nan)

    def derivatives(function):
        return lambda x: (with_gradients(function)(x), jax.jvp(function, [x], [X]))

    targets = compare(derivatives(jax_mkl.accelerate(function)), derivatives(function), x)
    assert set(targets) == KERNELS


@pytest.mark.usefixtures("small")
def test_one_hot_labels_keep_a_nan_but_not_one_from_a_masked_class():
    x, labels = X.copy(), LABELS.copy()
    x[0, :3, 0], labels[0, :3] = (np.nan, np.nan, -np.inf), (5, -1, 5)
    losses = jax.jit(jax_mkl.accelerate(one_hot))(x, labels)
    assert_close(losses[0, :3], np.float32([np.nan, np.nan, picked(x, labels)[0, 2, 0]]))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("flags", [[], KNOWN_FLAGS], ids=["default", "new primitives"])
def test_second_order_and_mapped(flags):
    with only(flags):
        targets = check_transformed(lambda x: jax.nn.logsumexp(x, -1) * picked(x)[..., 0] / 9, X)
    assert set(targets) >= KERNELS


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("kind", "spec", "is_taken"),
    [
        (AxisType.Explicit, P("devices"), True),
        (AxisType.Explicit, P(None, None, "devices"), False),
        (AxisType.Auto, P(None, None, "devices"), False),
    ],
)
def test_nothing_is_gathered(kind, spec, is_taken):
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
    x = normal(4, 16, 132)
    step = jax.grad(jax_mkl.accelerate(lambda x: jax.nn.logsumexp(x, -1).sum()))
    with jax.set_mesh(mesh):
        split = jax.device_put(x, NamedSharding(mesh, spec))
        compiled = jax.jit(step).lower(split).compile(QUICKLY)
        gradient = compiled(split)
    assert_close(gradient, np.exp(x) / np.exp(x).sum(-1, keepdims=True))
    assert "all-gather" not in compiled.as_text()
    assert bool(targets_in(compiled)) == is_taken


@pytest.mark.kernel
@settings(max_examples=6)
@given(st.sampled_from([1, 7, 3000]), st.integers(1, 70))
def test_the_kernels_against_numpy(rows, length):
    x, shift, dy = 5 * normal(rows, length), normal(rows, 1), normal(rows, 1, seed=1)
    x[rows // 2, 0], x[-1, -1] = np.nan, -np.inf  # Neither may reach the row before.

    def both(x):
        total, pullback = jax.vjp(lambda x: exp_sum(x, shift)[0], x)
        return total, *pullback(dy)

    with jax_mkl.backend("native"):
        total, gradient = run(both, x)
    powers = np.exp(x - shift, dtype=np.float64)
    np.testing.assert_allclose(total, powers.sum(-1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(gradient, dy * powers, rtol=1e-5)
