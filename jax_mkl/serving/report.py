"""``Frozen.explain``: the rows of ``explain``, with what freezing did to each layer."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jax_mkl.rewrite.explain import Explanation, explain
from jax_mkl.rewrite.report.profile import Profile
from jax_mkl.rewrite.report.program import ABSORBED
from jax_mkl.rewrite.report.row import Row

# Round the program of a frozen model that is called. Its numbers are not those of its caller.
CALLED = "frozen_call"
_SCOPE = "frozen_layer_"
_NOTED = re.compile(rf"/?{_SCOPE}(\d+)")
_OP_SCOPE = "frozen_op_"
_NAMED = re.compile(rf"/?{_OP_SCOPE}(\w+)")

_AnyRow = TypeVar("_AnyRow", bound=Row)


@dataclass(frozen=True)
class LayerNote:
    op: str
    dtype: np.dtype  # Of its weights.
    has_bias: bool  # In the model. A kernel for packed weights always takes one.
    error: float | None = None
    why_float: str | None = None


@dataclass(frozen=True)
class FrozenRow(Row):
    """The further fields are None for an op that has no frozen weights."""

    layer: int | None = None
    dtype: np.dtype | None = None
    # For a layer in int8: the length of its own error, over that of its result in floats.
    error: float | None = None
    why_float: str | None = None  # For a layer that dtype=int8 has left in floating point.

    def _own_cells(self) -> tuple[str, str, str]:
        error = "" if self.error is None else f"{self.error:.2%}"
        return "" if self.layer is None else str(self.layer), str(self.dtype or ""), error


@dataclass(frozen=True, repr=False)
class FrozenExplanation(Explanation):
    rows: tuple[FrozenRow, ...]
    _notes: Sequence[LayerNote] = field(default=(), compare=False)

    def profile(self, repeats: int = 5) -> Profile:
        found = super().profile(repeats)
        rows = tuple(_as_in_the_model(row, self._notes) for row in found)
        steps = (replace(row, where=_without_our_scopes(row.where)) for row in found.xla_steps())
        return replace(found, rows=rows, _xla_steps=tuple(steps))

    def _cells(self) -> list[Sequence[str]]:
        headings, *lines = super()._cells()
        return [
            ("layer", "weights", "error", *headings, "why not int8"),
            *(
                (*row._own_cells(), *cells, row.why_float or "")
                for row, cells in zip(self.rows, lines, strict=True)
            ),
        ]

    def _footer(self) -> list[str]:
        return [line.replace("Under accelerate, ", "") for line in super()._footer()]


def noting(notes: list[LayerNote], note: LayerNote) -> AbstractContextManager[Any]:
    """The ops that are traced inside are those of this layer."""
    notes.append(note)
    return jax.named_scope(f"{_SCOPE}{len(notes) - 1}")


def naming(op: str | None) -> AbstractContextManager[Any]:
    """The op that is traced inside is reported under this name."""
    return jax.named_scope(f"{_OP_SCOPE}{op}") if op else nullcontext()


def number_in(scopes: str) -> int | None:
    """That of the layer to which an op belongs."""
    found = _NOTED.search(scopes.partition(CALLED)[0])
    return int(found[1]) if found else None


def _as_in_the_model(row: _AnyRow, notes: Sequence[LayerNote]) -> _AnyRow:
    """Without our own scopes, and the operands that only the kernel has."""
    if named := _NAMED.search(row.where):
        row = replace(row, op=named[1], inputs=row.inputs[:1], fused=())
    if (index := number_in(row.where)) is not None:
        note = notes[index]
        fused = tuple(each for each in row.fused if each != "bias" or note.has_bias)
        row = replace(row, op=note.op, inputs=row.inputs[:1], fused=fused)
    return replace(row, where=_without_our_scopes(row.where))


def _without_our_scopes(where: str) -> str:
    return _NOTED.sub("", _NAMED.sub("", where)).removeprefix("/")


def explained(
    function: Callable[..., Any], operands: Sequence[Any], notes: Sequence[LayerNote]
) -> FrozenExplanation:
    def frozen_row(row: Row) -> FrozenRow:
        fields = vars(_as_in_the_model(row, notes))
        if (index := number_in(row.where)) is None:
            return FrozenRow(**fields)
        note = notes[index]
        return FrozenRow(
            **fields, layer=index, dtype=note.dtype, error=note.error, why_float=note.why_float
        )

    found = explain(function, *operands)
    rows = tuple(map(frozen_row, found.rows))
    return FrozenExplanation(rows, found.advice, found._program, tuple(notes))


def with_joined_layers(joined: FrozenExplanation, apart: FrozenExplanation) -> FrozenExplanation:
    """A chain's row is that of its last layer. The others get theirs from the unchained program."""
    rows, numbers = list(joined.rows), {row.layer for row in joined.rows}
    for row in apart.rows:
        if row.layer is not None and row.layer not in numbers:
            later = (i for i, other in enumerate(rows) if (other.layer or 0) > row.layer)
            place = next(later, len(rows))
            rows.insert(place, replace(row, kernel=ABSORBED, backend="native", reason=None))
    return replace(joined, rows=tuple(rows))
