"""Whole networks: the loss, the gradients and the running statistics of one batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.suite import JAX_MKL, PYTORCH, XLA, Peer, Results, Suite, Task
from benchmarks.suites._models import networks
from benchmarks.tasks import jax_task, random_array

ACCELERATE = Peer("accelerate", "Flax, accelerate()", "accelerate", "jax_mkl")
ENABLE = Peer("enable", "Flax, enable()", "enable", "jax_mkl")
EQUINOX = Peer("equinox", "Equinox, accelerate()", "equinox", "jax_mkl")


def _unchanged(value: Any) -> Any:
    return value


def _export(loss: Any, gradients: Any) -> list[np.ndarray]:
    # As one vector, since the gradient of a bias that a later norm cancels is only rounding error.
    parts = [layer[key] for _, layer in sorted(gradients.items()) for key in sorted(layer)]
    return [np.asarray(loss), np.concatenate([np.asarray(part).ravel() for part in parts])]


@dataclass(frozen=True)
class Model:
    title: str
    network: networks.Network
    shape: tuple[int, ...]
    # Rounding flips a few ReLUs and pooling winners, and a deep untrained network amplifies that.
    tolerance: float
    in_equinox: bool = False

    @property
    def name(self) -> str:
        return f"{self.title}, {'x'.join(map(str, self.shape))}"

    @property
    def labels(self) -> np.ndarray:
        return np.arange(self.shape[0]) % self.network.classes

    def jax_mkl(self) -> list[Task]:
        from benchmarks.suites._models import in_jax_mkl

        return self._channels_last(in_jax_mkl.apply)

    def xla(self, wrap: Callable[..., Any] = _unchanged) -> list[Task]:
        from benchmarks.suites._models import in_flax

        return self._channels_last(in_flax.apply, wrap)

    def enable(self) -> list[Task]:
        import jax_mkl

        jax_mkl.enable()
        return self.xla()

    def accelerate(self) -> list[Task]:
        import jax_mkl

        return self.xla(jax_mkl.accelerate)

    def equinox(self) -> list[Task]:
        if not self.in_equinox:
            return []
        import jax_mkl
        from benchmarks.suites._models import in_equinox

        images = np.moveaxis(random_array(self.shape), -1, 1).copy()
        arrays, static, state = in_equinox.build(self.network)
        apply = jax_mkl.accelerate(partial(in_equinox.apply, static))
        return self._step(apply, (arrays, state, images), in_equinox.as_weights)

    def pytorch(self) -> list[Task]:
        import torch

        from benchmarks.suites._models import in_pytorch

        weights = in_pytorch.tensors(self.network.weights())
        statistics = in_pytorch.tensors(self.network.statistics())
        leaves = [leaf.requires_grad_() for layer in weights.values() for leaf in layer.values()]
        images = torch.from_numpy(random_array(self.shape)).clone().movedim(-1, 1)
        labels = torch.from_numpy(self.labels)

        def step() -> Any:
            logits = in_pytorch.apply(self.network, weights, statistics, images)
            loss = torch.nn.functional.cross_entropy(logits, labels)
            return loss, *torch.autograd.grad(loss, leaves)

        def export(result: Any) -> list[np.ndarray]:
            loss, arrays = result[0].detach(), map(in_pytorch.as_array, result[1:])
            named = {name: {key: next(arrays) for key in layer} for name, layer in weights.items()}
            return _export(loss.numpy(), named)

        return [Task(step, export, "channels-last")]

    def _channels_last(
        self, apply: Callable[..., Any], wrap: Callable[..., Any] = _unchanged
    ) -> list[Task]:
        arguments = self.network.weights(), self.network.statistics(), random_array(self.shape)
        return self._step(wrap(partial(apply, self.network)), arguments)

    def _step(
        self, apply: Callable[..., Any], arguments: Any, as_weights: Callable[..., Any] = _unchanged
    ) -> list[Task]:
        import jax

        def loss(weights: Any, statistics: Any, images: Any, labels: Any) -> Any:
            logits, statistics = apply(weights, statistics, images)
            chosen = jax.nn.one_hot(labels, self.network.classes)
            return -(jax.nn.log_softmax(logits) * chosen).sum(-1).mean(), statistics

        def export(result: Any) -> list[np.ndarray]:
            (value, _), gradients = jax.device_get(result)
            return _export(value, as_weights(gradients))

        task = jax_task(jax.value_and_grad(loss, has_aux=True), *arguments, self.labels)
        return [replace(task, export=export)]


def _notes(results: Results) -> list[str]:
    comparisons = (
        (ENABLE, XLA, "enable() runs {:.2f}x as fast as stock"),
        (ACCELERATE, XLA, "accelerate() runs {:.2f}x as fast as stock"),
        (ACCELERATE, JAX_MKL, "accelerate() has {:.0%} of the speed of jax_mkl's ops"),
        (EQUINOX, ACCELERATE, "Equinox has {:.0%} of the speed of Flax"),
    )
    notes = []
    for name, row in results.items():
        facts = [
            text.format(row[base.name].seconds / row[peer.name].seconds)
            for peer, base, text in comparisons
            if peer.name in row and base.name in row
        ]
        if facts:
            notes.append(f"{name}: {'; '.join(facts)}.")
    return notes


SUITE = Suite(
    "Training steps: loss, gradients and running statistics",
    [
        Model("Small CNN", networks.small_cnn(), (128, 32, 32, 3), 1e-3),
        Model("ResNet-18", networks.resnet18(), (16, 224, 224, 3), 3e-2, in_equinox=True),
        Model("MobileNetV2", networks.mobilenet_v2(), (16, 224, 224, 3), 5e-2),
    ],
    peers=(JAX_MKL, ACCELERATE, ENABLE, EQUINOX, XLA, PYTORCH),
    footprint=True,
    notes=_notes,
)
