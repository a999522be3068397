"""A copy of a function or a module, with other values in place of its arrays.

``copy.deepcopy`` would not do: it shares closures, and Keras answers it by saving the whole model.
"""

import collections
import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_mkl.rewrite import reachable

_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque)
_NEVER_COPIED = (type, types.ModuleType, types.BuiltinFunctionType)


def copy_of(root: Any, is_target: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    """What leads to a target is copied, with the state of each module on the way.

    Other objects are shared, since they may be compared by identity.
    """
    return _Copier(_holders_of_targets(root, is_target), is_target, replace).copy_all(root)


def _holders_of_targets(root: Any, is_target: Callable[[Any], bool]) -> dict[int, Any]:
    seen, stack, found = {id(root): root}, [root], []
    holders: dict[int, list[Any]] = collections.defaultdict(list)
    while stack:
        item = stack.pop()
        if is_target(item):
            found.append(item)
            continue
        for part in _parts(item):
            holders[id(part)].append(item)
            if id(part) not in seen:
                seen[id(part)] = part
                stack.append(part)
    marked: dict[int, Any] = {}
    while found:
        if id(item := found.pop()) not in marked:
            marked[id(item)] = item
            found += holders[id(item)]
    # What a module holds is its state too, such as the flag of a dropout layer.
    stack = [item for item in marked.values() if _is_instance(item) and not is_target(item)]
    entered = set(map(id, stack))
    while stack:
        for part in _parts(stack.pop()):
            is_state = isinstance(part, (*_CONTAINERS, tuple, set)) or _is_instance(part)
            if is_state and id(part) not in entered and not is_target(part):
                entered.add(id(part))
                marked[id(part)] = part
                stack.append(part)
    return marked


def _is_instance(item: Any) -> bool:
    """One of a Python class. A sentinel, which has no attributes, and an enum's member are not."""
    kind = type(item)
    if issubclass(kind, (*_NEVER_COPIED, enum.Enum)) or _is_opaque(kind, False):
        return False
    return bool(_attributes(item)) or any(map(_is_slot, dict(_entries(item))))


def _is_slot(key: Any) -> bool:
    return isinstance(key, types.MemberDescriptorType | types.GetSetDescriptorType)


def _is_jitted(item: Any) -> bool:
    return callable(item) and isinstance(item, jax.stages.Wrapped) and _is_native(type(item))


def _is_native(kind: type) -> bool:
    """Whether its instances hold more than their attributes."""
    for base in kind.__mro__[:-1]:
        is_python = "__dict__" in vars(base) or "__slots__" in vars(base)
        if base in (*_CONTAINERS, types.SimpleNamespace):
            return False
        if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
            return True
        if not is_python and base.__basicsize__ > base.__base__.__basicsize__:  # type: ignore[union-attr]
            return True
    return False


@functools.lru_cache(maxsize=4096)
def _is_opaque(kind: type, is_callable: bool) -> bool:
    # JAX's own callables, such as a `custom_jvp`, hold the user's function.
    return _is_native(kind) or (not is_callable and reachable.is_sealed(kind))


def _attributes(item: Any) -> dict[str, Any]:
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}


def _entries(item: Any) -> Iterator[tuple[Any, Any]]:
    """Its elements and slots, with their keys."""
    for _, entries in reachable.places(item):
        yield from entries.items()


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    """A library's globals hold no weights, and lead to all of it."""
    if not reachable.is_users_own(function.__globals__.get("__name__")):
        return {}
    return next((named for _, named in reachable.places(function)), {})


def _parts(item: Any) -> Iterator[Any]:
    kind = type(item)
    if issubclass(kind, _NEVER_COPIED):
        return
    if issubclass(kind, tuple):
        yield from item
    elif kind is types.FunctionType:
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
        yield from (*_attributes(item).values(), *_named_globals(item).values())
    elif kind is types.MethodType:
        yield from (item.__self__, item.__func__)
    elif issubclass(kind, functools.partial):
        yield from (item.func, item.args, item.keywords, *_attributes(item).values())
    elif _is_jitted(item):
        yield getattr(item, "__wrapped__", None)
    elif kind is types.CellType or not _is_opaque(kind, callable(item)):
        yield from (value for _, value in _entries(item))
        yield from _attributes(item).values()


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
        if issubclass(kind, set):
            elements = set.__new__(kind)
            set.update(elements, item)
            _attributes(elements).update(_attributes(item))
            return elements
        if kind is types.MethodType:
            return kind(self._copy(item.__func__), self._copy(item.__self__))
        if _is_jitted(item):  # Its cache holds the arrays that it was traced with.
            return self._copy(item.__wrapped__)
        self._unfilled.append(item)
        if kind is types.FunctionType:
            scope = item.__globals__
            if any(id(value) in self._marked for value in _named_globals(item).values()):
                scope = _Globals(getattr(scope, "_original", scope))
            return kind(item.__code__, scope, item.__name__, None, self._copy(item.__closure__))
        if issubclass(kind, functools.partial):
            return functools.partial.__new__(kind, id)
        bases = (types.CellType, types.SimpleNamespace, *_CONTAINERS, object)
        base: Any = next(base for base in bases if issubclass(kind, base))
        return base.__new__(kind)

    def _fill(self, item: Any, copy: Any) -> None:
        attributes = {name: self._copy(value) for name, value in _attributes(item).items()}
        if isinstance(item, functools.partial):
            parts = map(self._copy, (item.func, item.args, item.keywords))
            copy.__setstate__((*parts, attributes))
            return
        _attributes(copy).update(attributes)
        if type(item) is types.FunctionType:
            for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__module__"):
                setattr(copy, name, self._copy(getattr(item, name)))
            if copy.__globals__ is not item.__globals__:
                named = _named_globals(item).items()
                copy.__globals__.update((name, self._copy(value)) for name, value in named)
            return
        base: Any = next((base for base in _CONTAINERS if isinstance(item, base)), None)
        if base is collections.defaultdict:
            copy.default_factory = item.default_factory
        for key, value in _entries(item):
            if _is_slot(key):
                key.__set__(copy, self._copy(value))
            elif issubclass(base, dict):
                base.__setitem__(copy, key, self._copy(value))
            else:
                base.append(copy, self._copy(value))
