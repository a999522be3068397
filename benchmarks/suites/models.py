"""Whole networks: the loss, the gradients and the running statistics of one batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from benchmarks.report import speedups
from benchmarks.suite import (
    JAX_MKL,
    PYTORCH,
    TENSORFLOW,
    XLA,
    XLA_ONEDNN,
    Peer,
    Results,
    Suite,
    Task,
)
from benchmarks.suites import _one_line
from benchmarks.suites._models import networks
from benchmarks.suites._models.layers import Initialiser, Network
from benchmarks.tasks import jax_task, random_array, tensorflow_task

ENABLE = replace(_one_line.ENABLE, label="Flax, enable()", counted=True, profiled=True)
AROUND_LOSS = Peer("accelerate", "Flax, accelerate(loss)", "accelerate", "jax_mkl")
AROUND_STEP = Peer("accelerate_step", "Flax, accelerate(step)", "accelerate_step", "jax_mkl")
UNFUSED = replace(_one_line.UNFUSED, label="Flax, enable(fuse=False)")
ONEDNN, NATIVE = (
    replace(
        ENABLE,
        name=name,
        label=f'Flax, enable(), "{name}"',
        environment={"JAX_MKL_BACKEND": name},
        profiled=False,
    )
    for name in ("onednn", "native")
)
WINOGRAD = Peer("winograd", "Flax, enable(winograd=True)", "winograd", "jax_mkl")
KEPT = Peer("kept", "Flax, enable(), keep_freed_memory()", "kept", "jax_mkl")
BFLOAT16 = Peer(
    "bfloat16", "Flax, enable(), bfloat16", "bfloat16", "jax_mkl", narrow=True, counted=True
)
EQUINOX = Peer("equinox", "Equinox, enable()", "equinox", "jax_mkl")
OUR_OPS = replace(JAX_MKL, label="jax_mkl's ops")
TORCH_COMPILE = Peer("torch_compile", "torch.compile", "torch_compile", "torch", optional=True)
AUTOCAST = Peer("autocast", "PyTorch, autocast", "autocast", "torch", optional=True, narrow=True)


def _unchanged(value: Any) -> Any:
    return value


def _export(loss: Any, gradients: Any) -> list[np.ndarray]:
    # As one vector, since the gradient of a bias that a later norm cancels is only rounding error.
    parts = [layer[key] for _, layer in sorted(gradients.items()) for key in sorted(layer)]
    return [np.asarray(loss), np.concatenate([np.asarray(part).ravel() for part in parts])]


@dataclass(frozen=True)
class Model(_one_line.StockRow):
    title: str
    network: Network
    shape: tuple[int, ...]
    # Rounding flips a few ReLUs and pooling winners, and a deep untrained network amplifies that:
    # ResNet-50's float32 gradients are 2 to 4% from float64's, in every framework. DenseNet-121's
    # are up to 1.4% from them, and those of EfficientNet-B0, which has no ReLU, under 0.01%.
    tolerance: float
    in_equinox: bool = False
    label_per_pixel: bool = False

    @property
    def name(self) -> str:
        return f"{self.title}, {'x'.join(map(str, self.shape))}"

    @cached_property
    def initial(self) -> Initialiser:
        return Initialiser(self.network, self.shape)

    @property
    def labels(self) -> np.ndarray:
        shape = self.shape[:-1] if self.label_per_pixel else self.shape[:1]
        return np.random.default_rng(0).integers(self.initial.classes, size=shape)

    def jax_mkl(self) -> list[Task]:
        from benchmarks.suites._models import in_jax_mkl

        return self._channels_last(in_jax_mkl.apply)

    def xla(self, dtype: str | None = None, **wrappers: Callable[..., Any]) -> list[Task]:
        from benchmarks.suites._models import in_flax

        return self._channels_last(partial(in_flax.apply, dtype=dtype), **wrappers)

    def accelerate(self) -> list[Task]:
        import jax_mkl

        return self.xla(around_loss=jax_mkl.accelerate)

    def accelerate_step(self) -> list[Task]:
        import jax_mkl

        return self.xla(around_step=jax_mkl.accelerate)

    def winograd(self) -> list[Task]:
        return self.enable(winograd=True)

    def kept(self) -> list[Task]:
        import jax_mkl

        if not jax_mkl.keep_freed_memory():
            raise RuntimeError("keep_freed_memory() did not take effect")
        return self.enable()

    def bfloat16(self) -> list[Task]:
        import jax_mkl

        jax_mkl.enable()
        return self.xla("bfloat16")

    def equinox(self) -> list[Task]:
        if not self.in_equinox:
            return []
        import jax_mkl
        from benchmarks.suites._models import in_equinox

        jax_mkl.enable()
        images = np.moveaxis(random_array(self.shape), -1, 1).copy()
        arrays, static, state = in_equinox.build(self.network, self.shape)
        apply = partial(in_equinox.apply, static)
        return self._step(apply, (arrays, state, images), in_equinox.as_weights)

    def pytorch(self, wrap: Callable[..., Any] = _unchanged) -> list[Task]:
        import torch

        from benchmarks.suites._models import in_pytorch

        weights = in_pytorch.tensors(self.initial.weights)
        statistics = in_pytorch.tensors(self.initial.statistics)
        leaves = [leaf.requires_grad_() for layer in weights.values() for leaf in layer.values()]
        images = torch.from_numpy(random_array(self.shape)).clone().movedim(-1, 1)
        labels = torch.from_numpy(self.labels)
        forward = wrap(partial(in_pytorch.loss, self.network))

        def step() -> Any:
            loss = forward(weights, statistics, images, labels)
            return loss, *torch.autograd.grad(loss, leaves)

        def export(result: Any) -> list[np.ndarray]:
            loss, arrays = result[0].detach(), map(in_pytorch.as_array, result[1:])
            named = {name: {key: next(arrays) for key in layer} for name, layer in weights.items()}
            return _export(loss.numpy(), named)

        return [Task(step, export, "channels-last")]

    def autocast(self) -> list[Task]:
        import torch

        return self.pytorch(torch.autocast("cpu", torch.bfloat16))

    def torch_compile(self) -> list[Task]:
        import torch

        (task,) = self.pytorch(partial(torch.compile, fullgraph=True, dynamic=False))
        task.run()  # Compiles. That time is not reported, since PyTorch caches its work on disk.
        return [task]

    def tensorflow(self) -> list[Task]:
        import tensorflow as tf

        from benchmarks.suites._models import in_tensorflow

        images, labels = random_array(self.shape), self.labels
        arguments = (
            in_tensorflow.mirrored(self.initial.weights),
            self.initial.statistics,
            np.flip(images, range(1, images.ndim - 1)),
            np.flip(labels, range(1, labels.ndim)),
        )

        def export(result: Any) -> list[np.ndarray]:
            loss, gradients, _ = tf.nest.map_structure(np.asarray, result)
            return _export(loss, in_tensorflow.mirrored(gradients))

        task = tensorflow_task(partial(in_tensorflow.step, self.network), *arguments)
        return [replace(task, export=export)]

    def _channels_last(
        self, apply: Callable[..., Any], **wrappers: Callable[..., Any]
    ) -> list[Task]:
        arguments = self.initial.weights, self.initial.statistics, random_array(self.shape)
        return self._step(partial(apply, self.network), arguments, **wrappers)

    def _step(
        self,
        apply: Callable[..., Any],
        arguments: Any,
        as_weights: Callable[..., Any] = _unchanged,
        around_loss: Callable[..., Any] = _unchanged,
        around_step: Callable[..., Any] = _unchanged,
    ) -> list[Task]:
        import jax

        def loss(weights: Any, statistics: Any, images: Any, labels: Any) -> Any:
            logits, statistics = apply(weights, statistics, images)
            chosen = jax.nn.one_hot(labels, self.initial.classes)
            return -(jax.nn.log_softmax(logits.astype("float32")) * chosen).sum(
                -1
            ).mean(), statistics

        def export(result: Any) -> list[np.ndarray]:
            (value, _), gradients = jax.device_get(result)
            return _export(value, as_weights(gradients))

        def multiplications() -> dict[str, int]:
            from benchmarks.suites._models.counting import multiplications_by_owner

            return multiplications_by_owner(step, *arguments, self.labels)

        step = around_step(jax.value_and_grad(around_loss(loss), has_aux=True))
        task = jax_task(step, *arguments, self.labels)
        shares = partial(_one_line.time_shares, step, *arguments, self.labels)
        return [replace(task, export=export, multiplications=multiplications, time_shares=shares)]


def _against_autocast(results: Results) -> Iterator[str]:
    if ratios := speedups(results, BFLOAT16).get(AUTOCAST.name):
        mean = ratios.geometric_mean
        yield f"Autocast's time over ours in bfloat16: {mean:.2f}x, as the geometric mean."
        yield from (f"{row}: {ratio:.2f}x" for row, ratio in ratios.by_row.items())


def _shares(results: Results) -> Iterator[str]:
    titles = {ENABLE.name: '"auto"', BFLOAT16.name: '"auto" in bfloat16'}
    for row, by_peer in results.items():
        shares = [
            f"{counts['onednn'] / sum(counts.values()):.1%} under " + titles.get(peer, f'"{peer}"')
            for peer, measurement in by_peer.items()
            if (counts := measurement.multiplications)
        ]
        if shares:
            yield f"{row}: oneDNN's share of the layers' multiplications is {', '.join(shares)}."


def _spreads(results: Results) -> Iterator[str]:
    """How much it matters where the line stands."""
    places = (ENABLE, AROUND_LOSS, AROUND_STEP)
    for row, by_peer in results.items():
        times = {peer.label: by_peer[peer.name].seconds for peer in places if peer.name in by_peer}
        if len(times) > 1:
            fastest, *_, slowest = sorted(times, key=times.__getitem__)
            yield (
                f"{row}: the spread between {len(times)} places for the line is "
                f"{times[slowest] / times[fastest] - 1:.1%} (fastest {fastest}; slowest {slowest})."
            )


def _notes(results: Results) -> list[str]:
    kinds = (_spreads, _one_line.time_by_kind, _against_autocast, _shares)
    return [note for notes in kinds for note in notes(results)]


SUITE = Suite(
    "Training steps: loss, gradients and running statistics",
    [
        Model("Small CNN", networks.small_cnn, (128, 32, 32, 3), 1e-3),
        Model("ResNet-18", networks.resnet18, (16, 224, 224, 3), 3e-2, in_equinox=True),
        Model("MobileNetV2", networks.mobilenet_v2, (16, 224, 224, 3), 5e-2),
        Model("ResNet-50", networks.resnet50, (8, 224, 224, 3), 1e-1),
        Model("EfficientNet-B0", networks.efficientnet_b0, (16, 224, 224, 3), 1e-3),
        Model("DenseNet-121", networks.densenet121, (8, 224, 224, 3), 5e-2),
        Model("ConvNeXt-T", networks.convnext_tiny, (8, 224, 224, 3), 1e-3),
        Model("3D U-Net", networks.unet, (2, 48, 48, 48, 1), 1e-2, label_per_pixel=True),
    ],
    peers=(
        *(ENABLE, AROUND_LOSS, AROUND_STEP, UNFUSED),
        *(ONEDNN, NATIVE, WINOGRAD, KEPT, BFLOAT16, EQUINOX, OUR_OPS),
        # The slowest come last, so that the close rivals' turns are near each other in time.
        *(AUTOCAST, PYTORCH, TORCH_COMPILE, TENSORFLOW, XLA, XLA_ONEDNN),
    ),
    footprint=True,
    notes=_notes,
    ours=ENABLE,
    charted=(ENABLE, WINOGRAD, XLA, PYTORCH),
)
