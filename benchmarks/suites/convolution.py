"""Convolution layers of well-known networks, as a training step runs them."""

from benchmarks.suite import Suite
from benchmarks.suites._conv import Conv

SUITE = Suite(
    "Convolution, forward and both gradients (window/stride)",
    [
        Conv((16, 224, 224, 3), 64, 7, 2),
        Conv((16, 56, 56, 64), 64, 3),
        Conv((16, 56, 56, 64), 128, 3, 2),
        Conv((16, 14, 14, 1024), 256, 1),
        Conv((16, 7, 7, 512), 512, 3),
        Conv((16, 56, 56, 144), 144, 3, groups=144),
        Conv((16, 28, 28, 256), 256, 3, groups=32),
        Conv((2, 32, 32, 32, 16), 32, 3),
        Conv((16, 2048, 64), 64, 9),
        Conv((8, 32, 32, 128), 64, 4, 2, transposed=True),
        Conv((16, 56, 56, 64), 64, 3, channels_first=True),
        Conv((16, 56, 56, 144), 144, 3, groups=144, channels_first=True),
        Conv((16, 56, 56, 64), 64, 3, dtype="bfloat16"),
    ],
)
