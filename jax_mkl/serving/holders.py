"""Which of a model's Python objects a copy of it must not share, and what each one holds."""

import collections
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_mkl.rewrite import reachable
from jax_mkl.serving.frozen import Frozen

CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque)
SETS = (set, frozenset)
_NEVER_COPIED = (type, types.ModuleType, types.BuiltinFunctionType, Frozen)


def holders_of_targets(root: Any, is_target: Callable[[Any], bool]) -> dict[int, Any]:
    """By identity: all that leads to a target, with its state."""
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
    modules = [item for item in marked.values() if _is_instance(item) and not is_target(item)]
    functions = [item for item in seen.values() if type(item) is types.FunctionType]
    return marked | _state_of(modules, is_target) | _variables_of(functions, marked)


def _state_of(modules: list[Any], is_target: Callable[[Any], bool]) -> dict[int, Any]:
    """What modules hold beside their weights, such as the flag of a dropout layer."""
    state = {id(module): module for module in modules}
    constants_of: Callable[..., set[int]] = functools.cache(_named_constants)
    stack = [(module, type(module)) for module in modules]
    while stack:
        item, owner = stack.pop()
        for part in _parts(item):
            if id(part) in state or is_target(part):
                continue
            if isinstance(part, (*CONTAINERS, tuple, *SETS)):
                stack.append((part, owner))
            elif _is_instance(part) and id(part) not in constants_of(owner, type(part)):
                stack.append((part, type(part)))
            else:
                continue
            state[id(part)] = part
    return state


def _named_constants(*kinds: type) -> set[int]:
    """The objects that these classes' methods may test for, as in ``self.mode is TRAIN``."""
    scopes = [base for kind in kinds for base in kind.__mro__]
    modules = filter(None, (sys.modules.get(base.__module__) for base in scopes))
    return {
        id(value)
        for scope in (*scopes, *modules)
        for name, value in list(vars(scope).items())
        if name.isupper() and has_no_equal(value)
    }


def has_no_equal(item: Any) -> bool:
    """Whether it is compared by identity."""
    kind: Any = type(item)
    return kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__


def _variables_of(functions: list[types.FunctionType], marked: dict[int, Any]) -> dict[int, Any]:
    """The cells of the functions that are copied, such as that of a loop's variable.

    One that a function assigns to is shared, since that is how the function reports.
    """
    copied = [function.__closure__ for function in functions if id(function) in marked]
    variables = {id(each): each for cells in copied if cells for each in (cells, *cells)}
    for function in functions:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) in variables and name in _assigned_in(code):
                del variables[id(cell)]
    return variables


@functools.lru_cache(maxsize=4096)
def _assigned_in(code: types.CodeType) -> frozenset[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(own).union(*map(_assigned_in, inner))


def _is_instance(item: Any) -> bool:
    """One of a Python class. A sentinel, which has no attributes, and an enum's member are not."""
    kind: Any = type(item)
    if issubclass(kind, (*_NEVER_COPIED, enum.Enum)) or _is_opaque(kind, False):
        return False
    return bool(attributes_of(item)) or any(map(is_slot, dict(entries_of(item))))


def is_slot(key: Any) -> bool:
    return isinstance(key, types.MemberDescriptorType | types.GetSetDescriptorType)


def is_jitted(item: Any) -> bool:
    return callable(item) and isinstance(item, jax.stages.Wrapped) and _is_native(type(item))


def _is_native(kind: type) -> bool:
    """Whether its instances hold more than their attributes."""
    for base in kind.__mro__[:-1]:
        is_python = "__dict__" in vars(base) or "__slots__" in vars(base)
        if base in (*CONTAINERS, types.SimpleNamespace):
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


def attributes_of(item: Any) -> dict[str, Any]:
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}


def entries_of(item: Any) -> Iterator[tuple[Any, Any]]:
    """Its elements and slots, with their keys."""
    for _, entries in reachable.places(item):
        yield from entries.items()


def named_globals(function: types.FunctionType) -> dict[str, Any]:
    """A library's globals hold no weights, and lead to all of it."""
    if not reachable.is_users_own(function.__globals__.get("__name__")):
        return {}
    return next((named for _, named in reachable.places(function)), {})


def _parts(item: Any) -> Iterator[Any]:
    kind: Any = type(item)
    if issubclass(kind, _NEVER_COPIED):
        return
    if issubclass(kind, dict):
        yield from dict.keys(item)
    if issubclass(kind, (tuple, *SETS)):
        yield from item
    elif kind is types.MappingProxyType:
        yield from (*item.keys(), *item.values())
    elif kind is types.FunctionType:
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
        yield from (*attributes_of(item).values(), *named_globals(item).values())
    elif kind is types.MethodType:
        yield from (item.__self__, item.__func__)
    elif issubclass(kind, functools.partial):
        yield from (item.func, item.args, item.keywords, *attributes_of(item).values())
    elif is_jitted(item):
        yield getattr(item, "__wrapped__", None)
    elif kind is types.CellType or not _is_opaque(kind, callable(item)):
        yield from (value for _, value in entries_of(item))
        yield from attributes_of(item).values()
