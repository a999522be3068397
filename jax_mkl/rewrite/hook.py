"""One change to JAX that can be undone."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Hook:
    """An entry in one of JAX's tables, and what takes its place."""

    table: MutableMapping[Any, Any]
    key: Any
    stock: Any  # None if there was no entry.
    ours: Any

    @classmethod
    def replacing(cls, table: MutableMapping[Any, Any], key: Any, ours: Any) -> "Hook":
        return cls(table, key, table.get(key), ours)

    def install(self) -> None:
        self.table[self.key] = self.ours

    def remove(self) -> None:
        if self.table.get(self.key) is not self.ours:
            return  # Another library has since put its own here, which is not ours to undo.
        if self.stock is None:
            del self.table[self.key]
        else:
            self.table[self.key] = self.stock
