"""A copy of a function or a module, with other values in place of its arrays.

``copy.deepcopy`` would not do: it shares closures, and Keras answers it by saving the whole model.
"""

import collections
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from jax_mkl.serving.holders import (
    CONTAINERS,
    SETS,
    attributes_of,
    entries_of,
    has_no_equal,
    holders_of_targets,
    is_jitted,
    is_slot,
    named_globals,
)


def copy_of(root: Any, is_target: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """What leads to a target is copied, with the state of each module on the way.

    Other objects are shared, since they may be compared by identity.
    """
    return _Copier(holders_of_targets(root, is_target), is_target, replace).copy_all(root)


class _Globals(dict[str, Any]):
    """Holds the globals that were copied, and keeps no other alive."""

    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in original.items() if name[:2] == "__"})
        self._original = original

    def __missing__(self, name: str) -> Any:
        return self._original[name]


class _Copier:
    """Objects that can change are made empty and filled later, so cycles and long chains end."""

    def __init__(
        self,
        marked: dict[int, Any],
        is_target: Callable[[Any], bool],
        replace: Callable[[Any], Any],
    ) -> None:
        self._marked, self._is_target, self._replace = marked, is_target, replace
        self._copies: dict[int, Any] = {}
        self._unfilled: list[Any] = []

    def copy_all(self, root: Any) -> Any:
        result = self._copy(root)
        while self._unfilled:
            item = self._unfilled.pop()
            self._fill(item, self._copies[id(item)])
        return result

    def _copy(self, item: Any) -> Any:
        if type(item) is weakref.ref and id(item()) in self._marked:
            return weakref.ref(self._copy(item()))
        if id(item) not in self._marked:
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = self._new(item)
        return self._copies[id(item)]

    def _new(self, item: Any) -> Any:
        kind: Any = type(item)
        if self._is_target(item):
            return self._replace(item)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(self._copy, item))
        if issubclass(kind, SETS):
            return self._new_set(item)
        if kind is types.MappingProxyType:
            return kind({self._key(key): self._copy(value) for key, value in item.items()})
        if kind is types.MethodType:
            return kind(self._copy(item.__func__), self._copy(item.__self__))
        if is_jitted(item):  # Its cache holds the arrays that it was traced with.
            return self._copy(item.__wrapped__)
        self._unfilled.append(item)
        if kind is types.FunctionType:
            scope = item.__globals__
            if any(id(value) in self._marked for value in named_globals(item).values()):
                scope = _Globals(getattr(scope, "_original", scope))
            return kind(item.__code__, scope, item.__name__, None, self._copy(item.__closure__))
        if issubclass(kind, functools.partial):
            return functools.partial.__new__(kind, id)
        bases = (types.CellType, types.SimpleNamespace, *CONTAINERS, object)
        base: Any = next(base for base in bases if issubclass(kind, base))
        return base.__new__(kind)

    def _new_set(self, item: Any) -> Any:
        elements: Any
        if isinstance(item, frozenset):
            elements = frozenset.__new__(type(item), map(self._key, item))
        else:
            elements = set.__new__(type(item))
            set.update(elements, map(self._key, item))
        attributes_of(elements).update(attributes_of(item))
        return elements

    def _key(self, key: Any) -> Any:
        """One that is compared by value is kept, since its copy may still be empty."""
        if type(key) is tuple:
            return tuple(map(self._key, key))
        return self._copy(key) if has_no_equal(key) else key

    def _fill(self, item: Any, copy: Any) -> None:
        attributes = {name: self._copy(value) for name, value in attributes_of(item).items()}
        if isinstance(item, functools.partial):
            parts = map(self._copy, (item.func, item.args, item.keywords))
            copy.__setstate__((*parts, attributes))
            return
        attributes_of(copy).update(attributes)
        if type(item) is types.FunctionType:
            for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__module__"):
                setattr(copy, name, self._copy(getattr(item, name)))
            if copy.__globals__ is not item.__globals__:
                named = named_globals(item).items()
                copy.__globals__.update((name, self._copy(value)) for name, value in named)
            return
        base: Any = next((base for base in CONTAINERS if isinstance(item, base)), None)
        if base is collections.defaultdict:
            copy.default_factory = item.default_factory
        for key, value in entries_of(item):
            if is_slot(key):
                key.__set__(copy, self._copy(value))
            elif issubclass(base, dict):
                base.__setitem__(copy, self._key(key), self._copy(value))
            else:
                base.append(copy, self._copy(value))
