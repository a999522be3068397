"""What the frameworks share: sizes, and weights that are the same in every process."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.suites._models.networks import MOBILENET_STAGES
from benchmarks.tasks import random_array

IMAGE_CLASSES, PIXEL_CLASSES, VOCABULARY = 1000, 21, 16384
CHARACTERS = 37  # The first is CTC's blank.
UNET_WIDTHS = (64, 128, 128)
ATROUS_BRANCHES = ((1, 1), (3, 6), (3, 12), (3, 18))  # The window, and its dilation.
# Channels, and the pooling window after them.
RECOGNISER_STAGES = ((64, (2, 2)), (128, (2, 2)), (256, None), (256, (2, 1)))


def mobilenet_blocks() -> Iterator[tuple[int, int, int, int]]:
    """Expansion, channels, stride and dilation. Dilation takes the place of the last stride."""
    pixels, dilation = 2, 1  # That a feature stands for, along each side.
    for expansion, width, depth, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (depth - 1):
            if pixels * stride > 16:
                yield expansion, width, 1, dilation
                dilation *= stride
            else:
                yield expansion, width, stride, dilation
                pixels *= stride


def initial(name: str, shape: Sequence[int]) -> np.ndarray:
    """The weights of this name. A kernel is (*window, in, out)."""
    values = random_array(shape, zlib.crc32(name.encode()))
    if name.endswith("kernel"):
        return values * math.sqrt(3 / math.prod(shape[:-1]))
    return values / 10 + name.endswith("scale")


def frequencies(count: int) -> np.ndarray:
    """Of the sines and cosines that encode a diffusion step."""
    return np.geomspace(1, 1e-4, count, dtype=np.float32)


def export(loss: Any, gradients: Mapping[str, Any]) -> list[np.ndarray]:
    # As one vector, since the gradient of a bias that a later norm cancels is only rounding error.
    parts = [np.asarray(gradients[name]).ravel() for name in sorted(gradients)]
    return [np.asarray(loss), np.concatenate(parts)]
