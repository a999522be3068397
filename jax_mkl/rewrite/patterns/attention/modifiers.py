"""Sorting what hides or shifts scores into the op's options and its arrays."""

import math
from dataclasses import dataclass, replace

from jax_mkl.rewrite.patterns.attention.axes import Axis, finest
from jax_mkl.rewrite.patterns.attention.formula import Formula
from jax_mkl.rewrite.patterns.attention.masks import Conditions, choice_of
from jax_mkl.rewrite.patterns.attention.positions import Length, Window, length_of, window_of
from jax_mkl.rewrite.patterns.attention.unbroadcast import Unbroadcast, unbroadcast

# To add this or less hides any score that a model can have.
_HIDES = -1e9


@dataclass(frozen=True)
class Mask:
    """It passes where ``array`` is ``expected``, which a ``length`` may say without an array."""

    array: Unbroadcast
    expected: bool
    length: Length | None = None


@dataclass(frozen=True)
class Modifiers:
    fill: float
    window: Window | None
    masks: tuple[Mask, ...]
    biases: tuple[tuple[Unbroadcast, float], ...]
    kept: tuple[Mask, ...]
    query_lengths: Length | None = None
    key_lengths: Length | None = None

    def with_lengths(self, batch: Axis, queries: Axis, keys: Axis) -> "Modifiers":
        """The op takes one length of each kind for each example."""
        of_queries, of_keys = (self._first_length(batch, axis) for axis in (queries, keys))
        return replace(
            self,
            masks=tuple(mask for mask in self.masks if mask not in (of_queries, of_keys)),
            query_lengths=of_queries.length if of_queries else None,
            key_lengths=of_keys.length if of_keys else None,
        )

    def _first_length(self, batch: Axis, axis: Axis) -> Mask | None:
        for mask in self.masks:
            length = mask.length
            if length and finest(length.axis) == axis and {*length.limit.factors} <= {*batch}:
                return mask
        return None


def modifiers_of(formula: Formula) -> Modifiers:
    window, conditions = _split_off_window(formula, formula.visible)
    fill, biases = formula.fill, list(formula.biases)
    if not formula.visible and (added := _added_window(formula)):
        window, fill = added[1], -math.inf
        del biases[added[0]]
    return Modifiers(
        fill,
        window,
        tuple(
            Mask(unbroadcast(condition.array), condition.expected, length_of(condition))
            for condition in conditions
        ),
        tuple((unbroadcast(bias), coefficient) for bias, coefficient in biases),
        tuple(Mask(unbroadcast(condition.array), condition.expected) for condition in formula.kept),
    )


def _split_off_window(formula: Formula, conditions: Conditions) -> tuple[Window | None, Conditions]:
    window, rest = None, []
    for condition in conditions:
        found = window_of(condition, formula.keys)
        if found and window:
            found = window.narrowed(found)
        if found and {*finest(found.queries)} <= formula.query_rows:
            window = found
        else:
            rest.append(condition)
    return window, tuple(rest)


def _added_window(formula: Formula) -> tuple[int, Window] | None:
    """A bias that is 0 in a window and hides all else, and that window.

    Adding differs from replacing in a row that sees no key, so there must be none. Another bias
    could make one, unless this one is ``-inf``.
    """
    for index, (bias, coefficient) in enumerate(formula.biases):
        if (choice := choice_of(bias)) is None or 0 not in (choice.inside, choice.outside):
            continue
        added = (float(choice.inside) + float(choice.outside)) * coefficient
        if added == -math.inf or (added <= _HIDES and len(formula.biases) == 1):
            window, rest = _split_off_window(
                formula, choice.conditions_for(choice.inside == 0) or ()
            )
            if window and not rest and window.leaves_each_query_a_key(formula.keys):
                return index, window
    return None
