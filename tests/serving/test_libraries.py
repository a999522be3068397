"""Each library's modules, frozen and then changed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from tests.libraries import library
from tests.serving.support import assert_close, drawn, images, packed_layers

nn, nnx = library("flax.linen"), library("flax.nnx")
eqx, hk, keras = library("equinox"), library("haiku"), library("keras")
X, OTHER = images(1), images(2)


def filled(tree):
    """Positive in one dimension, as a variance must be."""

    def fill(leaf):
        if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return leaf
        values = drawn(*leaf.shape)
        return jnp.asarray(values**2 + 0.5 if np.squeeze(values).ndim < 2 else values / 4)

    return jax.tree.map(fill, tree)


def linen_model():
    class Model(nn.Module):
        def setup(self):
            self.conv, self.norm, self.head = nn.Conv(32, (3, 3)), nn.BatchNorm(True), nn.Dense(256)

        def __call__(self, x):
            return self.head(nn.relu(self.norm(self.conv(x))).mean((1, 2)))

    variables = filled(jax.eval_shape(Model().init, jax.random.key(0), X))
    return Model().bind(variables), variables["params"]["conv"].clear


def nnx_model():
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(32, 32, (3, 3), rngs=rngs),
            nnx.BatchNorm(32, rngs=rngs),
            nnx.Dropout(0.5),
            partial(jnp.mean, axis=(1, 2)),
            nnx.Linear(32, 256, rngs=rngs),
        )

    structure, state = nnx.split(nnx.eval_shape(make))
    model = nnx.merge(structure, filled(state))
    model.eval()

    def train():
        model.train()
        model.layers[0].kernel[...] *= 2

    return model, train


def equinox_model():
    def make(key):
        pool = eqx.nn.Lambda(partial(jnp.mean, axis=(1, 2)))
        first = eqx.nn.Lambda(partial(jnp.moveaxis, source=-1, destination=0))
        conv, head = eqx.nn.Conv2d(32, 32, 3, key=key), eqx.nn.Linear(32, 256, key=key)
        return eqx.nn.Sequential([first, conv, pool, head])

    model = filled(eqx.filter_eval_shape(make, jax.random.key(0)))
    return eqx.filter_jit(eqx.filter_vmap(model)), model.layers[1].weight.delete


def haiku_model():
    @hk.transform_with_state
    def model(x, is_training):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(32, 3)(x), is_training)
        return hk.Linear(256)(x.mean((1, 2)))

    params, state = filled(jax.eval_shape(lambda: model.init(jax.random.key(0), X, True)))
    return lambda x: model.apply(params, state, None, x, False)[0], params.clear


def keras_model():
    layers, x = keras.layers, keras.Input((8, 8, 32))
    y = layers.BatchNormalization()(layers.Conv2D(32, 3, 1, "same", kernel_initializer="ones")(x))
    y = layers.GlobalAveragePooling2D()(layers.Dropout(0.5)(y + x))
    model = keras.Model(x, layers.Dense(256, kernel_initializer="ones")(y))
    model.set_weights(filled(model.get_weights()))
    return model, lambda: model.set_weights([2 * w for w in model.get_weights()])


@pytest.mark.parametrize("make", [linen_model, nnx_model, equinox_model, haiku_model, keras_model])
def test_a_module(make):
    model, change = make()
    expected = [jax.jit(lambda x: model(x))(x) for x in (X, OTHER)]
    frozen = jax_mkl.freeze(model, X)
    change()
    assert_close([frozen(X), frozen(OTHER)], expected)
    assert packed_layers(frozen, OTHER) == 2
    assert "rsqrt" not in jax.jit(frozen).lower(OTHER).as_text()


def test_a_recurrent_layer_and_attention_at_batch_one():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.RNN(nn.OptimizedLSTMCell(64))(x)
            return nn.MultiHeadDotProductAttention(2)(x)

    x = drawn(1, 16, 64)
    model = partial(Model().apply, filled(jax.eval_shape(Model().init, jax.random.key(0), x)))
    frozen = jax_mkl.freeze(model, x)
    assert_close(frozen(x), jax.jit(model)(x))
    ours = [row.op for row in frozen.explain() if row.kernel]
    assert ours == ["dense", "lstm", "dense", "dense", "dense", "attention", "dense"]


def test_a_cell_that_has_its_weights_on_the_left():
    cell = filled(eqx.filter_eval_shape(eqx.nn.GRUCell, 64, 64, key=jax.random.key(0)))

    def model(x):
        return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(64), x)[0]

    x = drawn(8, 64)
    frozen = jax_mkl.freeze(model, x)
    assert_close(frozen(x), model(x))
    assert [row.op for row in frozen.explain() if row.kernel] == ["dense", "gru"]
