"""Replacing an object wherever Python holds it."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jax_mkl.rewrite.reachable import places, write

_DEEPEST_TUPLE = 4


class Holders:
    """To find them takes a pass over all of Python's objects, so it is put off and made once."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items
        self._found: list[Any] | None = None

    def replace(self, old: Any, new: Any) -> None:
        """``old`` is one of the items. No closure here may hold it, or that would be found too."""
        if self._found is None:
            self._found = self._find()
        _replace_in(self._found, old, new)

    def _find(self) -> list[Any]:
        found: dict[int, Any] = {}
        wanted = tuple(self._items)
        for _ in range(_DEEPEST_TUPLE + 1):
            known = {*found, id(found), id(wanted), id(self._items)}
            fresh = {id(each): each for each in gc.get_referrers(*wanted) if id(each) not in known}
            found.update(fresh)
            wanted = tuple(each for each in fresh.values() if isinstance(each, tuple))
            del fresh
            if not wanted:
                break
        return list(found.values())


def _replace_in(holders: list[Any], old: Any, new: Any) -> None:
    """A tuple is itself replaced."""
    for index, holder in enumerate(holders):
        if not isinstance(holder, tuple):
            _write_all(holder, old, new)
        elif any(item is old for item in holder):
            parts = [new if item is old else item for item in holder]
            holders[index] = tuple.__new__(type(holder), parts)
            _replace_in(holders, holder, holders[index])


def _write_all(holder: Any, old: Any, new: Any) -> None:
    found = list(places(holder))
    with suppress(AttributeError):  # Python keeps an object's attributes in it, until asked.
        found += places(object.__getattribute__(holder, "__dict__"))
    for container, entries in found:
        for key, value in entries.items():
            if value is old:
                write((container, key), new)
