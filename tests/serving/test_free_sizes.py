"""Models that are saved with symbolic sizes keep the kernels that they have at fixed ones."""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_mkl
from tests.libraries import library
from tests.serving.support import assert_close, drawn, free, images
from tests.support import targets_in

nn = library("flax.linen")


def applied(module, *args):
    leaves, structure = jax.tree.flatten(jax.eval_shape(module.init, jax.random.key(0), *args))
    weights = (drawn(*leaf.shape, seed=seed) / 4 for seed, leaf in enumerate(leaves))
    return partial(module.apply, structure.unflatten(weights))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask):
        positions = self.param("positions", nn.initializers.zeros, (64, 64))
        x = nn.Embed(100, 64)(tokens) + positions[: tokens.shape[1]]
        visible = nn.combine_masks(nn.make_causal_mask(mask), nn.make_attention_mask(mask, mask))
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=visible)
        return nn.gelu(nn.Dense(64)(x), approximate=False)


def tokens_and_mask(batch, length):
    tokens = np.random.default_rng(0).integers(100, size=(batch, length), dtype=np.int32)
    return tokens, (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int32)


def saved(fn, *examples, folder, **options):
    jax_mkl.freeze(fn, *examples, **options).save(folder / "model")
    return jax_mkl.load(folder / "model")


def kernels(model, *args):
    """Also gives the results, from the same compilation."""
    compiled = jax.jit(model).lower(*args).compile()
    return Counter(targets_in(compiled)), compiled(*args)


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    fn = applied(Transformer(), *tokens_and_mask(1, 2))
    example = free("batch, length", np.int32, constraints=["length <= 64"])
    return fn, saved(fn, example, example, folder=tmp_path_factory.mktemp("saved"))


def test_transformer(transformer):
    (fn, model), args = transformer, tokens_and_mask(3, 64)
    calls, found = kernels(model, *args)
    assert calls == {"packed_conv": 5, "attention": 1, "row_norm": 1}
    assert_close(found, jax.jit(fn)(*args))


def test_sizes_must_keep_to_their_constraints_and_agree(transformer):
    (tokens, mask), longer = tokens_and_mask(2, 9), tokens_and_mask(2, 65)
    for args in (longer, (tokens, mask[:1])):
        with pytest.raises(ValueError, match=r"int32\[batch, length\]\), where length <= 64"):
            transformer[1](*args)


def test_constraint_on_a_size_that_no_argument_has(tmp_path):
    frozen = jax_mkl.freeze(jnp.sin, free("batch", constraints=["length <= 64"]))
    with pytest.raises(ValueError, match=r"\['length'\], which no argument has"):
        frozen.save(tmp_path / "model")


@pytest.mark.parametrize("fn", [lambda x: x / len(x), lambda x: x + jnp.ones(9)[: x.shape[0]]])
def test_model_that_cannot_be_traced_with_a_free_size_gets_advice(fn):
    with pytest.raises(TypeError, match=r"x\.shape\[0\] for len\(x\).*constraints="):
        jax_mkl.freeze(fn, free("length"))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Conv(32, (3, 3), 2)(x))
        y = nn.relu6(nn.Conv(64, (1, 1))(x))
        y = nn.relu6(nn.Conv(64, (3, 3), feature_group_count=64)(y))
        return nn.Conv(32, (3, 3), padding="VALID")(x + nn.Conv(32, (1, 1))(y))


@pytest.mark.parametrize(
    ("dtype", "tolerance", "expected"),
    [(None, 2e-5, {"packed_conv": 4, "conv": 1}), (np.int8, 0.05, {"quantized_conv": 5})],
)
def test_convolutions_of_any_height_and_width(dtype, tolerance, expected, tmp_path):
    x = images(2, 20, 16)[:, :14]
    fn, options = applied(Convolutional(), x), {"dtype": dtype}
    options["calibration"] = [(x,)] if dtype else None
    # Forced, so that no layer stays in floats because of this processor's speed.
    with jax_mkl.backend("native" if dtype else "auto"):
        model = saved(fn, free("batch, 2 * height, 2 * width, 16"), folder=tmp_path, **options)
    calls, found = kernels(model, x)
    assert_close(found, jax.jit(fn)(x), tolerance)
    assert calls == expected


def test_int8_weighs_its_cost_at_a_free_length():
    x = drawn(2, 50, 64)
    fn = applied(nn.Conv(64, (3,)), x)
    (row,) = jax_mkl.freeze(fn, free("batch, length, 64"), dtype=np.int8).explain()
    assert row.backend != "xla"


def test_window_that_is_longer_than_the_size_that_routing_assumes(tmp_path):
    w, x = drawn(100, 32)[:, None], drawn(2, 700, 1)

    def fn(x):
        layouts = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, w, (40,), "VALID", dimension_numbers=layouts)

    model = saved(fn, free("batch, samples, 1"), folder=tmp_path)
    calls, found = kernels(model, x)
    assert calls == {"packed_conv": 1}
    assert_close(found, fn(x))
    assert model(x[:, :99]).shape == (2, 0, 32)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x, lengths):
        x = nn.RNN(nn.OptimizedLSTMCell(32))(x, seq_lengths=lengths)
        x = nn.RNN(nn.GRUCell(32), reverse=True, keep_order=True)(x)
        return nn.RNN(nn.SimpleCell(32))(x)


def test_recurrent_layers_of_any_length(tmp_path):
    args = drawn(2, 7, 32), np.int32([7, 3])
    fn = applied(Recurrent(), *args)
    examples = jax.export.symbolic_args_specs(args, ("batch, length, _", "batch"))
    calls, found = kernels(saved(fn, *examples, folder=tmp_path), *args)
    assert calls["packed_recurrence"] == 2, calls
    assert_close(found, jax.jit(fn)(*args))


def test_gradient_of_an_accelerated_cell_of_any_length():
    x = drawn(2, 7, 32)
    fn = applied(nn.RNN(nn.OptimizedLSTMCell(32)), x)

    def gradient(model):
        return jax.grad(lambda x: jnp.sum(model(x) ** 2))

    exported = jax_mkl.export(gradient(jax_mkl.accelerate(fn)))(free("2, length, 32"))
    assert "@jax_mkl_recurrence" in exported.mlir_module()
    assert_close(exported.call(x), jax.jit(gradient(fn))(x))
