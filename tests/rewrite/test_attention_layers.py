"""The attention layers of each library, against themselves without jax_mkl."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.libraries import library, require
from tests.rewrite.comparing import check, normal

nn, nnx = library("flax.linen"), library("flax.nnx")
eqx, hk, keras = library("equinox"), library("haiku"), library("keras")

X, MEMORY = normal(2, 6, 8), normal(2, 5, 8)
KEY = jax.random.key(0, impl="unsafe_rbg")  # The default generator is slow to compile.
VALID = np.arange(6) < np.array([[6], [4]])


pytestmark = pytest.mark.usefixtures("native")


def weights_like(initialise):
    """Quicker than to compile the initialisers."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(initialise))
    return structure.unflatten(normal(*leaf.shape, seed=i) / 3 for i, leaf in enumerate(leaves))


def check_once(apply, *args, **options):
    """As `check`, but the library's Python runs only once."""
    program = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(apply)(*args))
    return check(program, *jax.tree.leaves(args), **options)


def test_linen_in_bfloat16():
    options = {"dtype": "bfloat16", "dropout_rate": 0.25, "deterministic": False}
    layer = nn.MultiHeadDotProductAttention(2, **options)

    def apply(params, x):
        mask = nn.combine_masks(nn.make_causal_mask(VALID), nn.make_attention_mask(VALID, VALID))
        return layer.apply(params, x, mask=mask, dropout_rng=KEY)

    params = weights_like(lambda: layer.init(KEY, X, dropout_rng=KEY))
    assert check_once(apply, params, X, tolerance=5e-2) == ["attention+causal+mask+dropout"]


@pytest.mark.parametrize("is_kept", [True, False])
def test_sown_weights(is_kept):
    layer = nn.MultiHeadDotProductAttention(2)

    def apply(params, x):
        y, sown = layer.apply(params, x, sow_weights=True, mutable="intermediates")
        return (y, sown) if is_kept else y

    params = weights_like(lambda: layer.init(KEY, X))
    assert check_once(apply, params, X) == ["attention"] * (not is_kept)


@pytest.mark.parametrize(("rate", "expected"), [(0.0, ""), (0.25, "+dropout")])
def test_nnx(rate, expected):
    require(nnx)
    build = functools.partial(nnx.MultiHeadAttention, 4, 8, dropout_rate=rate, decode=False)
    structure, _ = nnx.split(nnx.eval_shape(lambda: build(keep_rngs=False, rngs=nnx.Rngs(KEY))))

    def apply(state, x, memory):
        layer = nnx.merge(structure, state)
        return layer(
            x, memory, mask=VALID[:, None, None, :5], deterministic=False, rngs=nnx.Rngs(KEY)
        )

    state = weights_like(lambda: nnx.state(build(keep_rngs=False, rngs=nnx.Rngs(KEY))))
    assert check_once(apply, state, X, MEMORY) == ["attention+mask" + expected]


def test_equinox():
    def build():
        return eqx.nn.MultiheadAttention(2, 8, dropout_p=0.25, key=KEY)

    _, static = eqx.partition(eqx.filter_eval_shape(build), lambda leaf: hasattr(leaf, "shape"))

    def apply(arrays, x):
        layer, mask = eqx.combine(arrays, static), jnp.tril(jnp.ones((6, 6), bool))
        keys = jax.random.split(KEY)
        return jax.vmap(lambda x, key: layer(x, x, x, mask, key=key))(x, keys)

    arrays = weights_like(lambda: eqx.filter(build(), eqx.is_array))
    assert check_once(apply, arrays, X) == ["attention+causal+dropout"]


def test_haiku():
    @hk.without_apply_rng
    @hk.transform
    def layer(x, memory):
        attend = hk.MultiHeadAttention(2, 4, w_init=jnp.zeros, value_size=3)
        return attend(x, memory, memory, VALID[:, None, None, :5])

    params = weights_like(lambda: layer.init(KEY, X, MEMORY))
    assert check_once(layer.apply, params, X, MEMORY) == ["attention+mask"]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("MultiHeadAttention", (2, 4), "+causal"),
        ("MultiHeadAttention", (2, 4, 4, 0.25), "+causal+dropout"),
        ("GroupQueryAttention", (2, 4, 2), "+causal"),
    ],
)
def test_keras(name, arguments, expected):
    layer = getattr(keras.layers, name)(*arguments, kernel_initializer="zeros")
    layer.build(X.shape, X.shape)
    state = [variable.value for variable in layer.non_trainable_variables]

    def apply(weights, x):
        return layer.stateless_call(weights, state, x, x, use_causal_mask=True, training=True)[0]

    weights = weights_like(lambda: [variable.value for variable in layer.trainable_variables])
    assert check_once(apply, weights, X) == ["attention" + expected]
