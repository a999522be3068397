"""Random norms, softmaxes and sums of exponentials, with their gradients."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

import jax_mkl
from jax_mkl.ops.norm.exp_sum import exp_sum
from jax_mkl.sweep import draws
from jax_mkl.sweep.draws import chance, pick
from jax_mkl.sweep.experiment import Case, Expected, Experiment
from jax_mkl.sweep.oracles import norm as oracle

# Large enough that a row of two or three close values is still well conditioned.
_EPSILON = 0.01
_MOST_ELEMENTS = 8e5


def draw(random: np.random.Generator, scale: float) -> Case:
    """``scale`` shrinks the largest problems."""
    dtype, channels = pick(random, draws.FLOATS), pick(random, draws.CHANNELS)
    most = _MOST_ELEMENTS * scale
    op = pick(random, ("batch_norm",) * 3 + ("group_norm", "layer_norm", "rms_norm", "softmax"))
    if op not in ("batch_norm", "group_norm"):
        length = pick(random, (channels, draws.magnitude(random, 1, 5000)))
        rows = draws.magnitude(random, 1, max(most / length, 2))
        is_sum = op == "softmax" and chance(random, 0.3)
        return ExpSum(rows, length) if is_sum else RowOp(op, dtype, rows, length)
    batch = pick(random, (1, 2, 3, 8, 64))
    pixels = draws.magnitude(random, 1, max(most / (batch * channels), 2))
    activation = pick(random, [None, "relu"] * 3 + list(oracle.ACTIVATIONS))
    shared = (dtype, batch, pixels, channels, chance(random, 0.3), activation)
    if op == "batch_norm":
        return ChannelNorm(*shared, residual=chance(random, 0.4), given=chance(random, 0.3))
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    return ChannelNorm(*shared, groups=pick(random, divisors))


def _derivatives(
    solved: oracle.Norm, dy: np.ndarray, operands: dict[str, np.ndarray], examples: int
) -> dict[str, Expected]:
    gradients, full_size = solved.gradients(dy), operands["x"].shape
    return {
        f"d{name}": Expected(
            gradients[name].reshape(operand.shape),
            examples if name in ("x", "residual") else None,
            size=4 * math.sqrt(math.prod(full_size) / operand.size),
            rounded_twice=True,
        )
        for name, operand in operands.items()
    }


@dataclass(frozen=True)
class ChannelNorm:
    """Batch norm, or group norm if there are ``groups``."""

    dtype: str
    batch: int
    pixels: int
    channels: int
    channels_first: bool
    activation: Any
    residual: bool = False
    given: bool = False  # Whether the mean and variance are.
    groups: int | None = None

    def experiment(self, random: np.random.Generator) -> Experiment:
        groups = self.groups or self.channels
        # The oracle sees the channels as groups and their members.
        split, first = (groups, self.channels // groups), self.channels_first
        view = (self.batch, *((*split, self.pixels) if first else (self.pixels, *split)))
        along = (1, *((*split, 1) if first else (1, *split)))
        axes = (*([] if self.groups else [0]), *((2, 3) if first else (1, 3)))
        shape = (self.batch, *((self.channels, self.pixels)[:: 1 if first else -1]))

        arrays = {"x": (2 * draws.uniform(random, shape, np.float32) + 2).astype(self.dtype)}
        for name in ("scale", "bias"):
            arrays[name] = 2 * draws.uniform(random, [self.channels], self.dtype)
        if self.residual:
            arrays["residual"] = draws.uniform(random, shape, self.dtype)
        if self.given:
            for name in ("mean", "var"):
                arrays[name] = draws.uniform(random, [self.channels], np.float32) + 2
        seen = {k: a.reshape(along if a.ndim == 1 else view) for k, a in arrays.items()}
        options = {"epsilon": _EPSILON, "activation": self.activation}
        solved = oracle.Norm(
            seen["x"],
            axes,
            seen["scale"],
            seen["bias"],
            residual=seen.get("residual", 0),
            given=self.given and (seen["mean"], seen["var"]),
            **options,
        )
        options["data_format"] = "channels_first" if first else "channels_last"

        def normalize(*operands: jax.Array) -> jax.Array:
            named: dict[str, Any] = {**dict(zip(arrays, operands, strict=True)), **options}
            if self.groups:
                return jax_mkl.group_norm(num_groups=self.groups, **named)
            return jax_mkl.batch_norm(**named)[0]

        # The batch's own statistics join its examples, and leave only the channels apart.
        examples = 0 if self.groups or self.given else 1 if first else 2
        dy = solved.cotangent(self.dtype)
        expected = {"y": Expected(solved.y.reshape(shape), examples, size=4)}
        expected |= _derivatives(solved, dy, arrays, examples)
        operands = [dy.reshape(shape), *arrays.values()]
        return Experiment.with_gradients(normalize, operands, expected, {0: examples, 1: examples})


@dataclass(frozen=True)
class RowOp:
    """Layer norm, RMS norm or softmax."""

    op: str
    dtype: str
    rows: int
    length: int

    def experiment(self, random: np.random.Generator) -> Experiment:
        shape, function = (self.rows, self.length), getattr(jax_mkl, self.op)
        arrays = {"x": (4 * draws.uniform(random, shape, np.float32) + 2).astype(self.dtype)}
        dy = draws.uniform(random, shape, self.dtype)
        if self.op == "softmax":
            y, dx = oracle.softmax(arrays["x"], (1,), dy)
            # float16 holds the smallest of them with fewer bits.
            size = max(y.max(), 0.01 * (self.dtype == "float16"))
            expected = {"y": Expected(y, 0, size), "dx": Expected(dx, 0, size, rounded_twice=True)}
        else:
            rms = self.op == "rms_norm"
            for name in ("scale", "bias")[: 2 - rms]:
                arrays[name] = draws.uniform(random, [self.length], self.dtype)
            scale, bias = arrays["scale"][None], arrays.get("bias", 0)
            solved = oracle.Norm(arrays["x"], (1,), scale, bias, epsilon=_EPSILON, rms=rms)
            expected = {"y": Expected(solved.y, 0), **_derivatives(solved, dy, arrays, 0)}
            function = partial(function, epsilon=_EPSILON)
        return Experiment.with_gradients(function, [dy, *arrays.values()], expected, {0: 0, 1: 0})


@dataclass(frozen=True)
class ExpSum:
    """What a cross-entropy is rewritten to."""

    rows: int
    length: int

    def experiment(self, random: np.random.Generator) -> Experiment:
        x = 4 * draws.uniform(random, (self.rows, self.length), np.float32)
        shift, dy = draws.uniform(random, (2, self.rows, 1), np.float32)
        powers = np.exp(x.astype(np.float64) - shift)
        y = powers.sum(-1, keepdims=True)
        values = {"y": y, "dx": dy * powers, "dshift": -dy * y}
        expected = {name: Expected(value, 0) for name, value in values.items()}
        return Experiment.with_gradients(
            lambda *operands: exp_sum(*operands)[0], [dy, x, shift], expected, {0: 0, 1: 0}
        )
