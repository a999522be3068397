"""Random LSTM and GRU layers, with their gradients."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import jax_mkl
from jax_mkl.sweep import draws
from jax_mkl.sweep.draws import chance, pick
from jax_mkl.sweep.experiment import Case, Expected, Experiment
from jax_mkl.sweep.oracles import recurrent as oracle

# The backends that ask for each way of sharing a layer among threads (kernels/recurrent/plan.h).
SHARINGS = {"as planned": "any", "by examples": "native:3", "by units": "native:4"}
_MOST_MULTIPLICATIONS = 4e7


def draw(random: np.random.Generator, scale: float) -> Case:
    """``scale`` shrinks the largest problems."""
    hidden = pick(random, (*draws.CHANNELS, 300, 520))
    rows = max(_MOST_MULTIPLICATIONS * scale / (4 * hidden**2), 4)
    batch = min(pick(random, (1, 1, 2, 3, 5, 7, 16, 33, 100, 200)), int(rows / 2))
    return Layer(
        op=pick(random, ("lstm", "gru")),
        dtype=pick(random, draws.FLOATS),
        batch=batch,
        steps=draws.magnitude(random, 1, min(rows / batch + 1, 60)),
        features=pick(random, draws.THIN_CHANNELS),
        hidden=hidden,
        ragged=chance(random, 0.5),
        reverse=chance(random, 0.5),
        sharing=pick(random, list(SHARINGS)),
    )


@dataclass(frozen=True)
class Layer:
    op: str
    dtype: str
    batch: int
    steps: int
    features: int
    hidden: int
    ragged: bool = False  # Whether there are lengths, some out of range, with NaN past them.
    reverse: bool = False
    sharing: str = "as planned"

    def experiment(self, random: np.random.Generator) -> Experiment:
        def uniform(*shape: int, size: float = 1.0) -> np.ndarray:
            return (size * draws.uniform(random, shape, np.float32)).astype(self.dtype)

        is_lstm, batch, hidden = self.op == "lstm", self.batch, self.hidden
        width, states = (4 * hidden, "hc") if is_lstm else (3 * hidden, "h")
        lengths = random.integers(-1, self.steps + 2, batch) if self.ragged else None
        mask = np.ones((batch, self.steps), bool)
        if lengths is not None:
            mask = np.arange(self.steps) < lengths[:, None]
        x, dy = uniform(batch, self.steps, self.features), uniform(batch, self.steps, hidden)
        x[~mask] = dy[~mask] = np.nan
        weights = {
            "w_input": uniform(self.features, width, size=max(self.features, 1) ** -0.5),
            "w_hidden": uniform(hidden, width, size=max(hidden, 1) ** -0.5),
            **{name: uniform(width) for name in ("bias_input", "bias_hidden")[: 2 - is_lstm]},
        }
        state, dstate = ([uniform(batch, hidden) for _ in states] for _ in range(2))

        solved = oracle.Layer(
            x, [*weights.values(), np.zeros(width)][:4], state, mask, self.reverse
        )
        dx, *rest = solved.gradients([np.where(mask[..., None], dy, 0)], dstate)
        own = {
            "y": solved.y,
            **dict(zip(states, solved.state, strict=True)),
            "dx": dx,
            **{f"d{name}": value for name, value in zip(states, rest[4:], strict=True)},
        }
        expected = {name: Expected(value, 0, rounded_twice=True) for name, value in own.items()}
        for name, value in zip(weights, rest, strict=False):
            size = math.sqrt(batch * self.steps)
            expected[f"d{name}"] = Expected(value, size=size, rounded_twice=True)

        def layer(x: jax.Array, first: Any, *parameters: jax.Array) -> list[jax.Array]:
            op = getattr(jax_mkl, self.op)
            first = first if is_lstm else first[0]
            return jax.tree.leaves(op(x, *parameters, first, lengths=lengths, reverse=self.reverse))

        def with_gradients(x: jax.Array, *arrays: jax.Array) -> dict[str, jax.Array]:
            cotangents, arrays = arrays[: 1 + len(states)], arrays[1 + len(states) :]
            outputs, pullback = jax.vjp(layer, x, arrays[: len(states)], *arrays[len(states) :])
            results = jax.tree.leaves((outputs, pullback(list(cotangents))))
            return dict(zip(expected, results, strict=True))

        operands = [x, dy, *dstate, *state, *weights.values()]
        examples = dict.fromkeys(range(2 + 2 * len(states)), 0)
        return Experiment(with_gradients, operands, expected, examples, [SHARINGS[self.sharing]])
