"""How time and memory grow with the batch, from inside the caches to far outside them."""

from itertools import pairwise

from benchmarks.suite import JAX_MKL, XLA, Results, Suite
from benchmarks.suites._pool import Pool

_SERIES = [
    [Pool(op, (batch, 56, 56, 64), 3, 2, 1, gradient=True) for batch in (2, 20, 200)]
    for op in ("max", "avg")
]


def growth(results: Results) -> list[str]:
    lines = []
    for small, large in (pair for series in _SERIES for pair in pairwise(series)):
        for peer in (JAX_MKL, XLA):
            before, after = (results.get(row.name, {}).get(peer.name) for row in (small, large))
            if before is None or after is None:
                continue
            line = f"{peer.label}, {small.op}, batch {small.shape[0]} to {large.shape[0]}: "
            line += f"{after.seconds / before.seconds:.1f}x the time"
            if before.peak_bytes and after.peak_bytes:
                line += f", {after.peak_bytes / before.peak_bytes:.1f}x the memory"
            lines.append(line)
    return lines


SUITE = Suite(
    "Pooling, forward and gradient, at ten times the batch",
    [row for series in _SERIES for row in series],
    peers=(JAX_MKL, XLA),
    footprint=True,
    notes=growth,
)
