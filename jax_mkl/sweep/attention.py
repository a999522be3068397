"""Random attentions, with their gradients."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jax_mkl.ops.attention.primitives import attend
from jax_mkl.ops.attention.problem import Attention, Operands
from jax_mkl.sweep import draws
from jax_mkl.sweep.draws import between, chance, pick
from jax_mkl.sweep.experiment import Case, Expected, Experiment
from jax_mkl.sweep.oracles import attention as oracle

_MOST_SCORES = 2e6
_SIZES = (1, 3, 8, 16, 24, 32, 40, 64, 64, 80, 129)
# For (*batch, heads, queries, keys): whether the array has the axis in full.
Axes = tuple[bool, ...] | None


def draw(random: np.random.Generator, scale: float) -> Case:
    """``scale`` shrinks the largest problems."""
    batch = pick(random, ((), (1,), (2,), (3,), (5,), (2, 3)))
    key_heads, group = pick(random, (1, 1, 2, 3)), pick(random, (1, 1, 1, 2, 5))
    most = max(_MOST_SCORES * scale / (math.prod(batch) * key_heads * group), 4)
    keys = pick(random, [draws.magnitude(random, 1, min(most, 3000)), *[int(most**0.5)] * 2])
    keys = between(random, keys // 2 + 1, keys + 1)
    queries = pick(
        random, (1, keys, keys, keys, draws.magnitude(random, 1, min(most / keys + 2, 3000)))
    )
    size = pick(random, _SIZES)

    def axes(probability: float) -> Axes:
        full = tuple(chance(random, p) for p in (*[0.5] * len(batch), 0.5, 0.7, 0.9))
        return full if chance(random, probability) else None

    def side() -> int | None:
        return pick(random, (None, 0, between(random, -3, 20), between(random, 0, keys)))

    def order() -> bool:
        return chance(random, 0.3)

    bias = axes(0.4)
    bias_last = bias is not None and chance(random, 0.3)
    attention = Attention(
        pick(random, (1, 2, -1)) / math.sqrt(size),
        # Where a bias is added to it, a large fill would round that differently in float64.
        pick(random, (-3.0, -120.0, -math.inf, *[-2e38, -2e38, -1e9, -1e4] * (not bias_last))),
        (order(), order(), order(), order()),
        pick(random, ((None, None), (None, None), (None, 0), (side(), side()))),
        1.25,
        bias_last,
    )
    return Attending(
        pick(random, draws.FLOATS),
        (*batch, key_heads * group, queries, min(keys, math.ceil(most / queries))),
        key_heads,
        (size, pick(random, (size, size, pick(random, _SIZES)))),
        attention,
        bias=bias,
        bias_hides=chance(random, 0.4),
        mask=axes(0.4),
        keep=axes(0.15),
        lengths=(chance(random, 0.15), chance(random, 0.25)),
    )


def _pattern(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans in which whole tiles, parts of them or single scores are false."""
    query, key = np.ogrid[: shape[-2], : shape[-1]]
    edge = random.integers(0, shape[-1] + 1, (*shape[:-2], 1, 1))
    patterns = (
        random.random(shape) < 0.7,
        key <= query,
        key < edge,
        key >= edge,
        (key < edge) & (query < edge),
        (key < 2) | (abs(key - query) < 20),
    )
    return np.broadcast_to(pick(random, patterns), shape).copy()


@dataclass(frozen=True)
class Attending:
    dtype: str
    scores: tuple[int, ...]
    key_heads: int
    sizes: tuple[int, int]  # Of a key and of a value.
    attention: Attention
    bias: Axes = None
    bias_hides: bool = False
    mask: Axes = None
    keep: Axes = None
    lengths: tuple[bool, bool] = (False, False)

    def operands(self, random: np.random.Generator) -> Operands:
        *batch, heads, queries, keys = self.scores
        shapes = [(queries, heads, self.sizes[0]), *((keys, self.key_heads, n) for n in self.sizes)]
        given: dict[str, Any] = {}
        for name in ("bias", "mask", "keep"):
            if axes := getattr(self, name):
                shape = tuple(n if full else 1 for n, full in zip(self.scores, axes, strict=True))
                given[name] = _pattern(random, shape)
        if self.bias:
            shown = given["bias"] | (not self.bias_hides)
            values = 2 * draws.uniform(random, shown.shape, np.float32)
            given["bias"] = np.where(shown, values, -np.inf).astype(self.dtype)
        for name, most, wanted in zip(
            ("query", "key"), self.scores[-2:], self.lengths, strict=True
        ):
            if wanted:
                given[f"{name}_lengths"] = random.integers(-1, most + 3, batch, np.int32)
        query, key, value = (2 * draws.uniform(random, (*batch, *s), self.dtype) for s in shapes)
        return Operands(query, key, value, **given)

    def experiment(self, random: np.random.Generator) -> Experiment:
        operands, heads_first = self.operands(random), self.attention.heads_first
        dy = draws.uniform(random, (*operands.query.shape[:-1], self.sizes[1]), self.dtype)
        y, *gradients = oracle.solve(operands, self.attention, dy)
        batched = len(self.scores) > 3

        def arranged(array: np.ndarray, index: int) -> np.ndarray:
            return array.swapaxes(-3, -2).copy() if heads_first[index] else array

        examples = 0 if batched else None
        # Rounding in the result reaches each gradient through a sum over the value's features.
        size = 2 * math.sqrt(self.sizes[1])
        expected = {"y": Expected(arranged(y, 3), examples)}
        for index, (name, value) in enumerate(zip(operands._fields, gradients, strict=False)):
            terms = math.prod(self.scores[:-1]) * value.shape[-1] / value.size
            expected[f"d{name}"] = Expected(
                arranged(value, index) if index < 3 else value,
                examples if index < 3 else None,
                size * math.sqrt(max(terms, 1)),
                rounded_twice=True,
            )
        moving = [*map(arranged, operands[:3], range(3)), *operands[3 : len(gradients)]]

        def attend_to(*arrays: jax.Array) -> jax.Array:
            return attend(Operands(*arrays, *operands[len(arrays) :]), self.attention)

        infectable = dict.fromkeys(range(4), 0) if batched else {}
        return Experiment.with_gradients(
            attend_to, [arranged(dy, 3), *moving], expected, infectable
        )
