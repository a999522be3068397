"""A BERT sentence encoder in stock Flax linen."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp

LayerNorm = partial(nn.LayerNorm, epsilon=1e-12)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(self.heads, name="attention")
        x = LayerNorm(name="norm1")(x + attention(x, mask=mask))
        y = nn.gelu(nn.Dense(4 * x.shape[-1], name="up")(x), approximate=False)
        return LayerNorm(name="norm2")(x + nn.Dense(x.shape[-1], name="down")(y))


class SentenceEncoder(nn.Module):
    depth: int
    width: int
    heads: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens, mask):
        x = nn.Embed(self.vocabulary, self.width, name="word")(tokens)
        x = x + nn.Embed(2, self.width, name="token_type")(jnp.zeros_like(tokens))
        x = x + nn.Embed(512, self.width, name="position")(jnp.arange(tokens.shape[1]))
        x = LayerNorm(name="norm")(x)
        for index in range(self.depth):
            x = Block(self.heads, name=f"block{index}")(x, mask[:, None, None, :] > 0)
        mean = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        return mean / jnp.linalg.norm(mean, axis=-1, keepdims=True)


def variables(weights, depth, heads):
    """Those of `SentenceEncoder`, from a checkpoint's arrays."""

    def norm(name):
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def dense(name, inputs=(), outputs=()):
        """`inputs` and `outputs` are sizes of axes to split off the front of each side."""
        kernel = weights[f"{name}.weight"].T
        bias = weights[f"{name}.bias"].reshape(*outputs, -1)
        return {"kernel": kernel.reshape(*inputs, -1, *bias.shape), "bias": bias}

    def block(name):
        attention = {
            part: dense(f"{name}.attention.self.{part}", outputs=[heads])
            for part in ("query", "key", "value")
        }
        return {
            "attention": attention | {"out": dense(f"{name}.attention.output.dense", [heads])},
            "norm1": norm(f"{name}.attention.output.LayerNorm"),
            "up": dense(f"{name}.intermediate.dense"),
            "down": dense(f"{name}.output.dense"),
            "norm2": norm(f"{name}.output.LayerNorm"),
        }

    tables = {
        name: {"embedding": weights[f"embeddings.{name}_embeddings.weight"]}
        for name in ("word", "token_type", "position")
    }
    blocks = {f"block{index}": block(f"encoder.layer.{index}") for index in range(depth)}
    return {"params": {**tables, "norm": norm("embeddings.LayerNorm"), **blocks}}
