"""A network in eager PyTorch, channels-last."""

import torch
from torch.nn import functional

from benchmarks.suites._models.networks import EPSILON, MOMENTUM


def tensors(arrays):
    """From the form of `Network.weights`."""

    def tensor(array):
        value = torch.from_numpy(array)
        if value.ndim == 4:
            return value.permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
        return value.clone()

    return {name: {key: tensor(a) for key, a in layer.items()} for name, layer in arrays.items()}


def as_array(tensor):
    return (tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor).detach().numpy()


def apply(network, weights, statistics, x):
    def convolve(layer, x):
        own = weights[layer.name]
        x = functional.conv2d(
            x, own["kernel"], own.get("bias"), layer.stride, layer.size // 2, groups=layer.groups
        )
        if not layer.norm:
            return x
        own, running = weights[layer.norm_name], statistics[layer.norm_name]
        arrays = running["mean"], running["var"], own["scale"], own["bias"]
        return functional.batch_norm(x, *arrays, training=True, momentum=1 - MOMENTUM, eps=EPSILON)

    for block in network.blocks:
        skipped = x
        for layer in block.layers:
            x = convolve(layer, x)
            if block.residual and layer is block.layers[-1]:
                x += convolve(block.shortcut, skipped) if block.shortcut else skipped
            if layer.activation:
                x = getattr(functional, layer.activation)(x, inplace=True)
        if block.pool:
            x = functional.max_pool2d(x, *block.pool)
    return torch.addmm(weights["head"]["bias"], x.mean((2, 3)), weights["head"]["kernel"])
