"""Unmodified models take the same training steps, and the manual's recipes work."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.libraries import library, require
from tests.rewrite.comparing import QUICKLY, assert_close, enabled, kernels_in, normal
from tests.support import ROOT

nn, nnx, optax = library("flax.linen"), library("flax.nnx"), library("optax")
eqx, hk, keras = library("equinox"), library("haiku"), library("keras")

IMAGES, TARGETS, KEY = normal(4, 8, 8, 3), normal(4, 4, 4, 8), jax.random.key(0)
SINGLE_OPS = {"conv", "conv_filter_grad", "max_pool", "max_pool_backward"}
# A batch norm's other two passes run inside the convolution before it.
FUSED = {"fused_conv", "norm_affine", "norm_grad_sums"}
POOL = {"max_pool", "max_pool_backward"}


def error(y):
    return jnp.square(y - TARGETS).mean()


def same(function):
    return function


def train(step, state, wrap_step):
    lowered = jax.jit(wrap_step(step)).lower(state)
    compiled = lowered.compile(QUICKLY)
    return jax.tree.leaves(compiled(compiled(state))), kernels_in(lowered)


def descend(apply, params, state, wrap_step, grad=jax.grad):
    def loss(params, state):
        y, state = apply(params, state)
        return error(y), state

    def step(both):
        grads, state = grad(loss, has_aux=True)(*both)
        return jax.tree.map(lambda value, grad: value - grad / 2, both[0], grads), state

    return train(step, (params, state), wrap_step)


def linen_steps(wrap=same, wrap_step=same):
    pool = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding="SAME")
    layers = nn.Conv(8, (3, 3)), nn.BatchNorm(False, momentum=0.5), nn.relu, pool, nn.LayerNorm()
    model = nn.Sequential(layers)
    state = model.init(KEY, IMAGES)
    apply = wrap(functools.partial(model.apply, mutable=["batch_stats"]))
    params = state.pop("params")
    return descend(lambda p, s: apply({"params": p, **s}, IMAGES), params, state, wrap_step)


def nnx_steps(wrap=same, wrap_step=same):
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

    return train(step, state, wrap_step)


def equinox_steps(wrap=same, wrap_step=same, mode="batch"):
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

    def forward(arrays, state):
        return apply(eqx.combine(arrays, static), state, images)

    return descend(forward, arrays, state, wrap_step, eqx.filter_grad)


def haiku_steps(wrap=same, wrap_step=same):
    @hk.transform_with_state
    def model():
        x = jax.nn.relu(hk.BatchNorm(True, True, 0.5)(hk.Conv2D(8, 3)(IMAGES), is_training=True))
        return hk.LayerNorm(-1, True, True)(hk.max_pool(x, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"))

    return descend(functools.partial(wrap(model.apply), rng=None), *model.init(KEY), wrap_step)


def keras_model(policy):
    layers, typed = keras.layers, {"dtype": policy}
    initializer = keras.initializers.HeNormal(0)
    return keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            layers.Conv2D(8, 3, padding="same", kernel_initializer=initializer, **typed),
            layers.BatchNormalization(momentum=0.5, **typed),
            layers.ReLU(**typed),
            layers.MaxPooling2D(3, 2, "same", **typed),
            layers.LayerNormalization(**typed),
        ]
    )


def keras_steps(wrap=same, wrap_step=same, policy="float32"):
    model = keras_model(policy)
    model.compile(keras.optimizers.SGD(0.5, 0.9), "mse")
    model.compute_loss_and_updates = wrap(model.compute_loss_and_updates)
    model.train_step = wrap_step(model.train_step)
    model.fit(IMAGES, TARGETS, epochs=2, shuffle=False, verbose=0)
    groups = ("trainable_variables", "non_trainable_variables", "metrics_variables")
    state = [[variable.value for variable in getattr(model, group)] for group in groups]
    state.insert(2, [variable.value for variable in model.optimizer.variables])
    lowered = jax.jit(model.train_step).lower(tuple(state), (IMAGES, TARGETS))
    return jax.tree.leaves(state), kernels_in(lowered)


def keras_predictions(wrap=same, wrap_step=same, policy="float32"):
    model = keras_model(policy)
    model.stateless_call = wrap(model.stateless_call)
    model.predict_step = wrap_step(model.predict_step)
    predictions = model.predict(IMAGES, verbose=0)
    groups = model.trainable_variables, model.non_trainable_variables
    state = tuple([variable.value for variable in group] for group in groups)
    return [predictions], kernels_in(jax.jit(model.predict_step).lower(state, IMAGES))


def names(kernels):
    return {name for name, _ in kernels}


def in_every_way(steps, tolerance=2e-4):
    """The kernels, which must be the same wherever the line stands."""
    expected, none = steps()
    ways = [steps(jax_mkl.accelerate), steps(wrap_step=jax_mkl.accelerate)]
    with enabled():
        ways.append(steps())
    assert not none
    for results, kernels in ways:
        assert_close(results, expected, tolerance)
        assert kernels == ways[0][1]
    return names(ways[0][1])


@pytest.mark.parametrize("steps", [linen_steps, nnx_steps, equinox_steps, haiku_steps, keras_steps])
def test_training(steps, native):
    assert in_every_way(steps) >= FUSED | POOL | {"row_norm", "row_norm_backward"}


def test_keras_training_in_mixed_precision(native):
    kernels = in_every_way(functools.partial(keras_steps, policy="mixed_bfloat16"), 0.1)
    assert kernels >= POOL | {"norm_affine", "norm_grad_sums"}


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 2e-4), ("mixed_bfloat16", 0.05)])
def test_keras_predict(policy, tolerance, native):
    kernels = in_every_way(functools.partial(keras_predictions, policy=policy), tolerance)
    assert kernels >= {"conv", "max_pool", "row_norm"}


def test_single_ops(native):
    expected, _ = linen_steps()
    with enabled(fuse=False):
        state, kernels = linen_steps()
    assert_close(state, expected)
    assert names(kernels) == SINGLE_OPS


def test_equinox_moving_average_is_not_a_batch_norm(native):
    state, kernels = equinox_steps(jax_mkl.accelerate, mode="ema")
    assert_close(state, equinox_steps(mode="ema")[0])
    assert not FUSED & names(kernels)


def haiku_gradient():
    """Haiku's own `grad`, inside a transform, threads the state and the random keys."""

    @hk.transform_with_state
    def model(x):
        def energy(x):
            y = hk.BatchNorm(True, True, 0.5)(hk.Conv2D(8, 3)(x), is_training=True)
            return jnp.sin(hk.dropout(hk.next_rng_key(), 0.5, y)).sum()

        return hk.grad(energy)(x), jax.random.normal(hk.next_rng_key())

    return model.apply, (*model.init(KEY, IMAGES), KEY, IMAGES)


def linen_gradient():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.sin(nn.BatchNorm(False)(nn.Conv(8, (3, 3))(x)))

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            y, pull_back = nn.vjp(lambda module, x: module(x), nn.remat(Block)(), x)
            return pull_back(y)

    variables = Model().init(KEY, IMAGES)
    return functools.partial(Model().apply, mutable=True), (variables, IMAGES)


@pytest.mark.parametrize("make", [haiku_gradient, linen_gradient])
def test_a_gradient_inside_a_model(make, native):
    function, args = make()
    expected = jax.jit(function)(*args)
    with enabled():
        lowered = jax.jit(function).lower(*args)
    assert names(kernels_in(lowered)) >= {"norm_affine", "norm_grad_sums"}
    assert_close(lowered.compile(QUICKLY)(*args), expected)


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
    try:
        exec(recipes()["Recipes"] + recipes()[title], scope)
    finally:
        jax_mkl.disable()
    assert {"norm_affine", "norm_grad_sums"} <= bound
    assert {"conv", "fused_conv"} & bound
    assert all(np.isfinite(grad).all() for grad in jax.tree.leaves(scope.get("grads")))
