"""Reductions, slices, sums and reorders, as `backend("auto")` routes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import tasks
from benchmarks.suite import JAX_MKL, XLA, Suite, Task

IMAGES = (32, 56, 56, 64)


@dataclass(frozen=True)
class ArrayOp:
    title: str
    shape: tuple[int, ...]
    ours: Callable[..., Any]  # (jax_mkl, *inputs)
    stock: Callable[..., Any]  # (*inputs)
    inputs: int = 1
    gradient: bool = False

    tolerance = 1e-6

    @property
    def name(self) -> str:
        return f"{self.title}{' + gradient' * self.gradient}, {'x'.join(map(str, self.shape))}"

    def _tasks(self, function: Callable[..., Any]) -> list[Task]:
        import jax

        arrays = [tasks.random_array(self.shape, seed) for seed in range(self.inputs)]
        if not self.gradient:
            return [tasks.jax_task(function, *arrays)]
        cotangent = tasks.random_array(jax.eval_shape(function, *arrays).shape, self.inputs)
        return [tasks.jax_task(tasks.jax_with_gradients(function), cotangent, *arrays)]

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        return self._tasks(lambda *arrays: self.ours(jax_mkl, *arrays))

    def xla(self) -> list[Task]:
        return self._tasks(self.stock)


def _minimum(shape: tuple[int, ...], axes: tuple[int, ...], gradient: bool = False) -> ArrayOp:
    return ArrayOp(
        f"min over {axes}",
        shape,
        lambda mkl, x: mkl.reduce_min(x, axes),
        lambda x: x.min(axes),
        gradient=gradient,
    )


SUITE = Suite(
    "Reductions, slice, add and reorder",
    [
        _minimum(IMAGES, (1, 2), gradient=True),
        _minimum((32, 64, 56, 56), (2, 3), gradient=True),
        _minimum((32, 512, 7, 7), (2, 3), gradient=True),
        _minimum(IMAGES, (1, 2)),
        _minimum((16, 224, 224, 3), (1, 2)),
        _minimum((200_000, 10), (1,)),
        ArrayOp(
            "slice",
            IMAGES,
            lambda mkl, x: mkl.slice(x, (0, 4, 4, 16), (-1, 48, 48, 32)),
            lambda x: x[:, 4:52, 4:52, 16:48],
            gradient=True,
        ),
        ArrayOp(
            "add + ReLU6",
            IMAGES,
            lambda mkl, x, y: mkl.add(x, y, activation="relu6"),
            lambda x, y: (x + y).clip(0, 6),
            inputs=2,
        ),
        ArrayOp(
            "NHWC to NCHW",
            IMAGES,
            lambda mkl, x: mkl.reorder(x, "NHWC", "NCHW"),
            lambda x: x.transpose(0, 3, 1, 2),
        ),
        ArrayOp(
            "NHWC to nChw16c",
            IMAGES,
            lambda mkl, x: mkl.reorder(x, "NHWC", "nChw16c"),
            lambda x: x.reshape(*x.shape[:3], -1, 16).transpose(0, 3, 1, 2, 4),
        ),
    ],
    peers=(JAX_MKL, XLA),
)
