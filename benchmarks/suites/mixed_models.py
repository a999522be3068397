"""Whole networks with attention, resizing or an LSTM: the loss and the gradients of one batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.suite import PYTORCH, XLA, Suite, Task
from benchmarks.suites import _one_line
from benchmarks.suites._mixed import common
from benchmarks.suites.models import TORCH_COMPILE
from benchmarks.tasks import jax_task, random_array

ENABLE = replace(_one_line.ENABLE, label="Flax, enable()", profiled=True)
Shape = tuple[int, ...]


def _integers(low: int, high: int, shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).integers(low, high, shape)


def _labelled_images(shape: Shape) -> list[np.ndarray]:
    return [random_array(shape), _integers(0, common.IMAGE_CLASSES, shape[:1])]


def _text(shape: Shape) -> list[np.ndarray]:
    tokens = _integers(0, common.VOCABULARY, (shape[0], shape[1] + 1))
    return [tokens[:, :-1], tokens[:, 1:]]


def _noisy_images(shape: Shape) -> list[np.ndarray]:
    steps = _integers(0, 1000, shape[:1]).astype(np.float32)
    return [random_array(shape), steps, random_array(shape, 1)]


def _labelled_pixels(shape: Shape) -> list[np.ndarray]:
    return [random_array(shape), _integers(0, common.PIXEL_CLASSES, shape[:-1])]


def _written_words(shape: Shape) -> list[np.ndarray]:
    return [random_array(shape), _integers(1, common.CHARACTERS, (shape[0], 10))]


@dataclass(frozen=True)
class Model(_one_line.StockRow):
    title: str
    network: str  # The name of its class, in each framework's file.
    shape: Shape
    batch: Callable[[Shape], Sequence[np.ndarray]]
    # Where rounding can flip a ReLU or a pooling winner, the gradients move with it.
    tolerance: float = 1e-3

    @property
    def name(self) -> str:
        return f"{self.title}, {'x'.join(map(str, self.shape))}"

    def xla(self) -> list[Task]:
        from benchmarks.suites._mixed import in_flax

        model, batch = getattr(in_flax, self.network)(), self.batch(self.shape)
        step, arguments = partial(in_flax.step, model), (*in_flax.variables(model, batch), *batch)
        shares = partial(_one_line.time_shares, step, *arguments)
        return [replace(jax_task(step, *arguments), export=in_flax.export, time_shares=shares)]

    def pytorch(self) -> list[Task]:
        layouts = (True, False) if len(self.shape) == 4 else (False,)
        return [self._in_pytorch(channels_last) for channels_last in layouts]

    def torch_compile(self) -> list[Task]:
        # It chooses the layouts inside its graphs itself. It leaves an LSTM out of them.
        task = self._in_pytorch(channels_last=len(self.shape) == 4, compiles=True)
        task.run()  # Compiles. That time is not reported, since PyTorch caches its work on disk.
        return [task]

    def _in_pytorch(self, channels_last: bool, compiles: bool = False) -> Task:
        import torch

        from benchmarks.suites._mixed import in_pytorch

        layout = torch.channels_last if channels_last else torch.contiguous_format
        model = in_pytorch.initialise(getattr(in_pytorch, self.network)()).to(memory_format=layout)
        forward = torch.compile(model, dynamic=False) if compiles else model
        parameters = list(model.parameters())
        batch = [
            tensor.movedim(-1, 1).clone(memory_format=layout) if tensor.ndim == 4 else tensor
            for tensor in map(torch.tensor, self.batch(self.shape))
        ]

        def step() -> Any:
            loss = forward(*batch)
            return loss.detach(), torch.autograd.grad(loss, parameters)

        def export(result: Any) -> list[np.ndarray]:
            return common.export(result[0].numpy(), in_pytorch.views(model, result[1]))

        return Task(step, export, "channels-last" if channels_last else "contiguous")


SUITE = Suite(
    "Training steps with attention, resizing or an LSTM: loss, gradients and running statistics",
    [
        Model("ViT-Ti/16", "ViT", (8, 224, 224, 3), _labelled_images),
        Model("GPT-2-style decoder", "Decoder", (2, 512), _text),
        Model("Diffusion U-Net", "UNet", (8, 32, 32, 3), _noisy_images),
        Model("DeepLabV3 on MobileNetV2", "DeepLab", (4, 320, 320, 3), _labelled_pixels, 5e-2),
        Model("Convolutional LSTM", "Recogniser", (16, 32, 128, 1), _written_words, 1e-2),
    ],
    peers=(ENABLE, PYTORCH, TORCH_COMPILE, XLA),
    footprint=True,
    notes=lambda results: list(_one_line.time_by_kind(results)),
    ours=ENABLE,
)
