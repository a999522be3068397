"""What a cached custom call costs.

Python's dispatch of a program costs more than one small call, so each program is a chain of calls
on a 3x3 image, each reading the last one's result. The figure is the program's time over its
number of calls. Nothing is subtracted: it holds XLA's step, the decoding of the attributes, the
plan look-up and the kernel itself, so it is an upper bound on the cost above the kernel.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.suite import JAX_MKL, XLA, Suite, Task
from benchmarks.suites._pool import Pool

_LINKS = 128


def _any_custom_call() -> AbstractContextManager[None]:
    """The custom call at any size, with the kernel in it that "auto" would pick."""
    import jax_mkl

    try:
        from jax_mkl.core.backend import using
    except ImportError:
        # A build under --against that has no choice of kernels means just that by "onednn".
        return jax_mkl.backend("onednn")
    return using("any")


@dataclass(frozen=True)
class Chain(Pool):
    @property
    def name(self) -> str:
        return super().name + (", forward and gradient" if self.gradient else "")

    @property
    def tolerance(self) -> float:
        return 1e-4  # rounding adds up along the chain

    def jax_task(self, pool: Callable[[Any], Any]) -> Task:
        from jax import lax

        def chain(x: Any) -> Any:
            for _ in range(_LINKS):
                # The barrier, which is gone at run time, stops XLA from merging its own links.
                x = lax.optimization_barrier(pool(x))
            return x

        return replace(super().jax_task(chain), calls=_LINKS * (2 if self.gradient else 1))

    def jax_mkl(self) -> list[Task]:
        with _any_custom_call():
            (task,) = super().jax_mkl()
        if task.detail != f"{task.calls} custom calls":
            raise RuntimeError(f"expected {task.calls} custom calls, but compiled {task.detail}")
        return [task]


SUITE = Suite(
    "One cached call on a minimal input, kernel included",
    [
        Chain(op, (1, 3, 3, channels), 3, 1, 1, gradient=gradient)
        for op, gradient in [("max", False), ("avg", False), ("max", True)]
        for channels in (16, 1)
    ],
    peers=(JAX_MKL, XLA),
    unit="us",
)
