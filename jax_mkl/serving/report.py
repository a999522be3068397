"""``Frozen.explain``: the rows of ``explain``, with what freezing did to each layer."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_mkl.rewrite.explain import Explanation, explain
from jax_mkl.rewrite.report.row import Row

# Round the program of a frozen model that is called. Its numbers are not those of its caller.
CALLED = "frozen_call"
_SCOPE = "frozen_layer_"
_NOTED = re.compile(rf"/?{_SCOPE}(\d+)")
_OP_SCOPE = "frozen_op_"
_NAMED = re.compile(rf"/?{_OP_SCOPE}(\w+)")


@dataclass(frozen=True)
class LayerNote:
    op: str
    dtype: np.dtype  # Of its weights.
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


def explained(
    function: Callable[..., Any], operands: Sequence[Any], notes: Sequence[LayerNote]
) -> FrozenExplanation:
    def frozen_row(row: Row) -> FrozenRow:
        if named := _NAMED.search(row.where):
            where = _NAMED.sub("", row.where)
            row = replace(row, op=named[1], where=where, inputs=row.inputs[:1], fused=())
        index, row = number_in(row.where), replace(row, where=_NOTED.sub("", row.where))
        if index is None:
            return FrozenRow(**vars(row))
        plain = replace(row, inputs=row.inputs[:1])
        return FrozenRow(**vars(plain) | vars(notes[index]), layer=index)

    found = explain(function, *operands)
    return FrozenExplanation(tuple(map(frozen_row, found.rows)), found.advice, found._program)
