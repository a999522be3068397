"""LSTMs and GRUs whose hidden weights are known, on the kernel that takes them packed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from jax_mkl.core.routing import Route
from jax_mkl.ops.recurrent import packed, primitives
from jax_mkl.rewrite.graph import Node
from jax_mkl.serving.known import Known, Operation

if TYPE_CHECKING:
    from jax_mkl.serving.staging import Staging

_PACK = Operation(
    "pack hidden weights", lambda w: [packed.pack(w)], lambda data, _: packed.unpack(data[0])
)


def with_packed_weights(
    node: Node, operands: Sequence[Any], staging: "Staging"
) -> list[jax.Array] | None:
    """The node's results, or None if it is no such layer."""
    if node.eqn.primitive is not primitives.forward.primitive:
        return None
    *others, w, bias = operands
    if not (isinstance(w, Known) and packed.can_pack(w)) or node.params["recurrence"].packed:
        return None
    params = {**node.params, "recurrence": replace(node.params["recurrence"], packed=True)}
    if not isinstance(primitives.forward.choose(*(v.aval for v in node.inputs), **params), Route):
        return None
    (data,) = staging.store.derive(_PACK, w)
    return primitives.forward(*map(staging.array, (*others, data, bias)), **params)
