"""Random resizes, with their gradients."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

import jax_mkl
from jax_mkl.sweep import draws
from jax_mkl.sweep.draws import between, chance, magnitude, pick
from jax_mkl.sweep.experiment import Case, Expected, Experiment
from jax_mkl.sweep.oracles import resize as oracle

_MOST_ELEMENTS = 2e6


def draw(random: np.random.Generator, scale: float) -> Case:
    """``scale`` shrinks the largest problems."""
    rank = pick(random, (1, 2, 2, 2, 2, 3, 4))
    longest = (900, 300, 40, 10)[rank - 1]
    most = 0
    while most < 1:
        channels = pick(random, (*draws.CHANNELS, *draws.THIN_CHANNELS))
        before = [magnitude(random, 1, longest) for _ in range(rank)]
        after = [
            pick(random, (size, 2 * size, size // 2 + 1, *[magnitude(random, 1, longest)] * 3))
            for size in before
        ]
        pixels = math.prod(map(max, before, after))
        most = min(int(_MOST_ELEMENTS * scale / (pixels * channels)), 70) * (before != after)
    method = pick(random, oracle.METHODS)
    # Which pixel JAX takes at a tie depends on its version.
    has_ties = method == "nearest" and any(
        np.any(np.arange(1, 2 * n, 2) * m % (2 * n) == 0)
        for m, n in zip(before, after, strict=True)
    )
    return Resize(
        method,
        pick(random, draws.FLOATS),
        pick(random, (1, most, between(random, 1, most))),
        channels,
        tuple(before),
        tuple(after),
        antialias=chance(random, 0.6),
        align_corners=has_ties or chance(random, 0.25),
        channels_last=chance(random, 0.7),
    )


@dataclass(frozen=True)
class Resize:
    method: str
    dtype: str
    batch: int
    channels: int
    before: tuple[int, ...]
    after: tuple[int, ...]
    antialias: bool = True
    align_corners: bool = False
    channels_last: bool = True

    def shape(self, spatial: tuple[int, ...]) -> tuple[int, ...]:
        if self.channels_last:
            return self.batch, *spatial, self.channels
        return self.batch, self.channels, *spatial

    def matrices(self) -> dict[int, np.ndarray]:
        sizes = enumerate(zip(self.before, self.after, strict=True), 2 - self.channels_last)
        options = self.method, self.antialias, self.align_corners
        return {axis: oracle.matrix(old, new, *options) for axis, (old, new) in sizes}

    def experiment(self, random: np.random.Generator) -> Experiment:
        resize = partial(
            jax_mkl.resize,
            size=self.after,
            method=self.method,
            antialias=self.antialias,
            align_corners=self.align_corners,
            data_format="channels_last" if self.channels_last else "channels_first",
        )
        x, dy = (
            draws.uniform(random, self.shape(s), self.dtype) for s in (self.before, self.after)
        )
        matrices = self.matrices()
        expected = {
            "y": Expected(oracle.apply(matrices, x), examples=0),
            "dx": Expected(oracle.gradient(matrices, dy), examples=0),
        }
        return Experiment.with_gradients(resize, [dy, x], expected, {0: 0, 1: 0})
