"""Pooling alone, on the shapes where a custom call is most likely to lose to XLA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import tasks
from benchmarks.suite import JAX_MKL, XLA, Suite, Task
from benchmarks.suites._pool import TABLE, Pool


@dataclass(frozen=True)
class PerExampleGradient(Pool):
    """`jit(vmap(grad))` over the batch: many minimal problems, which must not become a loop."""

    @property
    def name(self) -> str:
        return f"{super().name}, vmap(grad)"

    def jax_task(self, pool: Callable[[Any], Any]) -> Task:
        import jax

        gradient = jax.vmap(jax.grad(lambda example: pool(example[None]).sum()))
        return tasks.jax_task(gradient, self.arrays()[-1])


SUITE = Suite(
    "Pooling, forward alone (window/stride/padding)",
    [
        *TABLE,
        Pool("max", (8, 112, 112, 64), 3, 2, 1, channels_first=True),
        Pool("max", (64, 32, 32, 64), 2, 2, channels_first=True),
        Pool("avg", (16, 35, 35, 192), 3, 1, 1, channels_first=True),
        Pool("avg", (64, 32, 32, 64), 2, 2, channels_first=True),
        # Few channels.
        Pool("max", (128, 28, 28, 1), 2, 2),
        Pool("max", (8, 512, 512, 1), 3, 1, 1),
        Pool("avg", (8, 512, 512, 1), 2, 2),
        Pool("max", (16, 224, 224, 3), 3, 2, 1),
        Pool("avg", (16, 224, 224, 3), 2, 2),
        # Tiny.
        Pool("max", (1, 4, 4, 1), 2, 2),
        Pool("max", (1, 8, 8, 16), 2, 2),
        Pool("avg", (1, 8, 8, 16), 2, 2),
        Pool("max", (1, 28, 28, 32), 3, 2, 1),
        Pool("max", (8, 56, 56, 64), 3, 1, 2, dilation=2),
        Pool("avg", (8, 56, 56, 64), 3, 1, 2, dilation=2),
        # Global.
        Pool("avg", (32, 7, 7, 2048), 7, 1),
        Pool("max", (8, 56, 56, 64), 56, 1),
        # One spatial axis.
        Pool("max", (16, 4096, 64), 4, 4),
        Pool("avg", (16, 16000, 1), 5, 1, 2),
        Pool("max", (8, 112, 112, 64), 3, 2, 1, masked=True),
        Pool("max", (8, 112, 112, 64), 3, 2, 1, dtype="int8"),
        Pool("max", (8, 112, 112, 64), 3, 2, 1, dtype="bfloat16"),
        Pool("avg", (16, 35, 35, 192), 3, 1, 1, dtype="bfloat16"),
        PerExampleGradient("max", (4096, 2, 2, 1), 2, 2, gradient=True),
        PerExampleGradient("max", (4096, 2, 2, 16), 2, 2, gradient=True),
    ],
    peers=(JAX_MKL, XLA),
)
