"""One convolution, as each peer spells it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks import tasks
from benchmarks.suite import Task


@dataclass(frozen=True)
class Conv:
    """A layer with a square window and no bias."""

    shape: tuple[int, ...]  # channels-last, whatever the layout that is timed
    outputs: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    padded: bool = True  # by half the window
    transposed: bool = False  # multiplies the spatial sizes by the stride
    channels_first: bool = False
    dtype: str = "float32"
    gradient: bool = True

    @property
    def name(self) -> str:
        remarks = {
            "depthwise" if self.groups == self.shape[-1] else f"{self.groups} groups": self.groups
            > 1,
            f"dilation {self.dilation}": self.dilation > 1,
            "unpadded": not self.padded,
            "transposed": self.transposed,
            "channels-first": self.channels_first,
            self.dtype: self.dtype != "float32",
            "forward": not self.gradient,
        }
        shape = "x".join(str(self.shape[axis]) for axis in self._order)
        problem = f"{shape} to {self.outputs}, {self.window}/{self.stride}"
        return ", ".join([problem, *(remark for remark, holds in remarks.items() if holds)])

    @property
    def tolerance(self) -> float:
        return 2e-4 if self.dtype == "float32" else 2**-6

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def padding(self) -> int:
        return (self.span - self.stride) // 2 if self.transposed else self.span // 2 * self.padded

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, *spatial, _ = self.shape
        if self.transposed:
            sizes = [(n - 1) * self.stride + self.span - 2 * self.padding for n in spatial]
        else:
            sizes = [(n + 2 * self.padding - self.span) // self.stride + 1 for n in spatial]
        return (batch, *sizes, self.outputs)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        """A transposed layer has the filter of the convolution that it is the gradient of."""
        inputs, outputs = (self.shape[-1], self.outputs)[:: -1 if self.transposed else 1]
        return (*[self.window] * self.rank, inputs // self.groups, outputs)

    @property
    def multiplications(self) -> int:
        pixels = (self.shape if self.transposed else self.output_shape)[:-1]
        return math.prod(pixels) * math.prod(self.filter_shape)

    @property
    def _order(self) -> tuple[int, ...]:
        spatial = range(1, self.rank + 1)
        return (0, self.rank + 1, *spatial) if self.channels_first else (0, *spatial, self.rank + 1)

    def arrays(self) -> list[np.ndarray]:
        """The cotangent, the input and the filter, in the layout that is timed."""
        shapes = (self.output_shape, self.shape, self.filter_shape)
        dy, x, w = (tasks.random_array(shape, seed) for seed, shape in enumerate(shapes))
        w = np.moveaxis(w, (-1, -2), (0, 1)) if self.channels_first else w
        return [
            np.ascontiguousarray(a)
            for a in (dy.transpose(self._order), x.transpose(self._order), w)
        ]

    def jax_task(self, layer: Callable[[Any, Any], Any]) -> Task:
        import jax.numpy as jnp

        arrays = [array.astype(jnp.dtype(self.dtype)) for array in self.arrays()]
        if self.gradient:
            return tasks.jax_task(tasks.jax_with_gradients(layer), *arrays)
        return tasks.jax_task(layer, *arrays[1:])

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        options: dict[str, Any] = {
            "strides": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
            "data_format": "channels_first" if self.channels_first else "channels_last",
        }
        if self.transposed:
            options |= {"transpose_kernel": True, "use_consistent_padding": True}
            return [self.jax_task(partial(jax_mkl.conv_transpose, **options))]
        return [self.jax_task(partial(jax_mkl.conv, **options))]

    def xla(self) -> list[Task]:
        from jax import lax

        axes = "DHW"[-self.rank :]
        layouts = (f"NC{axes}", f"OI{axes}") if self.channels_first else (f"N{axes}C", f"{axes}IO")
        strides = (self.stride,) * self.rank
        options: dict[str, Any] = {
            "padding": [(self.padding, self.padding)] * self.rank,
            "rhs_dilation": (self.dilation,) * self.rank,
            "dimension_numbers": (*layouts, layouts[0]),
        }
        if self.transposed:
            options |= {"transpose_kernel": True, "use_consistent_padding": True}
            return [self.jax_task(partial(lax.conv_transpose, strides=strides, **options))]
        options |= {"window_strides": strides, "feature_group_count": self.groups}
        return [self.jax_task(partial(lax.conv_general_dilated, **options))]

    def pytorch(self) -> list[Task]:
        import torch

        kind = "conv_transpose" if self.transposed else "conv"
        layer = partial(
            getattr(torch.nn.functional, f"{kind}{self.rank}d"),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )
        function = tasks.pytorch_with_gradients(layer)
        # The axes of the cotangent or result, the input and the filter, in PyTorch's order.
        last = self.rank + 1
        orders = [(0, last, *range(1, last))] * 2 + [(last, last - 1, *range(last - 1))]
        if self.channels_first:
            orders = [tuple(range(last + 1))] * 3

        def export(results: Any) -> list[np.ndarray]:
            arrays = (tensor.detach().float().numpy() for tensor in results)
            return [a.transpose(np.argsort(order)) for a, order in zip(arrays, orders, strict=True)]

        def task(channels_last: bool) -> Task:
            tensors = [
                torch.from_numpy(array).permute(order).to(getattr(torch, self.dtype))
                for array, order in zip(self.arrays(), orders, strict=True)
            ]
            axis = -1 if channels_last else 1
            tensors = [
                t.movedim(1, axis).clone(memory_format=torch.contiguous_format).movedim(axis, 1)
                for t in tensors
            ]
            detail = "channels-last" if channels_last else "channels-first"
            return Task(lambda: function(*tensors), export, detail)

        # A channels-first row is about data that arrives and leaves in that layout.
        return [task(False)] if self.channels_first else [task(True), task(False)]

    def tensorflow(self) -> list[Task]:
        import tensorflow as tf

        if self.transposed or self.channels_first or self.dtype != "float32":
            return []
        dy, x, w = self.arrays()
        strides = [1, *[self.stride] * self.rank, 1]
        # Explicit padding exists in 2D only. Without a stride it is what "SAME" gives.
        padding: Any = "SAME"
        if self.stride > 1:
            padding = [[0, 0], *[[self.padding] * 2] * self.rank, [0, 0]]
        layer = partial(getattr(tf.nn, f"conv{self.rank}d"), padding=padding)
        if self.groups == self.shape[-1]:
            layer = partial(tf.nn.depthwise_conv2d, padding=padding)
            w = w.reshape(*w.shape[:-2], self.groups, -1)
        function = tasks.tensorflow_with_gradients(lambda x, w: layer(x, w, strides))
        task = tasks.tensorflow_task(function, dy, x, w)

        def export(results: Any) -> list[np.ndarray]:
            y, dx, dw = task.export(results)
            return [y, dx, dw.reshape(self.filter_shape)]

        return [replace(task, export=export)]
