"""The models of the benchmarks and the examples are the ones that they claim to be."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np

import jax_mkl
from benchmarks.suites import mixed_models
from examples import transformer_models
from tests.libraries import library
from tests.rewrite.comparing import compare, normal

in_flax = library("benchmarks.suites._mixed.in_flax")


def test_the_vision_transformer_has_the_published_number_of_weights():
    row = mixed_models.SUITE.rows[0]
    one, two = (
        sum(w.size for w in jax.tree.leaves(in_flax.variables(model, row.batch(row.shape))))
        for model in (in_flax.ViT(depth=1), in_flax.ViT(depth=2))
    )
    assert one + (in_flax.ViT.depth - 1) * (two - one) == 5_717_416


def random_layers(**shapes):
    """Each name's parts, joined by two underscores, are its path."""
    tree = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        layer = reduce(lambda tree, key: tree.setdefault(key, {}), name.split("__"), tree)
        layer["weight"] = normal(*shape, seed=seed) / shape[0] ** (0.5 * (len(shape) > 1))
        layer["bias"] = normal(shape[-1], seed=seed + 50) / 4
    return tree


def test_the_examples_vit_gives_the_same_logits_on_our_kernels():
    width, square = 32, (32, 32)
    block = random_layers(
        layernorm_before=[width],
        attention__attention__query=square,
        attention__attention__key=square,
        attention__attention__value=square,
        attention__output__dense=square,
        layernorm_after=[width],
        intermediate__dense=(width, 64),
        output__dense=(64, width),
    )
    weights = random_layers(classifier=(width, 10), vit__layernorm=[width])
    weights["vit"]["encoder"] = {"layer": {"0": block}}
    projection = {"weight": normal(width, 3, 4, 4) / 7, "bias": normal(width)}
    weights["vit"]["embeddings"] = {
        "patch_embeddings": {"projection": projection},
        "cls_token": normal(1, 1, width),
        "position_embeddings": normal(1, 65, width),
    }
    model = partial(transformer_models.classify, heads=2)
    with jax_mkl.backend("native"):
        targets = compare(jax_mkl.accelerate(model), model, weights, normal(2, 32, 32, 3))
    assert {"conv", "row_norm", "attention"} <= set(targets)


def test_the_examples_gpt2_gives_the_same_logits_from_its_cache_and_on_our_kernels():
    width, heads, count = 32, 2, 4
    model = random_layers(
        wte=(50, width),
        wpe=(16, width),
        h__0__ln_1=[width],
        h__0__attn__c_attn=(width, 3 * width),
        h__0__attn__c_proj=(width, width),
        h__0__ln_2=[width],
        h__0__mlp__c_fc=(width, 64),
        h__0__mlp__c_proj=(64, width),
        ln_f=[width],
    )
    model["h"]["1"] = model["h"]["0"]  # The second reads what the first made of earlier tokens.
    prompts = np.arange(10).reshape(2, 5)

    def from_cache(model):
        return transformer_models.generate({"transformer": model}, prompts, count, heads)

    def all_at_once(model):
        tokens = jnp.concatenate([prompts, from_cache(model).argmax(-1)[:, :-1]], 1)
        empty = jnp.zeros((*tokens.shape, heads, width // heads))
        return transformer_models.read(model, tokens, [(empty, empty)] * 2, 0)[0]

    with jax_mkl.backend("native"):
        targets = compare(jax_mkl.accelerate(lambda m: from_cache(m)[:, -1]), all_at_once, model)
    assert "attention" in targets
