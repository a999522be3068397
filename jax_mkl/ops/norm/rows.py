"""The axes that layer norm, RMS norm and softmax work along, as the rows that kernels take."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_mkl.core.custom_call import Shaped, nominal_shape


@dataclass(frozen=True)
class Rows:
    axes: tuple[int, ...]  # Ascending, and negative.

    @property
    def last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.axes), 0))

    @property
    def are_contiguous(self) -> bool:
        return self.axes == self.last_axes

    def batch_rank(self, x: Shaped) -> int:
        return len(x.shape) + self.axes[0]

    def feature_shape(self, x: Shaped) -> tuple[int, ...]:
        return tuple(x.shape[axis] for axis in self.axes)

    def other_shape(self, x: Shaped) -> tuple[int, ...]:
        return tuple(n for axis, n in enumerate(x.shape, -len(x.shape)) if axis not in self.axes)

    def nominal_length(self, x: Shaped) -> int:
        return math.prod(nominal_shape(x)[axis] for axis in self.axes)

    def flat(self, x: Shaped) -> Shaped:
        length = math.prod(self.feature_shape(x))
        return jax.ShapeDtypeStruct((*self.other_shape(x), length), x.dtype)

    def flatten(self, x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x, self.axes, self.last_axes).reshape(self.flat(x).shape)

    def restore(self, flat: jax.Array, x: Shaped) -> jax.Array:
        moved = flat.reshape(*self.other_shape(x), *self.feature_shape(x))
        return jnp.moveaxis(moved, self.last_axes, self.axes)
