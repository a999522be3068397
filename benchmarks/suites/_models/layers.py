"""The layers that the networks are made of, and weights that are the same in every process."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.tasks import random_array

EPSILON = 1e-5
MOMENTUM = 0.9

# By layer, then "kernel", "scale" or "bias". Kernels are (*window, in, out).
Weights = dict[str, dict[str, np.ndarray]]
Network = Callable[["Layers", Any], Any]  # from images to logits


class Layers(ABC):
    """One framework's spelling of each layer. `x` is in that framework's own layout."""

    @abstractmethod
    def conv(
        self,
        name: str,
        x: Any,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        depthwise: bool = False,
        bias: bool = False,
    ) -> Any:
        """Padded by `padding(size)`."""

    @abstractmethod
    def upsample(self, name: str, x: Any, outputs: int) -> Any:
        """A transposed convolution with a bias, whose size and stride are 2."""

    @abstractmethod
    def dense(self, name: str, x: Any, outputs: int, activation: str | None = None) -> Any: ...

    @abstractmethod
    def batch_norm(
        self, name: str, x: Any, activation: str | None = None, residual: Any = None
    ) -> Any:
        """The residual is added before the activation."""

    @abstractmethod
    def layer_norm(self, name: str, x: Any) -> Any: ...

    @abstractmethod
    def scale(self, name: str, x: Any) -> Any:
        """Multiply by a weight for each channel."""

    @abstractmethod
    def max_pool(self, x: Any, size: int, activation: str | None = None) -> Any:
        """With stride 2, padded by `padding(size)`, after the activation."""

    @abstractmethod
    def avg_pool(self, x: Any) -> Any:
        """Its size and stride are 2."""

    @abstractmethod
    def mean(self, x: Any) -> Any:
        """Over the spatial axes."""

    @abstractmethod
    def gate(self, x: Any, gates: Any) -> Any:
        """Multiply each 2D image by its own factor for each channel."""

    @abstractmethod
    def join(self, x: Any, y: Any) -> Any:
        """Along the channels."""


def padding(size: int) -> int:
    """Odd windows are centred. Even ones tile the image."""
    return size // 2 if size % 2 else 0


class Initialiser(Layers):
    """Makes each layer's weights. Its `x` is a single pixel, which gives the rank and channels."""

    def __init__(self, network: Network, shape: tuple[int, ...]) -> None:
        self.weights: Weights = {}
        self.statistics: Weights = {}
        self.classes = network(self, np.zeros((1,) * (len(shape) - 1) + shape[-1:])).shape[-1]

    def conv(self, name, x, outputs, size, stride=1, *, depthwise=False, bias=False):
        window = (size,) * (x.ndim - 2)
        return self._linear(name, x, (*window, 1 if depthwise else x.shape[-1], outputs), bias)

    def upsample(self, name, x, outputs):
        return self.conv(name, x, outputs, 2, bias=True)

    def dense(self, name, x, outputs, activation=None):
        return self._linear(name, x, (x.shape[-1], outputs), bias=True)

    def batch_norm(self, name, x, activation=None, residual=None):
        zeros = np.zeros(x.shape[-1], np.float32)
        self.statistics[name] = {"mean": zeros, "var": zeros + 1}
        return self.layer_norm(name, x)

    def layer_norm(self, name, x):
        channels = x.shape[-1]
        self.weights[name] = {"scale": self._vector(channels, 1), "bias": self._vector(channels, 0)}
        return x

    def scale(self, name, x):
        self.weights[name] = {"scale": self._vector(x.shape[-1], 0)}
        return x

    def max_pool(self, x, size, activation=None):
        return x

    def avg_pool(self, x):
        return x

    def mean(self, x):
        return x.reshape(1, -1)

    def gate(self, x, gates):
        return x

    def join(self, x, y):
        return np.concatenate([x, y], -1)

    def _linear(self, name: str, x: np.ndarray, shape: tuple[int, ...], bias: bool) -> np.ndarray:
        kernel = random_array(shape, len(self.weights)) * math.sqrt(6 / math.prod(shape[:-1]))
        self.weights[name] = {"kernel": kernel}
        if bias:
            self.weights[name]["bias"] = self._vector(shape[-1], 0)
        return np.zeros((*x.shape[:-1], shape[-1]))

    def _vector(self, length: int, centre: int) -> np.ndarray:
        return random_array([length], len(self.weights) + centre) / 10 + centre
