"""Reading back through the ``pad`` equations that a window op can do itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.rewrite.layouts import is_sharded, long_axes, relabelled
from jax_mkl.rewrite.patterns.epilogue import Aligned

Sides = tuple[int, int]


@dataclass(frozen=True)
class Padded:
    """A window op's operand as ``source``, spread out and then padded with ``fill``.

    Every tuple has one entry for each axis of that operand.
    """

    source: Aligned
    aval: Any  # Of the source, with the operand's axes.
    sides: tuple[Sides, ...]  # With the op's own padding.
    dilation: tuple[int, ...]
    fill: float | None = None  # None if no `pad` has been passed.

    @staticmethod
    def itself(x: Value, sides: Sequence[Sides]) -> "Padded":
        return Padded(Aligned.itself(x), x.aval, tuple(sides), (1,) * len(sides))

    def readings(self) -> Iterator["Padded"]:
        """One for each ``pad`` that can be passed, from the earliest in the program on."""
        here = self.source
        while (node := here.value.producer) and (new := relabelled(node)) is not None:
            if is_sharded(here.value) or is_sharded(node.inputs[0]):
                return
            here = Aligned(node.inputs[0], {old: here.axes[axis] for old, axis in new.items()})
        if node and node.name == "pad" and (earlier := self._before(node, here.axes)):
            yield from earlier.readings()
            yield earlier

    def _before(self, pad: Node, axes: dict[int, int]) -> "Padded | None":
        x, fill = pad.inputs[0], pad.inputs[1].constant
        if fill is None or self.fill not in (None, fill) or 0 in x.shape:
            return None
        shape, sides, dilation = list(self.aval.shape), list(self.sides), list(self.dilation)
        for axis, config in enumerate(pad.params["padding_config"]):
            if any(map(jax.export.is_symbolic_dim, config)):
                return None
            if not any(config):
                continue
            if (ours := axes.get(axis)) is None or dilation[ours] != 1:
                return None
            low, high, interior = map(int, config)
            pairs = list(zip((low, high), sides[ours], strict=True))
            # What has been cut off must not come back in the place of later padding.
            if any(jax.export.is_symbolic_dim(then) or first < 0 < then for first, then in pairs):
                return None
            shape[ours], dilation[ours] = x.shape[axis], interior + 1
            sides[ours] = low + sides[ours][0], high + sides[ours][1]
        source = Aligned(x, {axis: axes[axis] for axis in long_axes(x.shape)})
        aval = self.aval.update(shape=tuple(shape))
        return Padded(source, aval, tuple(sides), tuple(dilation), fill)
