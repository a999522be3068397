"""The layers written with jax_mkl's ops, fused as far as they allow."""

import jax.numpy as jnp

import jax_mkl
from benchmarks.suites._models.layers import EPSILON, MOMENTUM, Layers, padding


class JaxMkl(Layers):
    def __init__(self, weights, statistics):
        self.weights, self.statistics = weights, dict(statistics)

    def conv(self, name, x, outputs, size, stride=1, *, depthwise=False, bias=False):
        groups = outputs if depthwise else 1
        arrays = self._linear(name)
        return jax_mkl.conv(x, *arrays, strides=stride, padding=padding(size), groups=groups)

    def upsample(self, name, x, outputs):
        return jax_mkl.conv_transpose(x, *self._linear(name), strides=2)

    def dense(self, name, x, outputs, activation=None):
        return jax_mkl.dense(x, *self._linear(name), activation=activation)

    def batch_norm(self, name, x, activation=None, residual=None):
        x, mean, var = jax_mkl.batch_norm(
            x, **self.weights[name], epsilon=EPSILON, residual=residual, activation=activation
        )
        self.statistics[name] = {
            key: MOMENTUM * self.statistics[name][key] + (1 - MOMENTUM) * value
            for key, value in {"mean": mean, "var": var}.items()
        }
        return x

    def layer_norm(self, name, x):
        return jax_mkl.layer_norm(x, **self.weights[name], epsilon=EPSILON)

    def scale(self, name, x):
        return x * self.weights[name]["scale"]

    def max_pool(self, x, size, activation=None):
        # A ReLU commutes with the maximum, and its gradient costs nothing there.
        return jax_mkl.max_pool(x, size, 2, padding(size), activation=activation)

    def avg_pool(self, x):
        return jax_mkl.avg_pool(x, 2, 2)

    def mean(self, x):
        return x.mean(range(1, x.ndim - 1))

    def gate(self, x, gates):
        return x * gates[:, None, None, :]

    def join(self, x, y):
        return jnp.concatenate([x, y], -1)

    def _linear(self, name):
        return self.weights[name]["kernel"], self.weights[name].get("bias")


def apply(network, weights, statistics, images):
    layers = JaxMkl(weights, statistics)
    return network(layers, images), layers.statistics
