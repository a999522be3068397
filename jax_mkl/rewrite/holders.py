"""Replacing an object wherever Python holds it."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jax_mkl.rewrite.reachable import places, write


class Holders:
    """To find them takes a pass over all of Python's objects, so it is put off and made once."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items
        self._found: list[Any] | None = None

    def replace(self, old: Any, new: Any) -> None:
        """``old`` is one of the items."""
        if self._found is None:
            items = tuple(self._items)
            found = gc.get_referrers(*items)
            self._found = [each for each in found if each is not items and each is not self._items]
        for index, holder in enumerate(self._found):
            if not isinstance(holder, tuple):
                _write_all(holder, old, new)
            elif any(item is old for item in holder):
                parts = [new if item is old else item for item in holder]
                Holders([holder]).replace(holder, rebuilt := tuple.__new__(type(holder), parts))
                self._found[index] = rebuilt


def _write_all(holder: Any, old: Any, new: Any) -> None:
    found = list(places(holder))
    with suppress(AttributeError):  # Python keeps an object's attributes in it, until asked.
        found += places(object.__getattribute__(holder, "__dict__"))
    for container, entries in found:
        for key, value in entries.items():
            if value is old:
                write((container, key), new)
