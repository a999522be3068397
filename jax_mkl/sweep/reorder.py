"""Random reorders and slices. Their data is any bits at all, and must keep them."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jax_mkl
from jax_mkl.sweep import draws
from jax_mkl.sweep.draws import between, pick
from jax_mkl.sweep.experiment import BOTH_OWNERS, Case, Expected, Experiment

_MOST_ELEMENTS = 1.5e6


def draw(random: np.random.Generator, scale: float) -> Case:
    """``scale`` shrinks the largest problems."""
    rank, channels = between(random, 1, 3), pick(random, draws.CHANNELS)
    spatial = [between(random, 2, (200, 24, 9)[rank - 1]) for _ in range(rank)]
    most = max(int(_MOST_ELEMENTS * scale / (channels * math.prod(spatial))), 1)
    shape = (min(most, pick(random, (1, 2, 3, 8, most))), channels, *spatial)
    begin = tuple(pick(random, (0, between(random, 0, size - 1))) for size in shape)
    end = tuple(
        pick(random, (n, between(random, b + 1, n))) for b, n in zip(begin, shape, strict=True)
    )
    plain = f"NC{'DHW'[-rank:]}"
    source = pick(random, (plain, f"N{plain[2:]}C"))
    target = "".join(random.permutation(list(plain)))
    dtype = pick(random, (*draws.FLOATS, "int8", "uint8", "int16", "int32", "uint32"))
    return Reorder(dtype, shape, source, target, pick(random, (8, 16)), begin, end)


def _in_blocks(array: np.ndarray, block: int) -> np.ndarray:
    """From (batch, channels, *spatial)."""
    batch, channels, *spatial = array.shape
    padded = np.zeros((batch, math.ceil(channels / block) * block, *spatial), array.dtype)
    padded[:, :channels] = array
    return np.moveaxis(padded.reshape(batch, -1, block, *spatial), 2, -1)


@dataclass(frozen=True)
class Reorder:
    """From the layout ``source`` to ``target`` and to blocks, of which a box is then cut out."""

    dtype: str
    shape: tuple[int, ...]  # This and the box are in the order of batch, channels, spatial axes.
    source: str
    target: str
    block: int
    begin: tuple[int, ...]
    end: tuple[int, ...]

    def experiment(self, random: np.random.Generator) -> Experiment:
        axes = "DHW"[2 - len(self.shape) :]
        to_source, to_target = (
            [f"NC{axes}".index(letter) for letter in layout]
            for layout in (self.source, self.target)
        )
        blocked, reblocked = (f"nC{axes.lower()}{n}c" for n in (self.block, 24 - self.block))
        x = draws.any_bits(random, self.shape, self.dtype)
        box = tuple(map(slice, self.begin, self.end))
        begin = [self.begin[axis] for axis in to_source]
        size = [self.end[axis] - self.begin[axis] for axis in to_source]
        expected = {
            "plain": x.transpose(to_target),
            "blocked": _in_blocks(x, self.block),
            "reblocked": _in_blocks(x, 24 - self.block),
            "unblocked": x.transpose(to_source),
            "slice": x[box].transpose(to_source),
            "blocked slice": _in_blocks(x[box], self.block),
        }
        has_gradient = jnp.issubdtype(x.dtype, jnp.floating)
        if has_gradient:
            spread = np.zeros_like(x)
            spread[box] = x[box]
            expected["slice's gradient"] = spread.transpose(to_source)

        def moves(x: jax.Array) -> dict[str, jax.Array]:
            blocks = jax_mkl.reorder(x, self.source, blocked)
            results = {
                "plain": jax_mkl.reorder(x, self.source, self.target),
                "blocked": blocks.data,
                "reblocked": jax_mkl.reorder(blocks, blocked, reblocked).data,
                "unblocked": jax_mkl.to_plain(blocks),
                "slice": jax_mkl.slice(x, begin, size),
                "blocked slice": jax_mkl.slice(blocks, begin, size).data,
            }
            if has_gradient:
                cut, pullback = jax.vjp(lambda x: jax_mkl.slice(x, begin, size), x)
                (results["slice's gradient"],) = pullback(cut)
            return results

        exact = {name: Expected(value) for name, value in expected.items()}
        return Experiment(moves, [x.transpose(to_source)], exact, backends=BOTH_OWNERS)
