"""The Python objects that a call can reach, and so can change."""

import collections
import contextlib
import functools
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

# A container or an object, and a key, an index or an attribute in it.
Place = tuple[Any, Any]

_SEQUENCES = (list, collections.deque)
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
# Their own objects hold none of a model's state, and lead to everything else in the process.
_FOREIGN = frozenset({"jax", "jaxlib", "jax_mkl", "numpy", *sys.stdlib_module_names})
_NAMESPACES = (
    types.SimpleNamespace,
    threading.local,
    collections.ChainMap,
    collections.UserDict,
    collections.UserList,
)
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# Where Haiku and Keras keep the state of the model that is running, if they have been imported.
_AMBIENT = {
    "haiku._src.base": "frame_stack",
    "keras.src.backend.common.global_state": "GLOBAL_STATE_TRACKER",
}
# Keras files masks there by their arrays' addresses, and drops each when its array dies. One that
# was written back after that would be found by the next array at the same address.
_KERAS_MASKS = "_keras_mask_dict"


class Reachable:
    """What each place holds at this moment."""

    def __init__(self, roots: Iterable[Any]) -> None:
        # By identity: each object, with the nearest place that leads to it.
        self.objects: dict[int, tuple[Any, Place | None]] = {}
        self.contents: dict[int, tuple[Any, dict[Any, Any]]] = {}
        ambient = [getattr(sys.modules.get(name), key, None) for name, key in _AMBIENT.items()]
        stack: list[tuple[Any, Place | None]] = [(root, None) for root in (*ambient, *roots)]
        while stack:
            item, place = stack.pop()
            if type(item) in _PLAIN or id(item) in self.objects:
                continue
            self.objects[id(item)] = item, place
            if _is_leaf(item):
                continue
            stack += [(child, place) for child in _fixed_parts(item)]
            for holder, entries in places(item):
                entries.pop(_KERAS_MASKS, None)
                self.contents.setdefault(id(holder), (holder, {}))[1].update(entries)
                stack += [(v, (holder, key)) for key, v in entries.items() if type(v) not in _PLAIN]

    def entries(self) -> Iterator[tuple[Place, Any]]:
        for holder, entries in self.contents.values():
            for key, value in entries.items():
                yield (holder, key), value

    def restore(self, holder: Any) -> None:
        """Put back all that ``holder`` held."""
        entries = self.contents[id(holder)][1]
        if isinstance(holder, _SEQUENCES):
            holder.clear()
            holder.extend(entries.values())
            return
        if isinstance(holder, dict) and "__builtins__" not in holder:
            for key in holder.keys() - entries.keys() - {_KERAS_MASKS}:
                del holder[key]
        for key, value in entries.items():
            if not isinstance(holder, type) or vars(holder).get(key) is not value:
                write((holder, key), value)


def write(place: Place, value: Any) -> None:
    """Without running a subclass's hooks: they ran when the function itself wrote here."""
    holder, key = place
    if isinstance(holder, dict):
        dict.__setitem__(holder, key, value)
    elif isinstance(holder, list):
        list.__setitem__(holder, key, value)
    elif isinstance(holder, collections.deque):
        holder[key] = value
    elif isinstance(holder, type):
        type.__setattr__(holder, key, value)
    else:
        key.__set__(holder, value)


@functools.lru_cache(maxsize=4096)
def is_sealed(kind: Any) -> bool:
    """Whether what its instances hold, if anything, is in no place that is looked into."""
    is_foreign = _package(kind.__module__) in _FOREIGN
    has_fields = not is_foreign and bool(kind.__dictoffset__ or _slots(kind))
    return not (has_fields or issubclass(kind, (dict, *_SEQUENCES, *_NAMESPACES)))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def is_users_own(module: Any) -> bool:
    """A library's classes and modules hold no state of a model, and would take long to walk."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return bool(module == "__main__")
    return _package(module) not in _FOREIGN and not file.startswith(_INSTALLED)


def _is_leaf(item: Any) -> bool:
    kind = type(item)
    if issubclass(kind, type):
        return not is_users_own(item.__module__)
    return issubclass(kind, (*_ARRAYS, types.ModuleType)) or kind.__name__ == "ArrayImpl"


def _fixed_parts(item: Any) -> Iterator[Any]:
    """What ``item`` refers to, but has no place for that could be written."""
    kind = type(item)
    if issubclass(kind, type):
        yield item.__bases__
        return
    if is_users_own(kind.__module__):
        yield kind
    if issubclass(kind, tuple):
        yield from item
    elif kind in (staticmethod, classmethod):
        yield item.__func__
    elif kind is types.FunctionType:
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
    elif kind is types.MethodType:
        yield from (item.__self__, item.__func__)
    elif issubclass(kind, functools.partial):
        yield from (item.func, item.args, item.keywords)
    is_foreign = _package(kind.__module__) in _FOREIGN
    if callable(item) and not is_foreign:
        yield kind.__call__
    if not is_foreign or callable(item) or issubclass(kind, _NAMESPACES):
        with contextlib.suppress(AttributeError, TypeError):
            is_local = issubclass(kind, threading.local)
            yield (threading.local if is_local else object).__getattribute__(item, "__dict__")


def places(item: Any) -> Iterator[tuple[Any, dict[Any, Any]]]:
    kind: Any = type(item)
    if issubclass(kind, dict):
        yield item, dict(dict.items(item))
    elif issubclass(kind, _SEQUENCES):
        yield item, dict(enumerate(item))
    elif kind is types.FunctionType:
        yield from _globals_of(item)
    elif issubclass(kind, type):
        yield item, dict(vars(item))
        return
    if slots := _slots(kind):
        entries = {}
        for slot in slots:
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                entries[slot] = slot.__get__(item)
        yield item, entries


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> list[Any]:
    if kind is types.CellType:
        return [vars(kind)["cell_contents"]]
    return [
        member
        for base in kind.__mro__
        if _package(base.__module__) not in _FOREIGN and "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _globals_of(function: types.FunctionType) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Those that it names, also in the user's other modules, without libraries' functions."""
    home = _package(function.__globals__.get("__name__"))
    # Keras's state is all ambient, and its functions lead to tens of thousands of other objects.
    if home in _FOREIGN or home == "keras":
        return

    def is_followed(value: Any) -> bool:
        if type(value) is not types.FunctionType:
            return True
        return _package(value.__module__) == home or is_users_own(value.__module__)

    scopes, names = [function.__globals__], _names_in(function.__code__)
    for scope in scopes:
        named = {name: scope[name] for name in names if name in scope and is_followed(scope[name])}
        yield scope, named
        for value in named.values():
            is_own_module = type(value) is types.ModuleType and is_users_own(value.__name__)
            if is_own_module and not any(vars(value) is seen for seen in scopes):
                scopes.append(vars(value))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return (*code.co_names, *(name for nested in inner for name in _names_in(nested)))
