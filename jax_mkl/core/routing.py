"""Whether an op runs as a custom call or stays with XLA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.custom_call import Shaped, nominal_shape

# What kernels read and write as floats. They compute in float32.
KERNEL_FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


@dataclass(frozen=True)
class Route:
    """A way to compute an op with custom calls."""

    # Traceable: takes the op's operands and gives its results. It may reshape, pad or cast around
    # its `CustomCall`s. It is traced while lowering, so it is never differentiated or mapped.
    run: Callable[..., Sequence[jax.Array]]
    kernel: str
    # Why XLA is the better choice here, if it is. Only `backend("onednn")` overrules this.
    objection: str | None = None
    # Takes this route's place in a program that XLA splits across devices. A call with operands
    # that the whole batch shares would otherwise make XLA gather the batch on every device.
    sharded: "Route | None" = None


@dataclass(frozen=True)
class Declined:
    """The op stays with XLA."""

    reason: str


def element_count(array: Shaped) -> int:
    return math.prod(nominal_shape(array))
