"""Keeps XLA out of padding that is far larger than the input.

``lax.reduce_window`` visits every tap, so a window of 2^31 over 8 elements takes minutes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.window import Window
from jax_mkl.ops.pool.geometry import Geometry

# A window along one axis: its size, stride, dilation and padding.
_Entry = tuple[int, int, int, tuple[int, int]]
_UNCHANGED: _Entry = (1, 1, 1, (0, 0))


@dataclass(frozen=True)
class Axis:
    """One spatial axis. The padding ends where the last window does."""

    size: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    low: int

    @property
    def reach(self) -> int:
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def real_taps(self) -> int:
        """The most taps of one window that can lie on the input."""
        return min(self.taps, -(-self.size // self.dilation))

    @property
    def is_mostly_padding(self) -> bool:
        needed = self.outputs * self.real_taps + self.size
        return self.outputs * self.taps + self.reach > 4 * needed + 64

    @property
    def sliding(self) -> _Entry:
        return self.taps, self.stride, self.dilation, (self.low, self.reach - self.low - self.size)

    def cropped(self) -> "Axis":
        """Without the taps that are padding in every window, if that leaves any."""
        first = max(-(((self.outputs - 1) * self.stride - self.low) // self.dilation), 0)
        last = min((self.size - 1 + self.low) // self.dilation, self.taps - 1)
        if last < first:
            return self
        return replace(self, taps=last - first + 1, low=self.low - first * self.dilation)

    def members(self) -> jax.Array:
        """``real_taps`` input positions for each window in turn. ``size`` stands for padding."""
        starts = np.arange(self.outputs, dtype=np.int64) * self.stride - self.low
        first, stop = (
            np.clip(-((starts - edge) // self.dilation), 0, self.taps) for edge in (0, self.size)
        )
        begin = np.clip(starts + first * self.dilation, 0, self.size).astype(np.int32)[:, None]
        counts = (stop - first).astype(np.int32)[:, None]
        tap = jnp.arange(self.real_taps, dtype=np.int32)
        return jnp.where(tap < counts, begin + tap * self.dilation, self.size).ravel()

    def gather(self, index: int, x: jax.Array, padding: np.ndarray) -> jax.Array:
        return jnp.take(x, self.members(), index, mode="fill", fill_value=padding.item())


def _window(entries: Sequence[_Entry]) -> Window:
    return Window(*zip(*entries, strict=True))


@dataclass(frozen=True)
class Trimmed:
    """The same windows, less padding that would only take time.

    Where cropping is not enough, an axis is gathered: its windows are laid out side by side.
    """

    axes: tuple[Axis, ...]
    array_axes: range

    @staticmethod
    def of(at: Geometry, ndim: int) -> "Trimmed":
        window = at.window
        lows = [low for low, _ in window.padding]
        sizes = (at.input_shape, at.output_shape, window.shape, window.strides, window.dilation)
        axes = map(Axis, *sizes, lows)
        cropped = tuple(axis.cropped() if axis.is_mostly_padding else axis for axis in axes)
        return Trimmed(cropped, at.layout.spatial_axes(ndim))

    @property
    def window(self) -> Window:
        """For the axes that are not gathered. It leaves the others as they are."""
        return _window([_UNCHANGED if a.is_mostly_padding else a.sliding for a in self.axes])

    @property
    def gathers(self) -> bool:
        return bool(self._gathered_axes())

    def gatherings(self) -> Iterator[tuple[Callable[[jax.Array, Any], jax.Array], Window]]:
        """For each gathered axis, a function of an array and its padding, and the window to follow.

        They go one at a time, since each makes the array ``real_taps`` times as large.
        """
        for index, axis in self._gathered_axes():
            members = (axis.real_taps, axis.real_taps, 1, (0, 0))
            entries = [members if other == index else _UNCHANGED for other in self.array_axes]
            yield partial(axis.gather, index), _window(entries)

    def _gathered_axes(self) -> list[tuple[int, Axis]]:
        pairs = zip(self.array_axes, self.axes, strict=True)
        return [(index, axis) for index, axis in pairs if axis.is_mostly_padding]

    def scatter(self, shares: jax.Array) -> jax.Array:
        """Along each gathered axis, add every window's share to all of its members."""
        for index, axis in self._gathered_axes():
            repeated = jnp.moveaxis(jnp.repeat(shares, axis.real_taps, index), index, 0)
            shares = jnp.moveaxis(
                jax.ops.segment_sum(repeated, axis.members(), axis.size), 0, index
            )
        return shares
