"""Random, realistic convolutions against stock XLA and autotuning, to find wrong choices.

Rows are numbered, so a run can be taken in slices: `--rows '#12' '#13'` takes 120 to 139.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import tasks
from benchmarks.suite import JAX_MKL, XLA, Peer, Results, Suite, Task
from benchmarks.suites._conv import Conv

AUTOTUNED = Peer("autotuned", "jax_mkl, autotune()", "autotuned", "jax_mkl")

_ROWS = 300
_WORST_ROWS = 10
_ALLOWED_RATIO = 1.1
# Keeps XLA's time on a row to a fraction of a second. It is far slower with groups.
_MOST_MULTIPLICATIONS = 400_000_000
_MOST_ELEMENTS = 4_000_000
# Smaller problems are repeated inside one program, or Python's dispatch would be all that is timed.
_FEWEST_MULTIPLICATIONS = 200_000
_REPETITIONS = 50


@dataclass(frozen=True)
class Numbered(Conv):
    number: int = 0

    @property
    def name(self) -> str:
        return f"#{self.number:03} {super().name}"

    def jax_task(self, layer: Callable[[Any, Any], Any]) -> Task:
        if self.multiplications >= _FEWEST_MULTIPLICATIONS:
            return super().jax_task(layer)
        import jax
        import jax.numpy as jnp

        function = tasks.jax_with_gradients(layer) if self.gradient else lambda _, x, w: layer(x, w)
        copies = [jnp.stack([a] * _REPETITIONS, dtype=self.dtype) for a in self.arrays()]
        task = tasks.jax_task(lambda *all_: jax.lax.map(lambda a: function(*a), all_), *copies)
        return replace(task, calls=_REPETITIONS)

    def autotuned(self) -> list[Task]:
        import jax_mkl

        jax_mkl.autotune()
        return self.jax_mkl()


def _kinds(pick: Callable[..., int]) -> Iterator[Conv]:
    """One problem of each kind."""
    batch = pick(1, 1, 2, 8, 32)

    def images(channels: int, *sizes: int, rank: int = 2) -> tuple[int, ...]:
        return (batch, *[pick(*sizes)] * rank, channels)

    def width() -> int:
        return pick(16, 24, 32, 48, 64, 96, 128, 256, 512)

    sizes = (4, 7, 14, 16, 28, 32, 56)
    yield Conv(images(width(), *sizes), width(), pick(3, 3, 3, 5), pick(1, 1, 2))
    yield Conv(images(pick(width(), 1024), 1, *sizes), pick(width(), 1024), 1, pick(1, 1, 1, 2))
    yield Conv(
        images(pick(1, 3, 4), 28, 32, 96, 224), pick(8, 16, 32, 64), pick(3, 5, 7), pick(1, 2)
    )
    yield Conv(images(width(), 16, 64, 128), pick(1, 2, 3, 10), pick(1, 3))
    patch = pick(4, 8, 14, 16, 32)
    yield Conv(images(3, 64, 224), pick(96, 192, 384, 768), patch, patch, padded=False)
    channels = width()
    yield Conv(
        images(channels, *sizes), channels * pick(1, 1, 2), pick(3, 5, 7), pick(1, 2), channels
    )
    yield Conv(images(64 * pick(1, 2, 4), *sizes), 128, pick(1, 3), pick(1, 2), pick(2, 4, 8, 32))
    yield Conv(images(width(), 16, 32, 64), width(), 3, pick(1, 1, 2), dilation=pick(2, 4, 12, 24))
    yield Conv(images(width(), 4, 8, 16, 32), pick(3, width()), pick(2, 3, 4), 2, transposed=True)
    yield Conv(images(pick(1, 4, 16, 32), 8, 16, 32, rank=3), pick(8, 16, 32), 3, pick(1, 2))
    lengths = (128, 1000, 4096, 16000)
    yield Conv(images(width(), *lengths, rank=1), width(), pick(2, 3, 9), dilation=pick(1, 8, 256))
    groups = pick(1, channels)
    yield Conv(images(channels, *lengths, rank=1), channels, pick(4, 31, 127), groups=groups)
    yield Conv(
        images(1, *lengths, rank=1), pick(1, 1, 64), pick(5, 63, 401, 1025), pick(1, 1, 5, 160)
    )
    yield Conv(images(1, 32, 128, 512), pick(1, 2), pick(3, 5, 11))
    yield Conv(
        images(pick(1, 2, 4, 8), 2, 3, 5, 8, rank=pick(1, 2)), pick(1, 2, 4, 8), pick(1, 2, 3)
    )


def _affordable(conv: Conv) -> bool:
    elements = math.prod(conv.shape) + math.prod(conv.output_shape)
    cost = conv.multiplications * conv.groups * (conv.stride**conv.rank if conv.transposed else 1)
    return cost * max(16 // conv.outputs, 1) <= _MOST_MULTIPLICATIONS and elements <= _MOST_ELEMENTS


def _rows() -> Iterator[Numbered]:
    generator = random.Random(0)

    def pick(*options: Any) -> Any:
        return options[int(generator.random() * len(options))]

    for number in range(_ROWS):
        while True:
            kinds = list(_kinds(pick))
            if _affordable(conv := kinds[number % len(kinds)]):
                break
        variant = {
            "gradient": pick(True, False),
            "channels_first": pick(False, False, False, True),
            "dtype": pick(*["float32"] * 7, "bfloat16"),
        }
        yield Numbered(**{**vars(conv), **variant}, number=number)


def _against_xla(results: Results) -> list[str]:
    both = {name: row for name, row in results.items() if {"jax_mkl", "xla"} <= set(row)}
    slow = [
        f"{name}: {row['jax_mkl'].seconds / row['xla'].seconds:.2f} times XLA's time"
        for name, row in both.items()
        if row["jax_mkl"].seconds > _ALLOWED_RATIO * row["xla"].seconds
    ]
    summary = f"{len(slow)} of {len(both)} rows took over {_ALLOWED_RATIO} times XLA's time."
    return [summary, *slow] if both else []


def _against_autotuning(results: Results) -> list[str]:
    # The default is among the candidates, so a row that autotuning slows counts as 1.
    ratios = {
        name: max(row[JAX_MKL.name].seconds / row[AUTOTUNED.name].seconds, 1)
        for name, row in results.items()
        if {JAX_MKL.name, AUTOTUNED.name} <= set(row)
    }
    if not ratios:
        return []
    mean = statistics.geometric_mean(ratios.values())
    worst = sorted(ratios, key=ratios.__getitem__, reverse=True)[:_WORST_ROWS]
    return [
        f"The default's time over the better of it and the autotuned: {mean:.3f}x, as the "
        f"geometric mean of {len(ratios)} rows.",
        *(f"{name}: {ratios[name]:.2f} times the autotuned" for name in worst if ratios[name] > 1),
    ]


def _notes(results: Results) -> list[str]:
    return [*_against_xla(results), *_against_autotuning(results)]


SUITE = Suite(
    "Random convolutions (window/stride)",
    list(_rows()),
    (JAX_MKL, AUTOTUNED, XLA),
    "us",
    notes=_notes,
)
