"""The geometry of a sliding window, for pooling and convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from jax_mkl.core.arguments import LARGEST, Ints, integer, is_sequence, per_axis

Padding: TypeAlias = str | Ints | Sequence[Sequence[int]]
Pads: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis in each field. Negative padding crops the input."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pads

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, ...]:
        return _extent(self.shape, self.dilation)

    def slack(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        """How much longer the padded input is than the window."""
        axes = zip(input_shape, self.padding, self.extent, strict=True)
        return tuple(size + low + high - extent for size, (low, high), extent in axes)

    def output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(self.slack(input_shape), self.strides, strict=True)
        return tuple(jax.core.max_dim(slack // stride + 1, 0) for slack, stride in axes)

    def __str__(self) -> str:
        text = f"window {self.shape}, strides {self.strides}, padding {self.padding}"
        return text + f", dilation {self.dilation}" * (max(self.dilation) > 1)

    def attributes(self) -> dict[str, Any]:
        return {
            "window": self.shape,
            "strides": self.strides,
            "dilation": self.dilation,
            "padding_low": [low for low, _ in self.padding],
            "padding_high": [high for _, high in self.padding],
        }


def _extent(shape: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    return tuple(max((n - 1) * step + 1, 0) for n, step in zip(shape, dilation, strict=True))


def parse_window(
    op: str,
    input_shape: Sequence[int],
    shape: tuple[int, ...],
    strides: Ints | None,
    padding: Padding,
    dilation: Ints,
) -> Window:
    """The window of ``shape`` over the spatial axes ``input_shape``."""
    if any(map(jax.export.is_symbolic_dim, input_shape)):
        raise ValueError(f"{op}: only batch axes can be symbolic, got spatial sizes {input_shape}")
    steps = per_axis(op, "strides", 1 if strides is None else strides, len(shape))
    gaps = per_axis(op, "dilation", dilation, len(shape))
    extent = _extent(shape, gaps)
    if max(extent) > LARGEST:
        raise ValueError(
            f"{op}: a window can span at most {LARGEST} positions of an axis, got shape {shape} "
            f"with dilation={dilation!r}"
        )
    if isinstance(padding, str):
        return Window(shape, steps, gaps, _named_padding(op, padding, input_shape, extent, steps))
    return Window(shape, steps, gaps, explicit_padding(op, padding, len(shape)))


def _named_padding(
    op: str, name: str, input_shape: Sequence[int], extent: Sequence[int], strides: Sequence[int]
) -> Pads:
    if name.upper() not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(
            f"{op}: padding must be 'VALID', 'SAME', 'SAME_LOWER' or integers, got {name!r}"
        )
    pads = jax.lax.padtype_to_pads(input_shape, extent, strides, name.upper())
    return tuple((int(low), int(high)) for low, high in pads)


def explicit_padding(op: str, padding: Any, count: int) -> Pads:
    """An int, one int per axis, or one ``(low, high)`` pair per axis."""
    entries = list(padding) if is_sequence(padding) else [padding] * count
    if count == 1 and len(entries) == 2 and not any(map(is_sequence, entries)):
        entries = [entries]  # With one axis, two ints can only be its pair.
    pairs = [list(entry) if is_sequence(entry) else [entry] * 2 for entry in entries]
    if len(pairs) != count or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"{op}: padding must be a name, an int, or an int or a (low, high) pair for each of "
            f"the {count} spatial axes, got {padding!r}"
        )

    def side(value: Any) -> int:
        return integer(op, "padding", value, -LARGEST, within=padding)

    return tuple((side(low), side(high)) for low, high in pairs)
