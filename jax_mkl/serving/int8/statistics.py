"""What calibration remembers of the activations, and the codings that follow from it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jax_mkl.ops.int8.between import Coding
from jax_mkl.ops.int8.rounding import LEAST_SCALE
from jax_mkl.serving.int8.sites import Use


class Range(NamedTuple):
    """It includes 0, which padding needs."""

    low: float = 0.0
    high: float = 0.0

    @staticmethod
    def of(array: np.ndarray) -> "Range":
        return Range(float(array.min(initial=0)), float(array.max(initial=0)))

    @staticmethod
    def union(ranges: Iterable["Range"]) -> "Range":
        lows, highs = zip(*ranges, strict=True)
        return Range(min(lows), max(highs))

    @property
    def width(self) -> float:
        return self.high - self.low

    def coding(self) -> Coding:
        scale = max(self.width / 255, float(LEAST_SCALE))
        return Coding(np.dtype(np.uint8), scale, round(-self.low / scale))


@dataclass(frozen=True)
class Channels:
    """Sums and extremes over a layer's inputs, with one entry for each input channel."""

    count: int
    lows: np.ndarray
    highs: np.ndarray
    sums: np.ndarray
    squares: np.ndarray

    @staticmethod
    def of(x: np.ndarray) -> "Channels":
        rows = x.reshape(-1, x.shape[-1])
        lows, highs = rows.min(0, initial=0), rows.max(0, initial=0)
        if not 2.0**-30 < max(-lows.min(), highs.max()) < 2.0**30:
            rows = rows.astype(np.float64)  # The squares would leave the range of float32.
        sums, squares = rows.sum(0), np.einsum("rc,rc->c", rows, rows)
        return Channels(len(rows), lows, highs, sums.astype(float), squares.astype(float))

    def __add__(self, other: "Channels") -> "Channels":
        return Channels(
            self.count + other.count,
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            self.sums + other.sums,
            self.squares + other.squares,
        )

    @property
    def range(self) -> Range:
        return Range(float(self.lows.min()), float(self.highs.max()))

    @property
    def means(self) -> np.ndarray:
        return self.sums / self.count

    @property
    def noise(self) -> float:
        """The error of rounding with one scale, relative to the root mean square."""
        size = np.sqrt(self.squares.mean() / self.count)
        return float(self.range.width / 255 / np.sqrt(12) / size) if size else np.inf


@dataclass
class Statistics:
    inputs: dict[Use, Channels] = field(default_factory=dict)
    results: dict[Hashable, Range] = field(default_factory=dict)

    def add(self, use: Use, x: Channels, result: Hashable, y: Range) -> None:
        self.inputs[use] = self.inputs[use] + x if use in self.inputs else x
        self.results[result] = Range.union([self.results.get(result, y), y])

    def range_of_input(self, use: Use) -> Range | None:
        return _unless_empty(self.inputs[use].range) if use in self.inputs else None

    def range_of_result(self, result: Hashable) -> Range | None:
        return _unless_empty(self.results.get(result, Range()))


def _unless_empty(seen: Range) -> Range | None:
    """Zeros alone say nothing of how large other inputs make an array."""
    return seen if seen.width else None
