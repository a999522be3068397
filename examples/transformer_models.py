"""ViT and GPT-2 in plain JAX, which knows nothing of jax_mkl.

The weights are nested dictionaries, with the names that the Hugging Face checkpoints use.
"""

import jax
import jax.numpy as jnp
from jax import lax


def dense(layer, x):
    """The weights are (in, out)."""
    return x @ layer["weight"] + layer["bias"]


def layer_norm(layer, x, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + epsilon) * layer["weight"] + layer["bias"]


def in_order(layers):
    return [layers[str(index)] for index in range(len(layers))]


def by_head(x, heads):
    return x.reshape(*x.shape[:-1], heads, -1)


def vit_block(block, x, heads):
    y, attention = layer_norm(block["layernorm_before"], x, 1e-12), block["attention"]
    parts = (dense(attention["attention"][name], y) for name in ("query", "key", "value"))
    y = jax.nn.dot_product_attention(*(by_head(part, heads) for part in parts))
    x = x + dense(attention["output"]["dense"], y.reshape(x.shape))
    y = dense(block["intermediate"]["dense"], layer_norm(block["layernorm_after"], x, 1e-12))
    return x + dense(block["output"]["dense"], jax.nn.gelu(y, approximate=False))


def classify(weights, images, heads=12):
    """ViT's logits for channels-last images."""
    vit = weights["vit"]
    embeddings = vit["embeddings"]
    patches = embeddings["patch_embeddings"]["projection"]
    stride, layouts = patches["weight"].shape[2:], ("NHWC", "OIHW", "NHWC")
    x = lax.conv_general_dilated(images, patches["weight"], stride, "VALID", None, None, layouts)
    x = (x + patches["bias"]).reshape(x.shape[0], -1, x.shape[-1])
    x = jnp.concatenate([jnp.tile(embeddings["cls_token"], (x.shape[0], 1, 1)), x], 1)
    x = x + embeddings["position_embeddings"]
    for block in in_order(vit["encoder"]["layer"]):
        x = vit_block(block, x, heads)
    return dense(weights["classifier"], layer_norm(vit["layernorm"], x[:, 0], 1e-12))


def gpt2_block(block, x, cache, start):
    """The cache has the keys and the values, each (batch, length, heads, size)."""
    length, heads = cache[0].shape[1:3]
    joined = dense(block["attn"]["c_attn"], layer_norm(block["ln_1"], x, 1e-5))
    query, *fresh = (by_head(part, heads) for part in jnp.split(joined, 3, -1))
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, new, start, 1)
        for old, new in zip(cache, fresh, strict=True)
    )
    is_seen = jnp.arange(length) <= start + jnp.arange(x.shape[1])[:, None]
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, keys) / query.shape[-1] ** 0.5
    y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(is_seen, scores, -1e30)), values)
    x = x + dense(block["attn"]["c_proj"], y.reshape(x.shape))
    y = jax.nn.gelu(dense(block["mlp"]["c_fc"], layer_norm(block["ln_2"], x, 1e-5)))
    return x + dense(block["mlp"]["c_proj"], y), (keys, values)


def read(model, tokens, caches, start):
    """GPT-2's logits for what follows the tokens, which begin at `start`, and its new caches."""
    words, positions = model["wte"]["weight"], model["wpe"]["weight"]
    x = words[tokens] + lax.dynamic_slice_in_dim(positions, start, tokens.shape[1])
    updated = []
    for block, cache in zip(in_order(model["h"]), caches, strict=True):
        x, cache = gpt2_block(block, x, cache, start)
        updated.append(cache)
    return jnp.einsum("bd,vd->bv", layer_norm(model["ln_f"], x[:, -1], 1e-5), words), updated


def generate(weights, prompts, count, heads=12):
    """The logits of the next `count` tokens. Each time, GPT-2 goes on from the likeliest."""
    model, (batch, length) = weights["transformer"], prompts.shape
    empty = by_head(jnp.zeros((batch, length + count, model["wte"]["weight"].shape[1])), heads)
    first, caches = read(model, prompts, [(empty, empty)] * len(model["h"]), 0)

    def step(state, position):
        logits, caches = read(model, state[0].argmax(-1)[:, None], state[1], position)
        return (logits, caches), logits

    _, later = lax.scan(step, (first, caches), length + jnp.arange(count - 1))
    return jnp.concatenate([first[None], later]).swapaxes(0, 1)
