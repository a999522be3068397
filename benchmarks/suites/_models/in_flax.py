"""The layers in stock Flax linen."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from benchmarks.suites._models.layers import EPSILON, MOMENTUM, Layers, Network, padding


def _activate(x, activation):
    return getattr(nn, activation)(x) if activation else x


class Scale(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("scale", nn.initializers.ones, x.shape[-1:]).astype(x.dtype)


class Flax(Layers):
    def __init__(self, dtype, training=True):
        self.dtype, self.training = dtype, training

    def conv(self, name, x, outputs, size, stride=1, *, depthwise=False, bias=False):
        return nn.Conv(
            outputs,
            (size,) * (x.ndim - 2),
            stride,
            padding(size),
            feature_group_count=outputs if depthwise else 1,
            use_bias=bias,
            dtype=self.dtype,
            name=name,
        )(x)

    def upsample(self, name, x, outputs):
        window = (2,) * (x.ndim - 2)
        return nn.ConvTranspose(outputs, window, window, dtype=self.dtype, name=name)(x)

    def dense(self, name, x, outputs, activation=None):
        return _activate(nn.Dense(outputs, dtype=self.dtype, name=name)(x), activation)

    def batch_norm(self, name, x, activation=None, residual=None):
        norm = nn.BatchNorm(momentum=MOMENTUM, epsilon=EPSILON, dtype=self.dtype, name=name)
        x = norm(x, use_running_average=not self.training)
        return _activate(x if residual is None else x + residual, activation)

    def layer_norm(self, name, x):
        return nn.LayerNorm(EPSILON, dtype=self.dtype, name=name)(x)

    def scale(self, name, x):
        return Scale(name=name)(x)

    def max_pool(self, x, size, activation=None):
        rank, sides = x.ndim - 2, (padding(size),) * 2
        return nn.max_pool(_activate(x, activation), (size,) * rank, (2,) * rank, [sides] * rank)

    def avg_pool(self, x):
        window = (2,) * (x.ndim - 2)
        return nn.avg_pool(x, window, window)

    def mean(self, x):
        return x.mean(range(1, x.ndim - 1))

    def gate(self, x, gates):
        return x * gates[:, None, None, :]

    def join(self, x, y):
        return jnp.concatenate([x, y], -1)


class Model(nn.Module):
    network: Network
    dtype: Any
    training: bool = True

    @nn.compact
    def __call__(self, x):
        return self.network(Flax(self.dtype, self.training), x)


def apply(network, weights, statistics, images, dtype=None):
    variables = {"params": weights, "batch_stats": statistics}
    return Model(network, dtype).apply(variables, images, mutable=["batch_stats"])
