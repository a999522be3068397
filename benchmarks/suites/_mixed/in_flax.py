"""The networks in stock Flax linen. Each takes a batch and gives its loss."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from benchmarks.suites._mixed import common

LayerNorm = partial(nn.LayerNorm, epsilon=1e-5)
GroupNorm = partial(nn.GroupNorm, epsilon=1e-5)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class TransformerBlock(nn.Module):
    heads: int
    approximate_gelu: bool

    @nn.compact
    def __call__(self, x, mask=None):
        attention = nn.MultiHeadDotProductAttention(self.heads, name="attention")
        x = x + attention(LayerNorm(name="norm1")(x), mask=mask)
        y = nn.Dense(4 * x.shape[-1], name="up")(LayerNorm(name="norm2")(x))
        return x + nn.Dense(x.shape[-1], name="down")(nn.gelu(y, self.approximate_gelu))


class ViT(nn.Module):
    depth: int = 12
    width: int = 192

    @nn.compact
    def __call__(self, images, labels):
        x = nn.Conv(self.width, (16, 16), 16, "VALID", name="patches")(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x = x + self.param("positions", nn.initializers.zeros, x.shape[1:])
        for index in range(self.depth):
            x = TransformerBlock(3, approximate_gelu=False, name=f"blocks.{index}")(x)
        x = LayerNorm(name="norm")(x)[:, 0]
        return cross_entropy(nn.Dense(common.IMAGE_CLASSES, name="head")(x), labels)


class Decoder(nn.Module):
    depth: int = 4
    width: int = 384

    @nn.compact
    def __call__(self, tokens, following):
        words = nn.Embed(common.VOCABULARY, self.width, name="words")
        length = tokens.shape[1]
        x = words(tokens) + nn.Embed(length, self.width, name="positions")(jnp.arange(length))
        mask = nn.make_causal_mask(tokens)
        for index in range(self.depth):
            x = TransformerBlock(6, approximate_gelu=True, name=f"blocks.{index}")(x, mask)
        return cross_entropy(words.attend(LayerNorm(name="norm")(x)), following)


class UNetBlock(nn.Module):
    width: int
    attends: bool

    @nn.compact
    def __call__(self, x, time):
        y = nn.Conv(self.width, (3, 3), name="conv1")(nn.silu(GroupNorm(name="norm1")(x)))
        y = y + nn.Dense(self.width, name="time")(nn.silu(time))[:, None, None]
        y = nn.Conv(self.width, (3, 3), name="conv2")(nn.silu(GroupNorm(name="norm2")(y)))
        if x.shape[-1] != self.width:
            x = nn.Conv(self.width, (1, 1), name="skip")(x)
        x = x + y
        if self.attends:
            tokens = GroupNorm(name="norm3")(x).reshape(len(x), -1, self.width)
            x = x + nn.MultiHeadDotProductAttention(4, name="attention")(tokens).reshape(x.shape)
        return x


class UNet(nn.Module):
    @nn.compact
    def __call__(self, images, steps, noise):
        widths = common.UNET_WIDTHS
        angles = steps[:, None] * common.frequencies(widths[0] // 2)
        time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        time = nn.silu(nn.Dense(4 * widths[0], name="time1")(time))
        time = nn.Dense(4 * widths[0], name="time2")(time)
        x, skipped = nn.Conv(widths[0], (3, 3), name="stem")(images), []
        for level, width in enumerate(widths):
            if level:
                x = nn.Conv(x.shape[-1], (3, 3), 2, 1, name=f"shrink.{level - 1}")(x)
            x = UNetBlock(width, level > 0, name=f"down.{level}")(x, time)
            skipped.append(x)
        x = UNetBlock(widths[-1], True, name="middle")(x, time)
        for level, width in reversed(list(enumerate(widths))):
            x = jnp.concatenate([x, skipped.pop()], -1)
            x = UNetBlock(width, level > 0, name=f"up.{level}")(x, time)
            if level:
                x = jax.image.resize(x, (*skipped[-1].shape[:-1], width), "nearest")
                x = nn.Conv(width, (3, 3), name=f"grow.{level - 1}")(x)
        x = nn.Conv(noise.shape[-1], (3, 3), name="head")(nn.silu(GroupNorm(name="norm")(x)))
        return jnp.mean((x - noise) ** 2)


class ConvNorm(nn.Module):
    width: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(
            self.width,
            (self.size, self.size),
            self.stride,
            self.size // 2 * self.dilation,
            kernel_dilation=self.dilation,
            feature_group_count=self.groups,
            use_bias=False,
            name="conv",
        )(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9, name="norm")(x)


class InvertedResidual(nn.Module):
    expansion: int
    width: int
    stride: int
    dilation: int

    @nn.compact
    def __call__(self, x):
        wide = x.shape[-1] * self.expansion
        y = nn.relu6(ConvNorm(wide, name="expand")(x)) if self.expansion > 1 else x
        y = nn.relu6(ConvNorm(wide, 3, self.stride, self.dilation, wide, name="depthwise")(y))
        y = ConvNorm(self.width, name="project")(y)
        return x + y if x.shape == y.shape else y


class DeepLab(nn.Module):
    @nn.compact
    def __call__(self, images, labels):
        x = nn.relu6(ConvNorm(32, 3, 2, name="stem")(images))
        for index, block in enumerate(common.mobilenet_blocks()):
            x = InvertedResidual(*block, name=f"blocks.{index}")(x)
        branches = [
            nn.relu(ConvNorm(256, size, dilation=rate, name=f"branches.{index}")(x))
            for index, (size, rate) in enumerate(common.ATROUS_BRANCHES)
        ]
        pooled = nn.relu(ConvNorm(256, name="pooled")(x.mean((1, 2), keepdims=True)))
        branches.append(jax.image.resize(pooled, branches[0].shape, "bilinear"))
        x = nn.relu(ConvNorm(256, name="project")(jnp.concatenate(branches, -1)))
        x = nn.relu(ConvNorm(256, 3, name="refine")(x))
        x = nn.Conv(common.PIXEL_CLASSES, (1, 1), name="head")(x)
        return cross_entropy(jax.image.resize(x, (*labels.shape, x.shape[-1]), "bilinear"), labels)


class Recogniser(nn.Module):
    hidden: int = 256

    @nn.compact
    def __call__(self, x, text):
        for index, (width, window) in enumerate(common.RECOGNISER_STAGES):
            x = nn.relu(ConvNorm(width, 3, name=f"stages.{index}")(x))
            x = nn.max_pool(x, window, window) if window else x
        x = x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
        for layer in range(2):
            names = f"lstm.l{layer}", f"lstm.l{layer}_reverse"
            cells = (nn.OptimizedLSTMCell(self.hidden, name=name) for name in names)
            x = nn.Bidirectional(*map(nn.RNN, cells))(x)
        logits = nn.Dense(common.CHARACTERS, name="head")(x)
        return optax.ctc_loss(logits, jnp.zeros(x.shape[:2]), text, jnp.zeros(text.shape)).mean()


def variables(model, batch):
    """The weights and the running statistics."""

    def weights(path, array):
        is_by_head = path[-2:-1] in [("query",), ("key",), ("value",)]
        shape = (array.shape[0], array.size // array.shape[0]) if is_by_head else array.shape
        return common.initial(".".join(path), shape).reshape(array.shape)

    shapes = jax.eval_shape(model.init, jax.random.key(0), *batch)
    params = {path: weights(path, array) for path, array in flatten_dict(shapes["params"]).items()}
    return unflatten_dict(params), jax.tree.map(jnp.ones_like, shapes.get("batch_stats", {}))


def step(model, params, statistics, *batch):
    def loss(params):
        variables = {"params": params, "batch_stats": statistics}
        return model.apply(variables, *batch, mutable=["batch_stats"])

    return jax.value_and_grad(loss, has_aux=True)(params)


def export(result):
    (loss, _), gradients = jax.device_get(result)
    return common.export(loss, flatten_dict(gradients, sep="."))
