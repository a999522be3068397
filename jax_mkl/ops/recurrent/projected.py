"""A recurrent layer from its input products on, which is where stock layers join ours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import Declined, Route
from jax_mkl.ops.recurrent import primitives
from jax_mkl.ops.recurrent.recurrence import Cell, Recurrence


class Outputs(NamedTuple):
    y: jax.Array
    state: tuple[jax.Array, ...]
    cell_states: jax.Array | None


def _may_be_split(array: jax.Array) -> bool:
    mesh = jax.typeof(array).sharding.mesh
    return any(mesh.shape[name] > 1 for name in (*mesh.auto_axes, *mesh.explicit_axes))


def recur(
    cell: Cell,
    projected: jax.Array,
    w_hidden: jax.Array,
    bias_hidden: jax.Array | None,
    state: Sequence[jax.Array],
    *,
    mask: jax.Array | None = None,
    reverse: bool = False,
    time_major: bool = False,
    holds: bool = False,
    cell_states: bool = False,
    backend: Backend | None = None,
) -> Outputs:
    """Run ``cell`` over ``projected``, which is ``x @ w_input + bias``. Nothing is checked.

    The arrays have one float dtype and their full shapes. Where the boolean ``mask`` is False, a
    step keeps the state, and gives that state if ``holds``, and zeros otherwise.
    """
    if mask is None:
        mask = jnp.ones(projected.shape[:-1], bool)
    if bias_hidden is None:
        bias_hidden = jnp.zeros(w_hidden.shape[-1], w_hidden.dtype)
    # Only axes before the time axis stay split across devices.
    moves = time_major and any(map(_may_be_split, (projected, mask, *state)))
    last = mask.ndim - 1
    if moves:
        projected, mask = jnp.moveaxis(projected, 0, last), jnp.moveaxis(mask, 0, last)
    recurrence = Recurrence(cell, reverse, last * (time_major and not moves), holds, cell_states)
    operands = projected, mask, *state, w_hidden, bias_hidden
    y, *rest = primitives.forward(
        *operands, recurrence=recurrence, workspace=False, backend=backend
    )
    y, *cells = (jnp.moveaxis(a, last, 0) if moves else a for a in (y, *rest[cell.states :]))
    return Outputs(y, tuple(rest[: cell.states]), cells[0] if cells else None)


def route_of(
    cell: Cell, projected: Shaped, *, time_major: bool = False, backend: Backend
) -> Route | Declined:
    """What a CPU would run for ``recur``, from the shape and dtype of ``projected``."""

    def shaped(*shape: Any) -> Shaped:
        return jax.ShapeDtypeStruct(shape, projected.dtype)

    *leading, width = projected.shape
    hidden = width // cell.gates
    recurrence = Recurrence(cell, inner_axes=(len(leading) - 1) * time_major)
    return primitives.forward.choose(
        shaped(*leading, width),
        jax.ShapeDtypeStruct(tuple(leading), np.dtype(bool)),
        *[shaped(*recurrence.state_shape(projected, hidden))] * cell.states,
        shaped(hidden, width),
        shaped(width),
        recurrence=recurrence,
        workspace=False,
        backend=backend,
    )
