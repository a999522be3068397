"""The order of packed weights. It is the same on every machine, so it is never redone.

    (groups, blocks, *window, steps, 16, depth)

A block is 16 output channels of a group, and a step is some of its input channels: one float or
four int8. Zeros fill the last block and the last step.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_mkl.core.arguments import real_array
from jax_mkl.core.blocked import Blocked, PackedWeights, arrangement_of, batch_shape

BLOCK_OUTPUTS = 16
# The input channels in a step. Weights that no kernel reads faster when packed stay as they are.
AS_GIVEN, FLOAT_DEPTH, BYTE_DEPTH = 0, 1, 4


@dataclass(frozen=True)
class Packing:
    """Takes weights to their packed order and back. Both keep any leading axes."""

    shape: tuple[int, ...]
    filter_first: bool
    groups: int
    depth: int

    @property
    def window(self) -> tuple[int, ...]:
        return self.shape[2:] if self.filter_first else self.shape[:-2]

    @property
    def inputs(self) -> int:
        """Of one group, like ``outputs``."""
        return self.shape[1 if self.filter_first else -2]

    @property
    def outputs(self) -> int:
        return self.shape[0 if self.filter_first else -1] // self.groups

    @property
    def data_shape(self) -> tuple[int, ...]:
        if self.depth == AS_GIVEN:
            return self.shape
        blocks, steps = -(-self.outputs // BLOCK_OUTPUTS), -(-self.inputs // self.depth)
        return (self.groups, blocks, *self.window, steps, BLOCK_OUTPUTS, self.depth)

    def arrangement(self) -> PackedWeights:
        axes = "DHW"[3 - len(self.window) :]
        plain = f"OI{axes}" if self.filter_first else f"{axes}IO"
        steps = {FLOAT_DEPTH: "i16o", BYTE_DEPTH: "I16o4i"}.get(self.depth)
        layout = f"gO{axes.lower()}{steps}" if steps else plain
        return PackedWeights(layout, plain, self.shape, self.data_shape, (self.groups,))

    def pack(self, w: jax.Array) -> jax.Array:
        if self.depth == AS_GIVEN:
            return w
        first = w.ndim - len(self.shape)
        if self.filter_first:
            w = jnp.moveaxis(w, (first, first + 1), (-1, -2))
        outer, blocks, steps = w.shape[:-2], self.data_shape[1], self.data_shape[-3]
        w = w.reshape(*outer, self.inputs, self.groups, self.outputs)
        filling = (steps * self.depth - self.inputs, 0, blocks * BLOCK_OUTPUTS - self.outputs)
        w = jnp.pad(w, [(0, count) for count in (*[0] * len(outer), *filling)])
        w = w.reshape(*outer, steps, self.depth, self.groups, blocks, BLOCK_OUTPUTS)
        return jnp.moveaxis(w, (-3, -2, -4), (first, first + 1, -1))

    def unpack(self, data: jax.Array) -> jax.Array:
        if self.depth == AS_GIVEN:
            return data
        first = data.ndim - len(self.data_shape)
        w = jnp.moveaxis(data, (first, first + 1, -1), (-3, -2, -4))
        *outer, steps, _, _, blocks, _ = w.shape
        w = w.reshape(*outer, steps * self.depth, self.groups, blocks * BLOCK_OUTPUTS)
        w = w[..., : self.inputs, :, : self.outputs]
        w = w.reshape(*outer, self.inputs, self.groups * self.outputs)
        return jnp.moveaxis(w, (-1, -2), (first, first + 1)) if self.filter_first else w


compiled_pack = jax.jit(Packing.pack, static_argnums=0)


def packed_weights(op: str, name: str, w: Blocked) -> tuple[jax.Array, Packing]:
    """The checked data and packing of an argument. Its format may have come from any file."""
    stored = arrangement_of(w)
    if not isinstance(stored, PackedWeights):
        raise TypeError(
            f"{op}: {name} must be a plain array or come from pack_weights, got {w!r}: use "
            f"to_plain({name})"
        )
    data = real_array(op, name, w.data)
    if 2 <= len(stored.shape) <= 5 and len(stored.descriptor) == 1 and stored.descriptor[0] > 0:
        filter_first = stored.plain.startswith("O")
        for depth in (AS_GIVEN, FLOAT_DEPTH, BYTE_DEPTH):
            packing = Packing(stored.shape, filter_first, stored.descriptor[0], depth)
            whole_groups = stored.shape[0 if filter_first else -1] % packing.groups == 0
            if whole_groups and packing.arrangement() == stored:
                batch_shape(w, op)
                return data, packing
    raise ValueError(f"{op}: {name} has a format that pack_weights does not write: {w.format}")
