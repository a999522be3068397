"""Draws of random bits, for any keys."""

from dataclasses import dataclass

import numpy as np

from jax_mkl.ops.random_bits import random_bits
from jax_mkl.sweep import draws
from jax_mkl.sweep.experiment import Case, Expected, Experiment

_MOST_ELEMENTS = 1e6
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def draw(random: np.random.Generator, scale: float) -> Case:
    """``scale`` shrinks the largest problems."""
    keys = draws.pick(random, (1, 1, 2, 7, 64))
    return Draw(keys, draws.between(random, 1, max(int(_MOST_ELEMENTS * scale / keys), 2)))


def _threefry(keys: np.ndarray, count: int) -> np.ndarray:
    first, second = keys[:, :1], keys[:, 1:]
    words = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    x, y = first, second + np.arange(count, dtype=np.uint32)
    for turn in range(1, 6):
        for bits in _ROTATIONS[1 - turn % 2]:
            x = x + y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + words[turn % 3], y + words[(turn + 1) % 3] + np.uint32(turn)
    return x ^ y


@dataclass(frozen=True)
class Draw:
    keys: int
    count: int  # For each key.

    def experiment(self, random: np.random.Generator) -> Experiment:
        keys = random.integers(2**32, size=(self.keys, 2), dtype=np.uint32)
        return Experiment(
            lambda keys: {"bits": random_bits(keys, shape=(self.count,))[0]},
            [keys],
            {"bits": Expected(_threefry(keys, self.count))},
        )
