"""A match of attention, and how it calls the op."""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined, Route
from jax_mkl.ops.attention import primitives
from jax_mkl.ops.attention.primitives import Operands
from jax_mkl.rewrite.graph import Kernel, Value
from jax_mkl.rewrite.layouts import Environment
from jax_mkl.rewrite.patterns.attention.axes import Axis, Placed, finest, size_of
from jax_mkl.rewrite.patterns.attention.formula import Formula
from jax_mkl.rewrite.patterns.attention.layout import Layout
from jax_mkl.rewrite.patterns.attention.modifiers import Mask
from jax_mkl.rewrite.patterns.attention.positions import Length

OP = "attention"


@dataclass(frozen=True)
class AttentionMatch(Kernel):
    formula: Formula
    layout: Layout

    @property
    def op(self) -> str:
        return OP

    @property
    def inputs(self) -> list[Value]:
        return [array.value for array in self._arrays()]

    @property
    def outputs(self) -> list[Value]:
        return [self.formula.result.value]

    @property
    def fused(self) -> list[str]:
        modifiers, window = self.layout.modifiers, self._attention.window
        parts = {
            "bias": modifiers.biases,
            "causal" if window == (None, 0) else "window": modifiers.window,
            "lengths": modifiers.query_lengths or modifiers.key_lengths,
            "mask": modifiers.masks,
            "dropout": modifiers.kept,
        }
        return [name for name, is_present in parts.items() if is_present]

    @property
    def dtype(self) -> Any:
        """The op's one type, which must not round what the program does not."""
        dtypes = {each.array.value.dtype for each in self.layout.arrays}
        # The queries are multiplied by the gains, which the program does to the scores.
        is_kept = len(dtypes) == 1 and not self.formula.gains
        return dtypes.pop() if is_kept else np.dtype(np.float32)

    def route(self, backend: Backend) -> Route | Declined:
        layout, modifiers = self.layout, self.layout.modifiers

        def typed(axes: Sequence[Axis], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(tuple(map(size_of, axes)), dtype)

        def of_scores(terms: Sequence[Any], dtype: Any) -> jax.ShapeDtypeStruct | None:
            return typed(layout.axes_of(terms), dtype) if terms else None

        operands = Operands(
            typed(layout.query.axes, self.dtype),
            typed(layout.key.axes, self.dtype),
            typed(layout.value.axes, self.dtype),
            of_scores([bias for bias, _ in modifiers.biases], np.float32),
            of_scores([mask.array for mask in modifiers.masks], bool),
            of_scores([mask.array for mask in modifiers.kept], bool),
            modifiers.query_lengths and typed(layout.batch, np.int32),
            modifiers.key_lengths and typed(layout.batch, np.int32),
        )
        return primitives.choose(operands, self._attention, backend)

    def run(self, environment: Environment) -> None:
        layout, modifiers = self.layout, self.layout.modifiers
        query, key, value = (
            each.array.take(environment, each.axes).astype(self.dtype) for each in layout.arrays[:3]
        )
        for name, gain in self.formula.gains:
            factor = gain.take_unbroadcast(environment, layout.query.axes).astype(self.dtype)
            query = query * factor if name == "mul" else query / factor
        operands = Operands(
            query,
            key,
            value,
            self._bias(environment),
            self._all_of(modifiers.masks, environment),
            self._all_of(modifiers.kept, environment),
            self._lengths(modifiers.query_lengths, environment),
            self._lengths(modifiers.key_lengths, environment),
        )
        y = primitives.attend(operands, self._attention)
        if not modifiers.kept and self.formula.keep_scale != 1:
            y *= self.formula.keep_scale
        result, axes, _ = layout.result
        result.put(environment, y.astype(result.value.dtype), finest(*axes))

    @property
    def _attention(self) -> primitives.Attention:
        modifiers, window = self.layout.modifiers, self.layout.modifiers.window
        query, key, value, result = (each.heads_first for each in self.layout.arrays)
        return primitives.Attention(
            scale=self.formula.scale,
            fill=modifiers.fill,
            heads_first=(query, key, value, result),
            window=(window.left, window.right) if window else (None, None),
            keep_scale=self.formula.keep_scale if modifiers.kept else 1.0,
            bias_last=self.formula.bias_last,
            precision=self._precision,
        )

    @property
    def _precision(self) -> lax.Precision | None:
        """The highest that a product asks for."""
        asked = [node.params["precision"] for node in self.formula.products]
        levels = [level for pair in asked if isinstance(pair, tuple) for level in pair]
        return max(levels, key=lambda level: level.value, default=None)

    def _arrays(self) -> Iterator[Placed]:
        formula, modifiers = self.formula, self.layout.modifiers
        yield from (formula.query, formula.key, formula.value)
        yield from (gain for _, gain in formula.gains)
        for mask in (*modifiers.masks, *modifiers.kept):
            yield from mask.array.sources()
        for bias, _ in modifiers.biases:
            yield from bias.sources()
        yield from (each.limit for each in (modifiers.query_lengths, modifiers.key_lengths) if each)

    def _bias(self, environment: Environment) -> jax.Array | None:
        biases = self.layout.modifiers.biases
        arrays = [bias.take(environment, self.layout.scores) for bias, _ in biases]
        if [coefficient for _, coefficient in biases] != [1]:
            pairs = zip(arrays, biases, strict=True)
            arrays = [array.astype(np.float32) * coefficient for array, (_, coefficient) in pairs]
        return functools.reduce(operator.add, arrays) if arrays else None

    def _all_of(self, masks: Sequence[Mask], environment: Environment) -> jax.Array | None:
        arrays = [mask.array.take(environment, self.layout.scores) for mask in masks]
        arrays = [a if mask.expected else ~a for a, mask in zip(arrays, masks, strict=True)]
        return functools.reduce(operator.and_, arrays) if arrays else None

    def _lengths(self, length: Length | None, environment: Environment) -> jax.Array | None:
        return length.of(length.limit.take(environment, self.layout.batch)) if length else None
