"""Convolution, tap by tap."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

PerAxis = int | tuple[Any, ...]


@dataclass(frozen=True)
class Convolution:
    """A channels-last problem. Channels are those of one group."""

    batch: int
    spatial: tuple[int, ...]
    window: tuple[int, ...]
    inputs: int
    outputs: int
    groups: int = 1
    strides: PerAxis = 1
    dilation: PerAxis = 1
    padding: PerAxis = 0
    dtype: str = "float32"

    @property
    def options(self) -> dict[str, Any]:
        """As ``conv`` takes them."""
        rank = len(self.spatial)
        return {
            "strides": tuple(np.broadcast_to(self.strides, rank).tolist()),
            "dilation": tuple(np.broadcast_to(self.dilation, rank).tolist()),
            "padding": tuple(map(tuple, np.broadcast_to(self.padding, (rank, 2)).tolist())),
            "groups": self.groups,
        }

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of x, w and y."""
        return [
            (self.batch, *self.spatial, self.groups * self.inputs),
            (*self.window, self.inputs, self.groups * self.outputs),
            (self.batch, *map(len, self.positions()), self.groups * self.outputs),
        ]

    def positions(self) -> Iterator[np.ndarray]:
        """For each axis, the input position of every output position and tap."""
        *per_axis, _ = self.options.values()
        for size, taps, stride, gap, (low, high) in zip(
            self.spatial, self.window, *per_axis, strict=True
        ):
            starts = np.arange(-low, size + high - (taps - 1) * gap, stride)
            yield starts[:, None] + gap * np.arange(taps)

    def expected(self, x: np.ndarray, w: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
        """y, dx and dw."""
        x, w, dy = (
            array.astype(np.float64).reshape(*array.shape[:-1], self.groups, channels)
            for array, channels in ((x, self.inputs), (w, self.outputs), (dy, self.outputs))
        )
        y, dx, dw = map(np.zeros_like, (dy, x, w))
        positions = list(self.positions())
        for tap in itertools.product(*map(range, self.window)):
            read = [axis[:, index] for axis, index in zip(positions, tap, strict=True)]
            inside = [(at >= 0) & (at < size) for at, size in zip(read, self.spatial, strict=True)]
            at_y: Any = (slice(None), *np.ix_(*inside))
            at_x: Any = (
                slice(None),
                *np.ix_(*(at[ok] for at, ok in zip(read, inside, strict=True))),
            )
            xs, dys, weights = x[at_x], dy[at_y], w[tap].swapaxes(0, 1)
            x_rows, dy_rows = _by_group(xs), _by_group(dys)
            y[at_y] += (x_rows @ weights).swapaxes(0, 1).reshape(dys.shape)
            dx[at_x] += (dy_rows @ weights.swapaxes(1, 2)).swapaxes(0, 1).reshape(xs.shape)
            dw[tap] = (x_rows.swapaxes(1, 2) @ dy_rows).swapaxes(0, 1)
        return [a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]) for a in (y, dx, dw)]


def _by_group(pixels: np.ndarray) -> np.ndarray:
    """A matrix for each group, with a row for each pixel."""
    count = np.prod(pixels.shape[:-2], dtype=int)
    return pixels.reshape(count, *pixels.shape[-2:]).swapaxes(0, 1)
