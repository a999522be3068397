"""How time and memory grow with the batch, from inside the caches to far outside them.

A growth compares two rows, which are timed one after the other. On a machine whose speed drifts,
read it beside the other peers' growth over the same rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from benchmarks.suite import JAX_MKL, PYTORCH, XLA, Results, Suite
from benchmarks.suites import models
from benchmarks.suites._one_line import ENABLE, StockRow
from benchmarks.suites._pool import Pool

_PEERS = (ENABLE, JAX_MKL, PYTORCH, XLA)
_MODEL_BATCHES = {"Small CNN": (64, 640), "ResNet-18": (4, 40), "MobileNetV2": (4, 40)}


@dataclass(frozen=True)
class StockPool(Pool, StockRow):
    pass


_SERIES = {
    **{
        f"{op}-pool": [StockPool(op, (n, 56, 56, 64), 3, 2, 1, gradient=True) for n in (2, 20, 200)]
        for op in ("max", "avg")
    },
    **{
        model.title: [replace(model, shape=(n, *model.shape[1:])) for n in batches]
        for model in models.SUITE.rows
        if (batches := _MODEL_BATCHES.get(model.title))
    },
}


def _growths(results: Results, peer: str) -> Iterator[tuple[float, str]]:
    """The factor in time of each tenfold step that `peer` ran, with its description."""
    for title, series in _SERIES.items():
        for small, large in pairwise(series):
            before, after = (results.get(row.name, {}).get(peer) for row in (small, large))
            if before is None or after is None:
                continue
            factor = after.seconds / before.seconds
            line = f"{title}, batch {small.shape[0]} to {large.shape[0]}: {factor:.1f}x the time"
            if before.peak_bytes and after.peak_bytes:
                line += f", {after.peak_bytes / before.peak_bytes:.1f}x the memory"
            yield factor, line


def growth(results: Results) -> list[str]:
    lines = [
        f"{peer.label}, {line}"
        for peer in (*_PEERS, SUITE.another_build)
        for _, line in _growths(results, peer.name)
    ]
    if steepest := max(_growths(results, ENABLE.name), default=None):
        lines.append(f"The steepest under {ENABLE.label} is {steepest[1]}")
    return lines


SUITE = Suite(
    "Pools with their gradients, and training steps, at ten times the batch",
    [row for series in _SERIES.values() for row in series],
    peers=_PEERS,
    footprint=True,
    notes=growth,
    ours=ENABLE,
)
