"""The custom call that runs the recurrence in each direction."""

from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import Declined, Route
from jax_mkl.ops.recurrent.recurrence import Recurrence


def forward(*operands: Shaped, recurrence: Recurrence, workspace: bool) -> Route | Declined:
    return Declined("there is no kernel")


def backward(*operands: Shaped, recurrence: Recurrence) -> Route | Declined:
    return Declined("there is no kernel")
