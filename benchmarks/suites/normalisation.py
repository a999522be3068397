"""Norms and softmax of well-known networks, as a training step runs them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchmarks import tasks
from benchmarks.suite import JAX_MKL, PYTORCH, XLA, XLA_ONEDNN, Suite, Task

EPSILON = 1e-5


@dataclass(frozen=True)
class Norm:
    op: str  # "batch norm", "group norm", "layer norm", "RMS norm" or "softmax"
    shape: tuple[int, ...]  # channels-last
    groups: int = 1
    residual: bool = False
    relu: bool = False

    # Sums of a hundred thousand terms, which some peers keep in one float32.
    tolerance = 1e-3

    @property
    def name(self) -> str:
        op = self.op + " + residual" * self.residual + " + ReLU" * self.relu
        groups = f", {self.groups} groups" * (self.groups > 1)
        return f"{op}, {'x'.join(map(str, self.shape))}{groups}"

    def arrays(self) -> list[np.ndarray]:
        """The cotangent, the input, then whichever there are of scale, bias and residual."""
        dy, x = (tasks.random_array(self.shape, seed) for seed in (0, 1))
        scale, bias = tasks.random_array((2, self.shape[-1]), 2)
        parameters = {"softmax": [], "RMS norm": [scale]}.get(self.op, [scale, bias])
        residual = [tasks.random_array(self.shape, 3)] if self.residual else []
        if self.relu:
            # Rounding may put an element near zero on either side, so it gets no cotangent.
            pixels = x.reshape(-1, len(scale))
            mean, spread = pixels.mean(0, np.float64), pixels.std(0, np.float64)
            dy *= np.abs((x - mean) / spread * scale + bias + sum(residual)) > 1e-3
        return [dy, x, *parameters, *residual]

    def _jax_tasks(self, function: Callable[..., Any]) -> list[Task]:
        return [tasks.jax_task(tasks.jax_with_gradients(function), *self.arrays())]

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        def batch_norm(x: Any, scale: Any, bias: Any, residual: Any = None) -> Any:
            activation = "relu" if self.relu else None
            return jax_mkl.batch_norm(x, scale, bias, residual=residual, activation=activation)[0]

        functions: dict[str, Callable[..., Any]] = {
            "batch norm": batch_norm,
            "group norm": lambda x, *rest: jax_mkl.group_norm(
                x, self.groups, *rest, epsilon=EPSILON
            ),
            "layer norm": lambda *arrays: jax_mkl.layer_norm(*arrays, epsilon=EPSILON),
            "RMS norm": lambda *arrays: jax_mkl.rms_norm(*arrays, epsilon=EPSILON),
            "softmax": jax_mkl.softmax,
        }
        return self._jax_tasks(functions[self.op])

    def xla(self) -> list[Task]:
        import jax

        def standardize(x: Any, axis: Any) -> Any:
            return jax.nn.standardize(x, axis, epsilon=EPSILON)

        def batch_norm(x: Any, scale: Any, bias: Any, *residual: Any) -> Any:
            y = sum(residual, standardize(x, tuple(range(x.ndim - 1))) * scale + bias)
            return jax.nn.relu(y) if self.relu else y

        def group_norm(x: Any, scale: Any, bias: Any) -> Any:
            grouped = x.reshape(len(x), -1, self.groups, x.shape[-1] // self.groups)
            return standardize(grouped, (1, 3)).reshape(x.shape) * scale + bias

        def rms_norm(x: Any, scale: Any) -> Any:
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * scale

        functions: dict[str, Callable[..., Any]] = {
            "batch norm": batch_norm,
            "group norm": group_norm,
            "layer norm": lambda x, scale, bias: standardize(x, -1) * scale + bias,
            "RMS norm": rms_norm,
            "softmax": jax.nn.softmax,
        }
        return self._jax_tasks(functions[self.op])

    def pytorch(self) -> list[Task]:
        import torch
        from torch.nn import functional

        def batch_norm(x: Any, scale: Any, bias: Any, *residual: Any) -> Any:
            y = functional.batch_norm(x, None, None, scale, bias, training=True, eps=EPSILON)
            if residual:
                y += residual[0]
            return y.relu_() if self.relu else y

        row = self.shape[-1:]
        functions: dict[str, Callable[..., Any]] = {
            "batch norm": batch_norm,
            "group norm": lambda x, *rest: functional.group_norm(x, self.groups, *rest, EPSILON),
            "layer norm": lambda x, *rest: functional.layer_norm(x, row, *rest, EPSILON),
            "RMS norm": lambda x, scale: functional.rms_norm(x, row, scale, EPSILON),
            "softmax": lambda x: x.softmax(-1),
        }
        function = tasks.pytorch_with_gradients(functions[self.op])
        if self.op in ("batch norm", "group norm"):
            return tasks.pytorch_tasks(function, *self.arrays())
        tensors = [torch.from_numpy(array).clone() for array in self.arrays()]
        return [
            Task(lambda: function(*tensors), lambda result: [t.detach().numpy() for t in result])
        ]


_BATCH_NORM = Norm("batch norm", (32, 56, 56, 64), relu=True)

SUITE = Suite(
    "Normalisation, forward and gradients",
    [
        _BATCH_NORM,
        replace(_BATCH_NORM, shape=(16, 14, 14, 256), residual=True),
        Norm("layer norm", (32, 197, 768)),
        Norm("RMS norm", (32, 197, 768)),
        Norm("group norm", (8, 64, 64, 128), groups=32),
        Norm("softmax", (16, 12, 197, 197)),
    ],
    peers=(JAX_MKL, XLA, XLA_ONEDNN, PYTORCH),
)
