"""``Frozen.explain``: the rows of ``explain``, with what freezing did to each layer."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jax_mkl.rewrite.explain import Explanation, explain
from jax_mkl.rewrite.report.row import Row

_SCOPE = "frozen_layer_"
_NOTED = re.compile(rf"/?{_SCOPE}(\d+)")


@dataclass(frozen=True)
class LayerNote:
    op: str
    dtype: np.dtype  # Of its weights.


@dataclass(frozen=True)
class FrozenRow(Row):
    """The further fields are None for an op that has no frozen weights."""

    layer: int | None = None
    dtype: np.dtype | None = None


@dataclass(frozen=True, repr=False)
class FrozenExplanation(Explanation):
    rows: tuple[FrozenRow, ...]

    def _cells(self) -> list[Sequence[str]]:
        headings, *lines = super()._cells()
        return [
            ("layer", "weights", *headings),
            *(
                ("" if row.layer is None else str(row.layer), str(row.dtype or ""), *cells)
                for row, cells in zip(self.rows, lines, strict=True)
            ),
        ]

    def _footer(self) -> list[str]:
        return [line.replace("Under accelerate, ", "") for line in super()._footer()]


def noting(notes: list[LayerNote], note: LayerNote) -> AbstractContextManager[Any]:
    """The ops that are traced inside are those of this layer."""
    notes.append(note)
    return jax.named_scope(f"{_SCOPE}{len(notes) - 1}")


def explained(
    function: Callable[..., Any], operands: Sequence[Any], notes: Sequence[LayerNote]
) -> FrozenExplanation:
    def frozen_row(row: Row) -> FrozenRow:
        if (found := _NOTED.search(row.where)) is None:
            return FrozenRow(**vars(row))
        index, where = int(found[1]), _NOTED.sub("", row.where)
        plain = replace(row, op=notes[index].op, where=where, inputs=row.inputs[:1])
        return FrozenRow(**vars(plain), layer=index, dtype=notes[index].dtype)

    found = explain(function, *operands)
    return FrozenExplanation(tuple(map(frozen_row, found.rows)), found.advice, found._program)
