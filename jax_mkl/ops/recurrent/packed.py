"""Hidden weights in the order that the kernel reads.

They keep their shape, so that all rules of the recurrence hold for them too.
"""

import jax
import numpy as np

from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.packing import BLOCK_OUTPUTS, FLOAT_DEPTH, Packing


def can_pack(w: Shaped) -> bool:
    """Each gate must fill whole blocks, since threads share out its units."""
    return bool(w.dtype == np.float32 and w.shape[-2] > 0 and w.shape[-2] % BLOCK_OUTPUTS == 0)


def pack(w: jax.Array) -> jax.Array:
    return _packing(w).pack(w).reshape(w.shape)


def unpack(data: jax.Array) -> jax.Array:
    packing = _packing(data)
    return packing.unpack(data.reshape(*data.shape[:-2], *packing.data_shape))


def _packing(w: Shaped) -> Packing:
    return Packing(w.shape[-2:], filter_first=False, groups=1, depth=FLOAT_DEPTH)
