"""The architectures as data, with weights that are the same in every process."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.tasks import random_array

EPSILON = 1e-5
MOMENTUM = 0.9

# By layer, then "kernel", "scale" or "bias". Kernels are (*window, in, out).
Weights = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class Layer:
    """A convolution, then a batch norm or else a bias, then an activation."""

    name: str
    inputs: int
    outputs: int
    size: int
    stride: int = 1
    groups: int = 1
    activation: str | None = None
    norm: bool = True

    @property
    def norm_name(self) -> str:
        return f"{self.name}_norm"


@dataclass(frozen=True)
class Block:
    layers: tuple[Layer, ...]
    residual: bool = False  # The input is added before the last layer's activation,
    shortcut: Layer | None = None  # after going through this.
    pool: tuple[int, int, int] | None = None  # A closing max-pool's size, stride and padding.


@dataclass(frozen=True)
class Network:
    """Blocks, the mean over the image, and a dense layer named "head"."""

    blocks: tuple[Block, ...]
    classes: int

    @property
    def layers(self) -> Iterator[Layer]:
        for block in self.blocks:
            yield from block.layers
            if block.shortcut:
                yield block.shortcut

    def weights(self) -> Weights:
        def kernel(*shape: int) -> np.ndarray:
            return random_array(shape, len(weights)) * math.sqrt(6 / math.prod(shape[:-1]))

        def vector(length: int, centre: float) -> np.ndarray:
            return random_array([length], len(weights) + int(centre)) / 10 + centre

        weights: Weights = {}
        for layer in self.layers:
            inputs, outputs = layer.inputs // layer.groups, layer.outputs
            weights[layer.name] = {"kernel": kernel(layer.size, layer.size, inputs, outputs)}
            if layer.norm:
                weights[layer.norm_name] = {"scale": vector(outputs, 1), "bias": vector(outputs, 0)}
            else:
                weights[layer.name]["bias"] = vector(outputs, 0)
        features = self.blocks[-1].layers[-1].outputs
        weights["head"] = {
            "kernel": kernel(features, self.classes),
            "bias": vector(self.classes, 0),
        }
        return weights

    def statistics(self) -> Weights:
        return {
            layer.norm_name: {
                "mean": np.zeros(layer.outputs, np.float32),
                "var": np.ones(layer.outputs, np.float32),
            }
            for layer in self.layers
            if layer.norm
        }


def small_cnn() -> Network:
    layers = (
        Layer(f"conv{outputs}", inputs, outputs, 3, activation="relu", norm=False)
        for inputs, outputs in ((3, 32), (32, 64), (64, 128))
    )
    return Network(tuple(Block((layer,), pool=(2, 2, 0)) for layer in layers), classes=10)


def resnet18() -> Network:
    blocks = [Block((Layer("stem", 3, 64, 7, 2, activation="relu"),), pool=(3, 2, 1))]
    inputs = 64
    for index, outputs in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        stride = outputs // inputs
        layers = (
            Layer(f"block{index}a", inputs, outputs, 3, stride, activation="relu"),
            Layer(f"block{index}b", outputs, outputs, 3, activation="relu"),
        )
        shortcut = Layer(f"block{index}s", inputs, outputs, 1, stride) if stride > 1 else None
        blocks.append(Block(layers, residual=True, shortcut=shortcut))
        inputs = outputs
    return Network(tuple(blocks), classes=1000)


# Expansion, channels, blocks, and the first block's stride.
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2() -> Network:
    blocks = [Block((Layer("stem", 3, 32, 3, 2, activation="relu6"),))]
    inputs = 32
    for expansion, outputs, count, first_stride in _MOBILENET_STAGES:
        for stride in (first_stride, *[1] * (count - 1)):
            name, wide = f"block{len(blocks)}", inputs * expansion
            layers = (
                Layer(f"{name}a", inputs, wide, 1, activation="relu6"),
                Layer(f"{name}b", wide, wide, 3, stride, groups=wide, activation="relu6"),
                Layer(f"{name}c", wide, outputs, 1),
            )
            residual = stride == 1 and inputs == outputs
            blocks.append(Block(layers if expansion > 1 else layers[1:], residual))
            inputs = outputs
    blocks.append(Block((Layer("top", inputs, 1280, 1, activation="relu6"),)))
    return Network(tuple(blocks), classes=1000)
