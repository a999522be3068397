"""Unmodified models take the same training steps, and the manual's recipes work."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.libraries import library, require
from tests.rewrite.comparing import QUICKLY, assert_close, normal
from tests.support import ROOT, targets_in

nn, nnx, optax = library("flax.linen"), library("flax.nnx"), library("optax")
eqx, hk, keras = library("equinox"), library("haiku"), library("keras")

IMAGES, TARGETS, KEY = normal(4, 8, 8, 3), normal(4, 4, 4, 8), jax.random.key(0)
SINGLE_OPS = {"conv", "conv_filter_grad", "max_pool", "max_pool_backward"}
NORM = {"norm_moments", "norm_affine", "norm_grad_sums", "norm_input_grad"}


def error(y):
    return jnp.square(y - TARGETS).mean()


def train(step, state):
    compiled = jax.jit(step).lower(state).compile(QUICKLY)
    return jax.tree.leaves(compiled(compiled(state))), targets_in(compiled)


def descend(apply, params, state):
    def loss(params, state):
        y, state = apply(params, state)
        return error(y), state

    def step(both):
        grads, state = jax.grad(loss, has_aux=True)(*both)
        return jax.tree.map(lambda value, grad: value - grad / 2, both[0], grads), state

    return train(step, (params, state))


def linen_steps(wrap):
    pool = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    layers = nn.Conv(8, (3, 3)), nn.BatchNorm(False, momentum=0.5), nn.relu, pool, nn.LayerNorm()
    model = nn.Sequential(layers)
    state = model.init(KEY, IMAGES)
    apply = wrap(functools.partial(model.apply, mutable=["batch_stats"]))
    return descend(lambda p, s: apply({"params": p, **s}, IMAGES), state.pop("params"), state)


def nnx_steps(wrap):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(3, 8, (3, 3), rngs=rngs),
        nnx.BatchNorm(8, momentum=0.5, rngs=rngs),
        lambda x: nnx.max_pool(nnx.relu(x), (3, 3), (2, 2), "SAME"),
        nnx.LayerNorm(8, rngs=rngs),
    )
    structure, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(0.5, 0.9), wrt=nnx.Param)))

    def step(state):
        model, optimizer = nnx.merge(structure, state)
        optimizer.update(model, nnx.grad(wrap(lambda model: error(model(IMAGES))))(model))
        return nnx.state((model, optimizer))

    return train(step, state)


def equinox_steps(wrap, mode="batch"):
    def build():
        norm = eqx.nn.BatchNorm(8, "batch", momentum=0.5, mode=mode)
        return eqx.nn.Conv2d(3, 8, 3, padding=1, key=KEY), norm, eqx.nn.LayerNorm(8)

    layers, state = eqx.nn.make_with_state(build)()
    arrays, static = eqx.partition(layers, eqx.is_inexact_array)

    def one(layers, state, x):
        x, state = layers[1](layers[0](x), state)
        x = eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.relu(x))
        return jax.vmap(jax.vmap(layers[2]))(x.transpose(1, 2, 0)), state

    apply = wrap(jax.vmap(one, (None, None, 0), (0, None), axis_name="batch"))
    images = IMAGES.transpose(0, 3, 1, 2)
    return descend(lambda a, s: apply(eqx.combine(a, static), s, images), arrays, state)


def haiku_steps(wrap):
    @hk.transform_with_state
    def model():
        x = jax.nn.relu(hk.BatchNorm(True, True, 0.5)(hk.Conv2D(8, 3)(IMAGES), is_training=True))
        return hk.LayerNorm(-1, True, True)(hk.max_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"))

    return descend(functools.partial(wrap(model.apply), rng=None), *model.init(KEY))


def keras_steps(wrap, method="compute_loss_and_updates"):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            layers.Conv2D(8, 3, padding="same", kernel_initializer=keras.initializers.HeNormal(0)),
            layers.BatchNormalization(momentum=0.5),
            layers.ReLU(),
            layers.MaxPooling2D(3, 2, "same"),
            layers.LayerNormalization(),
        ]
    )
    model.compile(keras.optimizers.SGD(0.5, 0.9), "mse")
    setattr(model, method, wrap(getattr(model, method)))
    model.fit(IMAGES, TARGETS, epochs=2, shuffle=False, verbose=0)
    groups = ("trainable_variables", "non_trainable_variables", "metrics_variables")
    state = [[variable.value for variable in getattr(model, group)] for group in groups]
    state.insert(2, [variable.value for variable in model.optimizer.variables])
    compiled = jax.jit(model.train_step).lower(tuple(state), (IMAGES, TARGETS)).compile(QUICKLY)
    return jax.tree.leaves(state), targets_in(compiled)


LIBRARIES = [linen_steps, nnx_steps, equinox_steps, haiku_steps, keras_steps]


@functools.cache
def stock(steps, *options):
    state, targets = steps(lambda function: function, *options)
    assert not targets
    return state


@pytest.mark.parametrize("steps", LIBRARIES)
def test_accelerate(steps, native):
    state, targets = steps(jax_mkl.accelerate)
    assert_close(state, stock(steps))
    assert set(targets) >= SINGLE_OPS | NORM
    assert {"row_norm", "row_norm_backward"} <= set(targets)


@pytest.mark.parametrize("steps", LIBRARIES)
def test_enable(steps, native):
    expected = stock(steps)
    jax_mkl.enable(fuse=False)
    try:
        state, targets = steps(lambda function: function)
    finally:
        jax_mkl.disable()
    assert_close(state, expected)
    assert set(targets) == SINGLE_OPS


def test_keras_train_step(native):
    state, targets = keras_steps(jax_mkl.accelerate, "train_step")
    assert_close(state, stock(keras_steps))
    assert set(targets) >= SINGLE_OPS | NORM


def test_equinox_moving_average_is_not_a_batch_norm(native):
    state, targets = equinox_steps(jax_mkl.accelerate, "ema")
    assert_close(state, stock(equinox_steps, "ema"))
    assert not NORM & set(targets)


def test_keras_variables_of_a_wrapped_layer(native):
    layer = keras.layers.BatchNormalization(momentum=0.0)
    layer.build(IMAGES.shape)
    jax_mkl.accelerate(layer)(IMAGES, training=True)
    assert_close(layer.moving_mean.value, IMAGES.mean((0, 1, 2)))


def test_haiku_state_of_a_wrapped_module(native):
    model = hk.transform_with_state(
        lambda: jax_mkl.accelerate(hk.BatchNorm(True, True, 0.5))(IMAGES, is_training=True)
    )
    _, state = model.apply(*model.init(KEY), None)
    assert_close(state["batch_norm/~/mean_ema"]["average"].ravel(), IMAGES.mean((0, 1, 2)))


def recipes():
    text = (ROOT / "docs/existing-models.md").read_text()
    return dict(re.findall(r"^##+ ([^\n]+)\n[^#]*?```python\n(.*?)```", text, re.M | re.S))


RECIPES = {"Flax linen": nn, "Flax NNX": nnx, "Equinox": eqx, "Haiku": hk, "Keras 3": keras}


@pytest.mark.parametrize("title", RECIPES)
def test_recipe(title, monkeypatch):
    require(optax, RECIPES[title])
    bound = set()
    call = jax_mkl.core.custom_call.CustomCall.__call__

    def record(self, *operands):
        bound.add(self.target.removeprefix("jax_mkl_"))
        return call(self, *operands)

    monkeypatch.setattr(jax_mkl.core.custom_call.CustomCall, "__call__", record)
    scope = {}
    exec(recipes()["Recipes"] + recipes()[title], scope)
    assert {"conv", "conv_filter_grad", *NORM} <= bound
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(scope.get("grads")))
