"""The layers in PyTorch: channels-first tensors, in the channels-last memory format."""

import torch
from torch.nn import functional

from benchmarks.suites._models.layers import EPSILON, MOMENTUM, Layers, padding


def _activate(x, activation):
    if activation == "gelu":
        return functional.gelu(x, approximate="tanh")
    if activation in ("silu", "sigmoid"):
        # SiLU's gradient needs its input, which working in place would have to copy first.
        return getattr(functional, activation)(x)
    return getattr(functional, activation)(x, inplace=True) if activation else x


def _for_rank(name, x):
    return getattr(functional, f"{name}{x.ndim - 2}d")


class PyTorch(Layers):
    def __init__(self, weights, statistics, training=True):
        self.weights, self.statistics, self.training = weights, statistics, training

    def conv(self, name, x, outputs, size, stride=1, *, depthwise=False, bias=False):
        groups = outputs if depthwise else 1
        return _for_rank("conv", x)(x, *self._linear(name), stride, padding(size), groups=groups)

    def upsample(self, name, x, outputs):
        kernel, bias = self._linear(name)
        # `lax` reads a transposed convolution's window the other way round.
        kernel = kernel.transpose(0, 1).flip(tuple(range(2, x.ndim)))
        return _for_rank("conv_transpose", x)(x, kernel, bias, 2)

    def dense(self, name, x, outputs, activation=None):
        x = functional.linear(x.movedim(1, -1), *self._linear(name))
        return _activate(x, activation).movedim(-1, 1)

    def batch_norm(self, name, x, activation=None, residual=None):
        own, running = self.weights[name], self.statistics[name]
        arrays = running["mean"], running["var"], own["scale"], own["bias"]
        x = functional.batch_norm(x, *arrays, self.training, momentum=1 - MOMENTUM, eps=EPSILON)
        if residual is not None:
            x += residual
        return _activate(x, activation)

    def layer_norm(self, name, x):
        own = self.weights[name]
        x = functional.layer_norm(
            x.movedim(1, -1), x.shape[1:2], own["scale"], own["bias"], EPSILON
        )
        return x.movedim(-1, 1)

    def scale(self, name, x):
        return (x.movedim(1, -1) * self.weights[name]["scale"]).movedim(-1, 1)

    def max_pool(self, x, size, activation=None):
        return _for_rank("max_pool", x)(_activate(x, activation), size, 2, padding(size))

    def avg_pool(self, x):
        return _for_rank("avg_pool", x)(x, 2)

    def mean(self, x):
        return x.mean(tuple(range(2, x.ndim)))

    def gate(self, x, gates):
        return x * gates[:, :, None, None]

    def join(self, x, y):
        return torch.cat([x, y], 1)

    def _linear(self, name):
        return self.weights[name]["kernel"], self.weights[name].get("bias")


def tensors(arrays):
    """From the form of `Weights`. A kernel becomes (out, in, *window), with `in` innermost."""

    def tensor(array):
        value = torch.from_numpy(array).movedim(-1, 0).clone(memory_format=torch.contiguous_format)
        return value.movedim(-1, 1) if value.ndim > 1 else value

    return {name: {key: tensor(a) for key, a in layer.items()} for name, layer in arrays.items()}


def as_array(tensor):
    return (tensor.movedim((1, 0), (-2, -1)) if tensor.ndim > 1 else tensor).detach().numpy()


def loss(network, weights, statistics, images, labels):
    return functional.cross_entropy(network(PyTorch(weights, statistics), images), labels)
