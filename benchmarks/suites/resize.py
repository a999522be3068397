"""`jax.image.resize` with its gradient, as segmentation and diffusion models use it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import tasks
from benchmarks.suite import PYTORCH, XLA, Suite, Task
from benchmarks.suites._one_line import ENABLE, StockRow

# PyTorch's names for the same filters.
_MODES = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}


@dataclass(frozen=True)
class Resize(StockRow):
    method: str
    batch: int
    channels: int
    before: int  # The side of a square image.
    after: int

    # Both peers compute a pixel's position in float32.
    tolerance = 1e-4

    @property
    def name(self) -> str:
        ratio = max(self.before, self.after) / min(self.before, self.after)
        direction = "up" if self.after > self.before else "down"
        shape = "x".join(map(str, self.shape(self.before)))
        return f"{self.method}, {direction} {ratio:g}x, {shape}"

    def shape(self, side: int) -> tuple[int, ...]:
        return self.batch, side, side, self.channels

    def arrays(self) -> list[np.ndarray]:
        """The cotangent and the input."""
        return [tasks.random_array(self.shape(side), side) for side in (self.after, self.before)]

    def xla(self) -> list[Task]:
        import jax

        # Without antialiasing PyTorch has another cubic filter, and that is its quicker one.
        shrinks = self.after < self.before
        method = "cubic-pytorch" if self.method == "cubic" else self.method

        def resize(x: Any) -> Any:
            return jax.image.resize(x, self.shape(self.after), method, antialias=shrinks)

        return [tasks.jax_task(tasks.jax_with_gradients(resize), *self.arrays())]

    def pytorch(self) -> list[Task]:
        from torch.nn import functional

        antialias = self.after < self.before and self.method != "nearest"

        def resize(x: Any) -> Any:
            mode = _MODES[self.method]
            return functional.interpolate(x, (self.after,) * 2, mode=mode, antialias=antialias)

        return tasks.pytorch_tasks(tasks.pytorch_with_gradients(resize), *self.arrays())


# The batch and the larger side, by channels: photographs, a segmenter's classes, and features.
_SIZES = {3: (16, 224), 19: (4, 224), 256: (4, 56)}

SUITE = Suite(
    "Resize, forward and gradient",
    [
        Resize(method, batch, channels, *sides)
        for method in _MODES
        for channels, (batch, side) in _SIZES.items()
        for sides in [(side // 2, side), (side // 8, side), (side, side * 2 // 7)]
    ],
    peers=(ENABLE, XLA, PYTORCH),
    ours=ENABLE,
)
