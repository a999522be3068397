"""The one form in which the primitives see a recurrent layer.

    a sequence   (*instances, *outer, time, *inner, features)
    the mask     (*instances, *outer, time, *inner)
    a state      (*instances, *outer, *inner, hidden)
    w            (*instances, hidden, gates * hidden)
    bias         (*instances, gates * hidden)

``outer`` and ``inner`` are batch axes. Each instance has weights of its own, which is what ``vmap``
over weights needs.
"""

import enum
from dataclasses import dataclass, field

from jax_mkl.core.custom_call import Shaped


class Cell(enum.Enum):
    """The values are those of the attribute "cell", which exported programs store."""

    LSTM = 0
    GRU = 1

    @property
    def gates(self) -> int:
        return 4 if self is Cell.LSTM else 3

    @property
    def states(self) -> int:
        return 2 if self is Cell.LSTM else 1

    @property
    def drives(self) -> int:
        """How many sums feed the gates: a GRU keeps its input and hidden products apart."""
        return 1 if self is Cell.LSTM else 2


@dataclass(frozen=True)
class Recurrence:
    cell: Cell
    reverse: bool = False
    # How many batch axes follow the time axis: none in batch-major order, and all in time-major.
    inner_axes: int = 0
    # Whether a masked step gives the state that it keeps, and not zeros.
    holds: bool = False
    # Whether every step's cell state is a result. Only an LSTM has one.
    cell_states: bool = False
    # Whether `w` comes from `packed.pack`. There is then no derivative. Autotuning's stored choices
    # are keyed on the repr, and hold for both.
    packed: bool = field(default=False, repr=False)

    def time_axis(self, sequence: Shaped) -> int:
        return len(sequence.shape) - 2 - self.inner_axes

    def state_shape(self, sequence: Shaped, hidden: int) -> tuple[int, ...]:
        axis = self.time_axis(sequence)
        return (*sequence.shape[:axis], *sequence.shape[axis + 1 : -1], hidden)


def instance_axes(w: Shaped) -> int:
    return len(w.shape) - 2
