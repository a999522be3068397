"""A frozen model has its own weights, once, however the model held them."""

import gc
import types
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from tests.serving.support import (
    assert_close,
    block,
    block_weights,
    counting_new_bytes,
    drawn,
    images,
)

X, OTHER = drawn(1, 96), drawn(2, 96)
GLOBAL = {}


class Holder:
    __slots__ = ("w",)

    def __call__(self, x):
        return x @ self.w["w"]


def in_slots(w):
    holder = Holder()
    holder.w = w
    return holder


def in_a_global(w):
    GLOBAL["weights"] = w
    return lambda x: x @ GLOBAL["weights"]["w"]


def in_a_custom_jvp(w):
    function = jax.custom_jvp(lambda x: x @ w["w"])
    function.defjvps(lambda dx, y, x: dx @ w["w"])
    return function


HOLDERS = {
    "closure": lambda w: lambda x: x @ w["w"],
    "default": lambda w: lambda x, w=w: x @ w["w"],
    "partial": lambda w: partial(
        lambda w, x: x @ w.inner[0]["w"], types.SimpleNamespace(inner=[w])
    ),
    "method": lambda w: in_slots(w).__call__,
    "global": in_a_global,
    "jit": lambda w: jax.jit(jax.vmap(lambda x: x @ w["w"])),
    "custom_jvp": in_a_custom_jvp,
    "numpy": lambda w: lambda x: x @ np.asarray(w["w"]).T.T,
}


@pytest.mark.parametrize("kind", [np.array, jnp.array])
@pytest.mark.parametrize("holder", HOLDERS)
def test_later_changes_reach_no_shape(holder, kind):
    weights = {"w": kind(drawn(96, 96))}
    frozen = jax_mkl.freeze(HOLDERS[holder](weights), X)
    if kind is np.array:
        weights["w"][...] = 0
    else:
        weights["w"] = jax.jit(jnp.sin, donate_argnums=0)(weights["w"])
    for x in (X, OTHER):
        assert_close(frozen(x), x @ drawn(96, 96))


def test_a_change_to_what_cannot_be_copied_is_refused():
    class Model:
        w = drawn(96, 96)

        def __call__(self, x):
            return x @ self.w

    frozen = jax_mkl.freeze(Model(), X)
    assert_close(frozen(OTHER), OTHER @ Model.w)
    Model.w[...] = 0
    assert_close(frozen(X), X @ drawn(96, 96))
    with pytest.raises(RuntimeError, match="reads from a class or from another module has changed"):
        frozen(drawn(3, 96))


def test_what_a_call_does_to_the_state_reaches_nothing():
    state = {"count": np.zeros(1, np.float32)}

    def model(x):
        state["count"] += 1
        return x * state["count"]

    frozen = jax_mkl.freeze(model, X)
    assert_close([frozen(X), frozen(OTHER)], [X, OTHER])
    assert state["count"] == 0


def test_all_shapes_share_one_copy():
    with counting_new_bytes() as new_bytes:
        weights = jax.tree.map(jnp.array, block_weights())
        size, original = sum(w.nbytes for w in weights.values()), weakref.ref(weights["conv"])
        frozen = jax_mkl.freeze(partial(block, weights), images(1))
        del weights
        for x in (images(2), images(1, 5)):
            frozen(x)
        assert size <= new_bytes() < 1.1 * size
    gc.collect()
    assert original() is None


def test_one_example_is_not_folded_into_the_weights():
    gate, up, down = (drawn(64, 64, seed=seed) for seed in range(3))

    def model(x):
        return ((jax.nn.silu(x @ gate) * (x @ up)) @ down + x) * 2

    with counting_new_bytes() as new_bytes:
        frozen = jax_mkl.freeze(model, drawn(1, 64))
        assert [row.layer for row in frozen.explain()] == [0, 1, 2]
        for x in drawn(1, 64), drawn(3, 64):
            assert_close(frozen(x), model(x))
        assert new_bytes() < 3.5 * up.nbytes


@pytest.mark.parametrize("scale", [3.0, 0.0])
def test_a_shape_at_which_the_weights_are_used_otherwise(scale):
    stack, scales = drawn(2, 96, 96), np.full(96, scale, np.float32)

    def model(x):
        if len(x) > 1:
            return stack + x[:, None]
        return lax.scan(lambda x, w: (x @ w.T * scales + 1, None), x, stack)[0]

    frozen = jax_mkl.freeze(model, X)
    for x in (X, OTHER):
        assert_close(frozen(x), jax.jit(model)(x))
