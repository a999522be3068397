"""The custom call that runs the recurrence in each direction."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_mkl.core.custom_call import CustomCall, Shaped, nominal_shape
from jax_mkl.core.routing import Declined, Route, dtype_refusal
from jax_mkl.ops.recurrent import formulas
from jax_mkl.ops.recurrent.recurrence import Recurrence, instance_axes

_FEWEST_STEPS = 3
_FEWEST_UNITS = 5


def forward(*operands: Shaped, recurrence: Recurrence, workspace: bool) -> Route | Declined:
    results = formulas.forward_results(*operands, recurrence=recurrence, workspace=workspace)
    overwrites = len(results) - 3 if workspace else None
    name, w = "packed_recurrence" if recurrence.packed else "recurrence", operands[-2]
    return _route(name, operands, results, w, recurrence, overwrites, workspace=workspace)


def backward(*operands: Shaped, recurrence: Recurrence) -> Route | Declined:
    results = formulas.backward_results(*operands, recurrence=recurrence)
    return _route("recurrence_backward", operands, results, operands[-1], recurrence, 0)


def _route(
    name: str,
    operands: Sequence[Shaped],
    results: Sequence[Shaped],
    w: Shaped,
    recurrence: Recurrence,
    overwrites: int | None,
    **extra: Any,
) -> Route | Declined:
    """The result ``overwrites`` may take the first operand's memory, whose lines are in cache."""
    if refusal := dtype_refusal(w):
        return refusal
    first, mask, *rest = operands
    attributes = {
        "cell": recurrence.cell.value,
        "reverse": recurrence.reverse,
        "inner_axes": recurrence.inner_axes,
        "holds": recurrence.holds,
        "cell_states": recurrence.cell_states,
        **extra,
    }
    aliases = {0: overwrites} if overwrites is not None and w.dtype == np.float32 else {}
    call = CustomCall(f"jax_mkl_{name}", results, attributes, instance_axes(w), aliases)

    def run(first: jax.Array, mask: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        return call(first, mask.astype(np.uint8), *rest)

    kernel = call.kernel(first, jax.ShapeDtypeStruct(mask.shape, np.uint8), *rest)
    return Route(run, kernel, _objection(first, w, recurrence))


def _objection(sequence: Shaped, w: Shaped, recurrence: Recurrence) -> str | None:
    shape, hidden = nominal_shape(sequence), nominal_shape(w)[-2]
    steps = shape[recurrence.time_axis(sequence)]
    if steps < _FEWEST_STEPS and not recurrence.packed:
        return f"fewer than {_FEWEST_STEPS} steps do not repay packing the weights"
    if hidden < _FEWEST_UNITS:
        return f"fewer than {_FEWEST_UNITS} hidden units leave most of a vector empty"
    return None
