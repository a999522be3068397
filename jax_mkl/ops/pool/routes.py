"""Which pooling problems have a custom call, and which of those are better left to XLA."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_mkl.core.arguments import Layout
from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.routing import KERNEL_FLOATS, Declined, Route, element_count
from jax_mkl.ops.pool.geometry import Geometry

BYTES = (np.dtype(np.int8), np.dtype(np.uint8))

# Below this many elements XLA wins by fusing the op, or by compiling a loop around it whole.
_TINY = 256


def independent_axes(x: Shaped, layout: Layout) -> int:
    """The leading axes that pooling does not mix: the batch, and the channels if they are first."""
    return layout.spatial_axes(len(x.shape)).start


def pooling_route(
    target: str,
    operands: Sequence[Shaped],
    results: Sequence[Shaped],
    layout: Layout,
    attributes: Mapping[str, Any],
    *,
    dtypes: Sequence[np.dtype] = KERNEL_FLOATS,
    objection: str | None = None,
) -> Route | Declined:
    if operands[0].dtype not in dtypes:
        return Declined(f"there is no kernel for {operands[0].dtype}")
    call = CustomCall(
        f"jax_mkl_{target}", results, attributes, batch_axes=independent_axes(operands[0], layout)
    )
    if max(map(element_count, [*operands, *results])) < _TINY:
        objection = "the problem is tiny"
    return Route(call, call.kernel(*operands), objection)


def forward_objection(x: Shaped, at: Geometry) -> str | None:
    """Why XLA is as fast at pooling with no workspace, if it is."""
    return None
