"""3x3 layers with `winograd=True`, beside the direct kernels, in time and in error."""

import itertools
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benchmarks.suite import JAX_MKL, PYTORCH, Peer, Results, Suite, Task
from benchmarks.suites._conv import Conv


@dataclass(frozen=True)
class Layer(Conv):
    window: int = 3

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        return [self.jax_task(partial(jax_mkl.conv, winograd=True))]

    def direct(self) -> list[Task]:
        return super().jax_mkl()

    def exact(self) -> list[np.ndarray]:
        """The result and both gradients, in float64."""
        dy, x, w = (array.astype(np.float64) for array in self.arrays())
        x = np.pad(x, [(0, 0), *[(1, 1)] * self.rank, (0, 0)])
        y, dx, dw = map(np.zeros_like, (dy, x, w))
        for tap in itertools.product(range(3), repeat=self.rank):
            starts = zip(tap, self.shape[1:-1], strict=True)
            read = (slice(None), *(slice(start, start + size) for start, size in starts))
            y += np.tensordot(x[read], w[tap], 1)
            dx[read] += np.tensordot(dy, w[tap].T, 1)
            dw[tap] = np.tensordot(x[read], dy, [range(self.rank + 1)] * 2)
        return [y, dx[(slice(None), *[slice(1, -1)] * self.rank)], dw]


LAYERS = [
    Layer((16, 56, 56, 64), 64),
    Layer((16, 28, 28, 128), 128),
    Layer((16, 14, 14, 256), 256),
    Layer((16, 7, 7, 512), 512),
    Layer((1, 56, 56, 64), 64),
    Layer((64, 32, 32, 16), 32),
    Layer((4, 35, 35, 96), 160),
    Layer((2, 32, 32, 32, 16), 32),
]


@cache
def _errors(layer: Layer) -> str:
    exact = layer.exact()

    def of(task: Task) -> str:
        pairs = zip(task.export(task.run()), exact, strict=True)
        return " / ".join(f"{np.linalg.norm(a - b) / np.linalg.norm(b):.1e}" for a, b in pairs)

    return f"{layer.name}: Winograd {of(*layer.jax_mkl())}, direct {of(*layer.direct())}"


def error_notes(results: Results) -> list[str]:
    return [
        "The norm of the error against float64, over that of the values, in the result / the "
        "input's gradient / the filter's gradient:",
        *(_errors(layer) for layer in LAYERS if layer.name in results),
    ]


SUITE = Suite(
    "Winograd convolution, forward and both gradients (window/stride)",
    LAYERS,
    peers=(JAX_MKL, Peer("direct", "jax_mkl, direct", "direct", "jax_mkl"), PYTORCH),
    notes=error_notes,
)
