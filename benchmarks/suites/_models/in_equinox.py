"""A network in stock Equinox: channels-first, written for one example and mapped."""

import equinox as eqx
import jax

from benchmarks.suites._models.networks import EPSILON, MOMENTUM, Network


class Model(eqx.Module):
    network: Network = eqx.field(static=True)
    layers: dict[str, eqx.Module]

    def __init__(self, network):
        key, weights = jax.random.key(0), network.weights()
        layers = {"head": eqx.nn.Linear(*weights["head"]["kernel"].shape, key=key)}
        for layer in network.layers:
            layers[layer.name] = eqx.nn.Conv2d(
                layer.inputs,
                layer.outputs,
                layer.size,
                layer.stride,
                layer.size // 2,
                groups=layer.groups,
                use_bias=not layer.norm,
                key=key,
            )
            if layer.norm:
                layers[layer.norm_name] = eqx.nn.BatchNorm(
                    layer.outputs, "batch", EPSILON, momentum=MOMENTUM, mode="batch"
                )
        self.network = network
        self.layers = {name: _loaded(layer, **weights[name]) for name, layer in layers.items()}

    def __call__(self, x, state):
        def convolve(layer, x):
            nonlocal state
            x = self.layers[layer.name](x)
            if layer.norm:
                x, state = self.layers[layer.norm_name](x, state)
            return x

        for block in self.network.blocks:
            skipped = x
            for layer in block.layers:
                x = convolve(layer, x)
                if block.residual and layer is block.layers[-1]:
                    x += convolve(block.shortcut, skipped) if block.shortcut else skipped
                if layer.activation:
                    x = getattr(jax.nn, layer.activation)(x)
            if block.pool:
                x = eqx.nn.MaxPool2d(*block.pool)(x)
        return self.layers["head"](x.mean((1, 2))), state


def _loaded(layer, kernel=None, scale=None, bias=None):
    weight = scale if kernel is None else kernel.T
    if weight.ndim == 4:
        weight = weight.swapaxes(2, 3)
    layer = eqx.tree_at(lambda layer: layer.weight, layer, weight)
    if bias is None:
        return layer
    return eqx.tree_at(lambda layer: layer.bias, layer, bias.reshape(layer.bias.shape))


def build(network):
    """The model's arrays, all else in it, and its state."""
    model, state = eqx.nn.make_with_state(Model)(network)
    return *eqx.partition(model, eqx.is_inexact_array), state


def apply(static, arrays, state, images):
    model = eqx.combine(arrays, static)
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(images, state)


def as_weights(model):
    """A model, or its gradient, in the form of `Network.weights`."""
    weights = {}
    for name, layer in model.layers.items():
        weight = layer.weight.swapaxes(2, 3) if layer.weight.ndim == 4 else layer.weight
        weights[name] = {"scale" if weight.ndim == 1 else "kernel": weight.T}
        if layer.bias is not None:
            weights[name]["bias"] = layer.bias.ravel()
    return weights
