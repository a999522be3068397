"""The layers of a ResNet in stock Equinox: channels-first, written for one example and mapped."""

import equinox as eqx
import jax

from benchmarks.suites._models.layers import EPSILON, MOMENTUM, Initialiser, Network, padding


def _activate(x, activation):
    return getattr(jax.nn, activation)(x) if activation else x


class Builder(Initialiser):
    """Makes an Equinox layer for each set of weights."""

    def __init__(self, network, shape):
        self.modules = {}
        super().__init__(network, shape)

    def conv(self, name, x, outputs, size, stride=1, **options):
        sizes = x.shape[-1], outputs, size, stride, padding(size)
        self.modules[name] = eqx.nn.Conv2d(*sizes, use_bias=False, key=jax.random.key(0))
        return super().conv(name, x, outputs, size, stride, **options)

    def dense(self, name, x, outputs, activation=None):
        self.modules[name] = eqx.nn.Linear(x.shape[-1], outputs, key=jax.random.key(0))
        return super().dense(name, x, outputs)

    def batch_norm(self, name, x, activation=None, residual=None):
        options = {"momentum": MOMENTUM, "mode": "batch"}
        self.modules[name] = eqx.nn.BatchNorm(x.shape[-1], "batch", EPSILON, **options)
        return super().batch_norm(name, x)


class Caller:
    def __init__(self, modules, state):
        self.modules, self.state = modules, state

    def conv(self, name, x, *sizes, **options):
        return self.modules[name](x)

    dense = conv

    def batch_norm(self, name, x, activation=None, residual=None):
        x, self.state = self.modules[name](x, self.state)
        return _activate(x if residual is None else x + residual, activation)

    def max_pool(self, x, size, activation=None):
        return eqx.nn.MaxPool2d(size, 2, padding(size))(_activate(x, activation))

    def mean(self, x):
        return x.mean((1, 2))


class Model(eqx.Module):
    network: Network = eqx.field(static=True)
    layers: dict[str, eqx.Module]

    def __init__(self, network, shape):
        built = Builder(network, shape)
        self.network = network
        self.layers = {name: _loaded(m, **built.weights[name]) for name, m in built.modules.items()}

    def __call__(self, x, state):
        caller = Caller(self.layers, state)
        return self.network(caller, x), caller.state


def _loaded(layer, kernel=None, scale=None, bias=None):
    weight = scale if kernel is None else kernel.T
    if weight.ndim == 4:
        weight = weight.swapaxes(2, 3)
    layer = eqx.tree_at(lambda layer: layer.weight, layer, weight)
    if bias is None:
        return layer
    return eqx.tree_at(lambda layer: layer.bias, layer, bias.reshape(layer.bias.shape))


def build(network, shape):
    """The model's arrays, all else in it, and its state."""
    model, state = eqx.nn.make_with_state(Model)(network, shape)
    return *eqx.partition(model, eqx.is_inexact_array), state


def apply(static, arrays, state, images):
    model = eqx.combine(arrays, static)
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(images, state)


def as_weights(model):
    """A model, or its gradient, in the form of `Weights`."""
    weights = {}
    for name, layer in model.layers.items():
        weight = layer.weight.swapaxes(2, 3) if layer.weight.ndim == 4 else layer.weight
        weights[name] = {"scale" if weight.ndim == 1 else "kernel": weight.T}
        if layer.bias is not None:
            weights[name]["bias"] = layer.bias.ravel()
    return weights
