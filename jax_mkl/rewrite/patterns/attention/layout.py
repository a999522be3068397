"""Choosing which factors are the op's batch, heads and queries, so that the least is copied."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import jax

from jax_mkl.core.routing import Objection, element_count
from jax_mkl.rewrite.patterns.attention.axes import Axis, Placed, finest, size_of, spanned
from jax_mkl.rewrite.patterns.attention.formula import Formula, RefusedError
from jax_mkl.rewrite.patterns.attention.modifiers import Modifiers
from jax_mkl.rewrite.patterns.attention.unbroadcast import Unbroadcast

_SPLIT = "it is split across devices along an axis other than its batch's and its heads'"
_REPEATED = "its keys and its values differ in which queries share them"
# Keys that all heads share are repeated if the values are not shared, and the other way round.
_MOST_COPIES = 16
# The kernel's work for each row outweighs the passes that it saves over fewer scores.
_FEWEST_KEYS = 32


class Arranged(NamedTuple):
    """An operand or the result, with the axes that the op has it in."""

    array: Placed
    axes: tuple[Axis, ...]
    heads_first: bool

    @property
    def is_copied(self) -> bool:
        return self.array.in_memory() != finest(*self.axes)

    @property
    def is_repeated(self) -> bool:
        return len(self.array.factors) < len(finest(*self.axes))

    @property
    def has_heads_between(self) -> bool:
        """Between its positions and its size, where the op reads them and XLA would move them."""
        return not (self.heads_first or self.is_copied) and all(self.axes[-3:-1])


@dataclass(frozen=True)
class Layout:
    batch: tuple[Axis, ...]
    scores: tuple[Axis, ...]
    query: Arranged
    key: Arranged
    value: Arranged
    result: Arranged
    modifiers: Modifiers

    @property
    def arrays(self) -> tuple[Arranged, ...]:
        return self.query, self.key, self.value, self.result

    def axes_of(self, terms: Iterable[Unbroadcast]) -> list[Axis]:
        """Of the mask or the bias that these make together."""
        return spanned(self.scores, (factor for term in terms for factor in term.factors))

    def objection(self) -> Objection | None:
        """Why the program is faster as it is, for reasons that the op cannot see."""
        query, key, value, scores = self.query, self.key, self.value, count(self.scores)
        if sum(count(each.axes) for each in (key, value) if each.is_copied) > scores:
            return Objection(
                "its keys or values would be transposed, which so few queries do not pay for"
            )
        if query.is_repeated and count(query.axes) > scores:
            return Objection("its queries would be repeated, which so few keys do not pay for")
        if key.has_heads_between or value.has_heads_between:
            return None
        if count(self.scores[-1:]) < _FEWEST_KEYS:
            return Objection(f"XLA is faster with fewer than {_FEWEST_KEYS} keys, as they lie")
        is_pooling = query.is_repeated or key.array.value is value.array.value
        if is_pooling and scores == count(key.axes[:-1]):
            return Objection("it pools a sequence with one query, whose gradient XLA fuses")
        return None

    def cost(self) -> int:
        """How many elements are written to feed the op, and to hand on its result."""
        modifiers = self.modifiers
        masks = [[mask.array for mask in each] for each in (modifiers.masks, modifiers.kept)]
        biases = [bias for bias, _ in modifiers.biases]
        made = [self.axes_of(terms) for terms in (*masks, biases) if terms]
        return sum(map(count, [*made, *(each.axes for each in self.arrays if each.is_copied)]))


def count(axes: Sequence[Axis]) -> int:
    return element_count(jax.ShapeDtypeStruct(tuple(map(size_of, axes)), bool))


def layout_of(formula: Formula, modifiers: Modifiers) -> Layout:
    terms = [mask.array for mask in (*modifiers.masks, *modifiers.kept)]
    terms += [bias for bias, _ in modifiers.biases]
    arrays = [formula.query, formula.key, formula.value, formula.result]
    arrays += [source for term in terms for source in term.sources()]
    # Only the op's batch axes stay split across devices.
    split = {axis for array in arrays for axis in array.splits()}
    layouts = (each for each in _layouts(formula, modifiers) if split <= {*each.batch})
    if (best := min(layouts, key=Layout.cost, default=None)) is None:
        raise RefusedError(_SPLIT)
    if any(count(axes) > _MOST_COPIES * count(own.axes) for own, axes, _ in (best.key, best.value)):
        raise RefusedError(_REPEATED)
    return best


def _layouts(formula: Formula, modifiers: Modifiers) -> Iterator[Layout]:
    """The likeliest first: with one axis of heads, and with as many queries as there can be."""
    order = dict.fromkeys((*formula.query.in_memory(), *finest(formula.rows)))
    rows = [factor for factor in order if factor in finest(formula.rows)]
    own = tuple(factor for factor in rows if factor in formula.query_rows)
    shared = tuple(factor for factor in rows if factor not in own)
    if modifiers.window:
        runs = [finest(modifiers.window.queries)]
    else:
        runs = [own[start:end] for start, end in combinations(range(len(own) + 1), 2)] or [()]
        runs.sort(key=lambda run: -count([run]))
    usual = len(shared) - (len(shared) > 1)
    for queries in runs:
        group = tuple(factor for factor in own if factor not in queries)
        for cut in sorted(range(len(shared) + 1), key=lambda cut: abs(cut - usual)):
            yield _layout(formula, modifiers, shared[:cut], shared[cut:], group, queries)


def _layout(
    formula: Formula, modifiers: Modifiers, examples: Axis, heads: Axis, group: Axis, queries: Axis
) -> Layout:
    batch, keys = tuple((factor,) for factor in examples), finest(formula.keys)
    features, value_features = finest(formula.features), finest(formula.value_features)

    def arranged(array: Placed, heads: Axis, length: Axis, size: Axis, usual: bool) -> Arranged:
        ways = (
            Arranged(array, (*batch, length, heads, size), heads_first=False),
            Arranged(array, (*batch, heads, length, size), heads_first=True),
        )
        return min(ways, key=lambda way: (way.is_copied, way.heads_first != usual))

    query = arranged(formula.query, heads + group, queries, features, False)
    return Layout(
        batch,
        (*batch, heads + group, queries, keys),
        query,
        arranged(formula.key, heads, keys, features, query.heads_first),
        arranged(formula.value, heads, keys, value_features, query.heads_first),
        arranged(formula.result, heads + group, queries, value_features, query.heads_first),
        modifiers.with_lengths(examples, queries, keys),
    )
