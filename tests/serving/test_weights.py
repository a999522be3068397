"""A frozen model has its own weights, once, however the model held them."""

import collections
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
from jax_mkl.serving.known import Store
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
    "mappings": lambda w: partial(
        lambda w, x: x @ w["w"], collections.ChainMap(types.MappingProxyType(w))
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


def test_a_closure_keeps_its_variables_but_those_that_it_assigns_to():
    w, scale, traces = drawn(96, 96), 2.0, 0

    def model(x):
        nonlocal traces
        traces += 1
        return x @ w * scale

    frozen = jax_mkl.freeze(model, X)
    scale = 3.0
    assert_close(frozen(OTHER), OTHER @ w * 2)
    assert traces == 2


class Part:
    def __init__(self, w=None):
        self.w = w


GATED = Part()


def test_objects_that_are_told_apart_by_identity():
    class Model:
        def __init__(self):
            self.parts, self.mode = [Part(drawn(96, seed=seed)) for seed in range(3)], GATED
            first, second, third = self.parts
            self.skipped, self.negated, self.scales = {first}, frozenset([second]), {(third,): 2}

        def __call__(self, x):
            for part in self.parts:
                if part not in self.skipped:
                    sign = -1 if part in self.negated else 1
                    x = x + part.w * sign * self.scales.get((part,), 1)
            return x * x if self.mode is GATED else x

    assert_close(jax_mkl.freeze(Model(), X)(X), Model()(X))


def test_a_change_to_what_cannot_be_copied_is_refused():
    class Model:
        w, unread = drawn(96, 96), drawn(3)

        def __call__(self, x):
            return x @ self.w.T

    frozen = jax_mkl.freeze(Model(), X)
    Model.unread[...] = 0
    assert_close(frozen(OTHER), OTHER @ Model.w.T)
    Model.w[...] = 0
    assert_close(frozen(X), X @ drawn(96, 96).T)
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
        for x in (images(2), images(1, 5), images(0)):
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


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int4, np.int8, np.int32])
def test_weights_of_other_types_are_recovered_exactly(dtype):
    largest = 2**30 if dtype == np.int32 else 7
    w = np.random.default_rng(0).integers(-largest, largest, (96, 96)).astype(dtype)
    scales = drawn(96) ** 2 + 0.1

    def model(x):
        return x @ (scales * jnp.asarray(w).astype(np.float32)) if len(x) == 1 else w

    frozen = jax_mkl.freeze(model, X)
    assert_close(frozen(X), model(X))
    assert_close(frozen(OTHER), w, 0)


def test_a_long_scale_is_not_taken_for_the_weights():
    scales, w = drawn(4096) ** 2 + 1, drawn(16, 4096)

    def model(x):
        return x @ w * scales if len(x) == 1 else x[:, :1] + scales

    with counting_new_bytes() as new_bytes:
        frozen = jax_mkl.freeze(model, drawn(1, 16))
        assert_close(frozen(drawn(2, 16)), model(drawn(2, 16)))
        assert new_bytes() < 1.5 * w.nbytes


def test_an_example_in_a_half_type_does_not_round_the_weights_of_other_calls():
    w = drawn(96, 96)
    frozen = jax_mkl.freeze(lambda x: x @ jnp.asarray(w, x.dtype), X.astype(jnp.bfloat16))
    assert_close(frozen(X), X @ w)


def test_signed_and_unsigned_bytes_of_one_shape():
    codes = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    x, weights = codes[:4], [codes.view(np.int8), codes]
    frozen = jax_mkl.freeze(
        lambda x: [lax.dot(x, w, preferred_element_type=np.int32) for w in weights], x
    )
    assert_close(frozen(x), [x.astype(np.int32) @ w for w in weights], 0)


def test_a_shape_that_is_interrupted_can_be_called_again(monkeypatch):
    w = drawn(96, 96)
    frozen = jax_mkl.freeze(lambda x: x @ w if len(x) == 1 else x @ w.T, X)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Store, "keep_only", interrupt)
        with pytest.raises(KeyboardInterrupt):
            frozen(OTHER)
    assert_close([frozen(OTHER), frozen(X)], [OTHER @ w.T, X @ w])
