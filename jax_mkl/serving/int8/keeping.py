"""``keep_float``: the layers that the user wants in floating point."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from operator import index
from typing import Any

from jax_mkl.serving.int8.survey import Survey

_PLACES_SHOWN = 8


def parse_keep_float(keep_float: Any) -> list[int | str]:
    is_many = isinstance(keep_float, Iterable) and getattr(keep_float, "ndim", 1) != 0
    entries = list(keep_float) if is_many and not isinstance(keep_float, str) else [keep_float]
    try:
        return [] if keep_float is None else list(map(_entry, entries))
    except TypeError:
        raise TypeError(
            f"freeze: keep_float must hold layer numbers and patterns, got {keep_float!r}"
        ) from None


def _entry(entry: Any) -> int | str:
    if isinstance(entry, bool):
        raise TypeError
    return entry if isinstance(entry, str) else index(entry)


def kept_numbers(entries: Sequence[int | str], survey: Survey) -> set[int]:
    count, kept = len(survey.notes), set()
    places = survey.places() if any(isinstance(entry, str) for entry in entries) else {}
    for entry in entries:
        if isinstance(entry, str):
            kept |= _matching(entry, places)
        elif -count <= entry < count:
            kept.add(entry % count)
        else:
            raise ValueError(
                f"freeze: keep_float has layer {entry}, but the model has {count} layers, which "
                "explain() numbers from 0"
            )
    return kept


def _matching(pattern: str, places: dict[int, str]) -> set[int]:
    """A pattern must fit whole scopes, so that "block1" does not take "block10"."""
    part = f"/{pattern.strip('/')}/"
    paths = {number: f"/{where.strip('/')}/" for number, where in places.items()}
    if found := {n for n, path in paths.items() if part in path or fnmatchcase(path, f"*{part}*")}:
        return found
    known = [*dict.fromkeys(filter(None, places.values()))]
    shown = ", ".join(map(repr, known[:_PLACES_SHOWN])) + ", ..." * (len(known) > _PLACES_SHOWN)
    hint = f"They are at {shown}" if known else "They are in no named scope, so give their numbers"
    raise ValueError(f"freeze: keep_float has {pattern!r}, which matches no layer. {hint}")
