"""A sequence of rows that shows itself as a table, in a terminal and in a notebook."""

import html
from abc import abstractmethod
from collections.abc import Sequence
from typing import TypeVar, overload

RowT = TypeVar("RowT")


class Table(Sequence[RowT]):
    rows: tuple[RowT, ...]

    @abstractmethod
    def _cells(self) -> Sequence[Sequence[str]]:
        """The headings, and then each row."""

    @abstractmethod
    def _footer(self) -> Sequence[str]: ...

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> RowT: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[RowT]: ...
    def __getitem__(self, index: int | slice) -> RowT | Sequence[RowT]:
        return self.rows[index]

    def __repr__(self) -> str:
        table = self._without_empty_columns()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, *self._footer()])

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
            for index, cells in enumerate(self._without_empty_columns())
            for tag in ["td" if index else "th"]
        )
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in self._footer())
        return f"<table>{table}</table>{notes}"

    def _without_empty_columns(self) -> list[list[str]]:
        headings, *rows = self._cells()
        used = [index for index in range(len(headings)) if any(cells[index] for cells in rows)]
        return [[cells[index] for index in used] for cells in (headings, *rows)] if rows else []
