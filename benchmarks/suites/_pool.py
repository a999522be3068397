"""One pooling problem, as each peer spells it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import tasks
from benchmarks.suite import Task


@dataclass(frozen=True)
class Pool:
    """Averages leave the padding out of the count, the one form that every peer has built in."""

    op: str  # "max" or "avg"
    shape: tuple[int, ...]  # channels-last, whatever the layout that is timed
    window: int
    stride: int
    padding: int = 0
    gradient: bool = False
    # The rest are for the JAX peers alone.
    dilation: int = 1
    channels_first: bool = False
    dtype: str = "float32"
    masked: bool = False  # the far half of the first spatial axis is -inf, as in a padded batch

    @property
    def name(self) -> str:
        shape = self._in_layout(self.shape)
        remarks = {
            f"dilation {self.dilation}": self.dilation > 1,
            "channels-first": self.channels_first,
            self.dtype: self.dtype != "float32",
            "masked": self.masked,
        }
        problem = (
            f"{'x'.join(map(str, shape))} {self.op} {self.window}/{self.stride}/{self.padding}"
        )
        return ", ".join([problem, *(remark for remark, holds in remarks.items() if holds)])

    @property
    def tolerance(self) -> float:
        if self.op == "max" and not self.gradient:
            return 0
        return 2**-7 if self.dtype == "bfloat16" else 1e-5

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, *spatial, channels = self.shape
        sizes = ((size + 2 * self.padding - self.span) // self.stride + 1 for size in spatial)
        return (batch, *sizes, channels)

    def _in_layout(self, axes: tuple[Any, ...]) -> tuple[Any, ...]:
        return (axes[0], axes[-1], *axes[1:-1]) if self.channels_first else axes

    def _per_axis(self, spatial: Any, other: Any) -> tuple[Any, ...]:
        return self._in_layout((other, *[spatial] * self.rank, other))

    def arrays(self) -> list[np.ndarray]:
        """The cotangent, if there is a gradient, and the input."""
        x = tasks.random_array(self.shape)
        if self.gradient and self.op == "max":
            # Peers may break ties differently, so the low bits tell a window's elements apart.
            places = sum(
                (index % self.span) * self.span**axis
                for axis, index in enumerate(np.indices(self.shape[1:-1]))
            )
            bits = x.view(np.int32)
            bits &= -(1 << (self.span**self.rank).bit_length())
            bits |= np.asarray(places, np.int32)[..., None]
        if self.masked:
            x[:, self.shape[1] // 2 :] = -np.inf
        if self.dtype == "int8":
            x *= 127
        return [tasks.random_array(self.output_shape, seed=1), x] if self.gradient else [x]

    def jax_task(self, pool: Callable[[Any], Any]) -> Task:
        import jax.numpy as jnp

        order = self._in_layout(tuple(range(len(self.shape))))
        arrays = [a.transpose(order).astype(jnp.dtype(self.dtype), "C") for a in self.arrays()]
        return tasks.jax_task(tasks.jax_with_gradients(pool) if self.gradient else pool, *arrays)

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        options: dict[str, Any] = {
            "window_shape": (self.window,) * self.rank,
            "strides": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "data_format": "channels_first" if self.channels_first else "channels_last",
        }
        if self.op == "max":
            return [self.jax_task(partial(jax_mkl.max_pool, **options))]
        return [self.jax_task(partial(jax_mkl.avg_pool, count_include_pad=False, **options))]

    def xla(self) -> list[Task]:
        import jax.numpy as jnp
        from jax import lax

        reduce_window = partial(
            lax.reduce_window,
            window_dimensions=self._per_axis(self.window, 1),
            window_strides=self._per_axis(self.stride, 1),
            padding=self._per_axis((self.padding, self.padding), (0, 0)),
            window_dilation=self._per_axis(self.dilation, 1),
        )

        def max_pool(x: Any) -> Any:
            lowest = -128 if self.dtype == "int8" else -np.inf
            return reduce_window(x, np.array(lowest, x.dtype), lax.max)

        def avg_pool(x: Any) -> Any:
            total = reduce_window(x.astype(jnp.float32), 0.0, lax.add)
            return (total / self._counts()).astype(x.dtype)

        return [self.jax_task(max_pool if self.op == "max" else avg_pool)]

    def _counts(self) -> Any:
        """The real elements in each window, as a constant that broadcasts against the output."""
        if not self.padding:
            return self.window**self.rank
        per_axis = []
        for size, outputs in zip(self.shape[1:-1], self.output_shape[1:-1], strict=True):
            starts = np.arange(outputs) * self.stride - self.padding
            taps = starts[:, None] + np.arange(self.window) * self.dilation
            per_axis.append(((taps >= 0) & (taps < size)).sum(1, dtype=np.float32))
        shape = self._in_layout((1, *self.output_shape[1:-1], 1))
        return np.reshape(math.prod(np.ix_(*per_axis)), shape)

    def pytorch(self) -> list[Task]:
        import torch

        pool = partial(
            getattr(torch.nn.functional, f"{self.op}_pool{self.rank}d"),
            kernel_size=self.window,
            stride=self.stride,
            padding=self.padding,
            **({"count_include_pad": False} if self.op == "avg" else {}),
        )
        function = tasks.pytorch_with_gradients(pool) if self.gradient else lambda x: [pool(x)]
        return tasks.pytorch_tasks(function, *self.arrays())

    def tensorflow(self) -> list[Task]:
        import tensorflow as tf

        pool = partial(
            getattr(tf.nn, f"{self.op}_pool{self.rank}d"),
            ksize=self.window,
            strides=self.stride,
            padding="SAME" if self.padding else "VALID",
        )
        function = tasks.tensorflow_with_gradients(pool) if self.gradient else pool
        # TensorFlow's oneDNN kernels take no explicit padding, and "SAME" puts an odd cell at the
        # high end where the others put it at the low end. On mirrored images the two are one
        # problem, and the mirroring is not timed.
        mirror = partial(np.flip, axis=tuple(range(1, self.rank + 1)) if self.padding else ())
        task = tasks.tensorflow_task(function, *map(mirror, self.arrays()))
        return [replace(task, export=lambda result: list(map(mirror, task.export(result))))]


TABLE = [
    Pool("max", (32, 112, 112, 64), 3, 2, 1),
    Pool("max", (128, 32, 32, 64), 2, 2),
    Pool("max", (2, 48, 48, 48, 32), 2, 2),
    Pool("max", (8, 20, 20, 256), 5, 1, 2),
    Pool("avg", (32, 35, 35, 192), 3, 1, 1),
]
