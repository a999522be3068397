"""The structure of arguments and results as JSON, which needs none of the model's classes.

An array is its index among the arrays, and None is itself. Anything else is an object with a
``kind``. A container has ``items``, and ``keys`` if those have names. ``static`` is the text of a
static argument, or of the static fields of a class, where it is empty if there are none.
"""

import dataclasses
import keyword
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, flatten_one_level_with_keys

from jax_mkl.serving.signature import Static

Outline = Any

_KINDS: dict[type, str] = {tuple: "tuple", list: "list", dict: "dict", OrderedDict: "ordered dict"}
_KEYS = (str, int, float, bool, type(None))


@dataclasses.dataclass(frozen=True)
class _Leaf:
    entry: Outline


class Mismatch(Exception):
    pass


def outline_of(structure: Any, leaves: Sequence[int | Static]) -> Outline:
    entries = (
        {"kind": "static", "static": _static_text(leaf.value)} if isinstance(leaf, Static) else leaf
        for leaf in leaves
    )
    return _outline(structure.unflatten(map(_Leaf, entries)))


def _outline(tree: Any) -> Outline:
    if tree is None or isinstance(tree, _Leaf):
        return tree and tree.entry
    pairs, static = flatten_one_level_with_keys(tree)
    paths, children = [path for path, _ in pairs], [child for _, child in pairs]
    is_plain = type(tree) in _KINDS
    if isinstance(tree, tuple) and isinstance(static, type) and hasattr(tree, "_fields"):
        # JAX 0.10 gives all the fields of a named tuple one name.
        is_plain, paths = True, list(map(GetAttrKey, tree._fields))
    elif isinstance(tree, Mapping) and all(isinstance(path, DictKey) for path in paths):
        is_plain = True
    elif isinstance(tree, Mapping) and _count([*tree.values()]) == _count(children):
        # Its class has not told JAX the keys.
        is_plain, paths, children = True, list(map(DictKey, tree)), [*tree.values()]
    node: dict[str, Any] = {"items": list(map(_outline, children))}
    if type(tree) in _KINDS:
        node["kind"] = _KINDS[type(tree)]
    elif all(isinstance(path, GetAttrKey) for path in paths) and not isinstance(tree, Mapping):
        node.update(kind="record", name=type(tree).__name__)
    else:
        node["kind"] = "dict" if all(isinstance(path, DictKey) for path in paths) else "tuple"
    if node["kind"] not in ("tuple", "list"):
        node["keys"] = [path.name if isinstance(path, GetAttrKey) else path.key for path in paths]
    if not is_plain:
        node["static"] = "" if static in (None, ()) else _static_text(static)
    return node


def _count(tree: Any) -> int:
    return len(jax.tree.leaves(tree))


def _static_text(value: Any) -> str:
    """``repr``, but that orders a set differently in each process, and may hide a field."""
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_static_text, value)))}}}"
    if type(value) in (tuple, list):
        return repr(type(value)(_Text(_static_text(item)) for item in value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.compare)
        fields = (f"{name}={_static_text(getattr(value, name, None))}" for name in names)
        return f"{type(value).__qualname__}({', '.join(fields)})"
    return repr(value)


def check_storable(outline: Outline, where: str, is_argument: bool) -> None:
    if not isinstance(outline, dict):
        return
    if is_argument and " at 0x" in outline.get("static", ""):
        raise TypeError(
            f"save: {where} holds {outline['static']}, which another process could not tell from "
            "other values. Let the model close over it."
        )
    for key, child in _children(outline).items():
        if type(key) not in _KEYS:
            raise TypeError(f"save: the keys of {where} must be strings or numbers, got {key!r}")
        check_storable(child, _inside(where, outline, key), is_argument)


def _children(node: Mapping[str, Any]) -> dict[Any, Outline]:
    items = node.get("items", ())
    return dict(zip(node.get("keys", range(len(items))), items, strict=True))


def _inside(where: str, node: Mapping[str, Any], key: Any) -> str:
    return f"{where}.{key}" if node["kind"] == "record" else f"{where}[{key!r}]"


def paired(saved: Outline, given: Outline, where: str) -> dict[int, tuple[int, str]]:
    """For each saved array, the index of the given one, and its place for an error message.

    Containers match by their keys, whatever their classes.
    """
    if isinstance(saved, int) and isinstance(given, int):
        return {saved: (given, where)}
    if not _is_alike(saved, given):
        raise Mismatch(f"{where} is {_summary(given)}, and was saved as {_summary(saved)}")
    children = _children(given or {})
    return {
        index: found
        for key, child in _children(saved or {}).items()
        for index, found in paired(child, children[key], _inside(where, saved, key)).items()
    }


def _is_alike(saved: Outline, given: Outline) -> bool:
    if not (isinstance(saved, dict) and isinstance(given, dict)):
        return saved is given
    return (
        (saved["kind"] == "static") == (given["kind"] == "static")
        # A plain container stands for a class with the saved static fields.
        and given.get("static") in (None, saved.get("static", ""))
        and _children(saved).keys() == _children(given).keys()
    )


def _summary(outline: Outline) -> str:
    if not isinstance(outline, dict):
        return "None" if outline is None else "an array"
    if outline["kind"] == "static":
        return str(outline["static"])
    contents = f"the keys {outline['keys']}" if "keys" in outline else None
    contents = contents or f"length {len(outline['items'])}"
    static = f" and the static fields {outline['static']}" if outline.get("static") else ""
    return f"a {outline.get('name', outline['kind'])} with {contents}{static}"


def rebuilt(outline: Outline, leaf: Callable[[int], Any]) -> Any:
    """In plain containers, with ``leaf(index)`` for each array. A static argument is its text."""
    if outline is None or type(outline) is int:
        return None if outline is None else leaf(outline)
    kind = outline["kind"]
    if kind == "static":
        return _Text(outline["static"])
    children = {key: rebuilt(child, leaf) for key, child in _children(outline).items()}
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(children.values())
    if kind not in ("record", "dict", "ordered dict"):
        raise ValueError(f"{kind!r} is not a kind of container")
    if kind == "record" and all(map(_can_name_a_field, children)):
        name = outline["name"] if _can_name_a_field(outline["name"]) else "Result"
        return namedtuple(name, children)(*children.values())
    return OrderedDict(children) if kind == "ordered dict" else children


def _can_name_a_field(name: str) -> bool:
    return name.isidentifier() and not (keyword.iskeyword(name) or name.startswith("_"))


class _Text(str):
    __repr__ = str.__str__


def as_text(outline: Outline, arrays: Sequence[str]) -> str:
    return repr(rebuilt(outline, lambda index: _Text(arrays[index])))


def flattened(outline: Outline, count: int) -> tuple[list[int], Any]:
    """The indices of the ``count`` arrays in JAX's order, and the structure that they are in."""
    leaves, structure = jax.tree.flatten(rebuilt(outline, int))
    order = [leaf for leaf in leaves if isinstance(leaf, int)]
    if sorted(order) != list(range(count)):
        raise ValueError(f"it has places for the arrays {order}, and the program has {count}")
    return order, structure
