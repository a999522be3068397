"""The pretrained models, each with its inputs and the outputs that `freeze` is compared with."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.accuracy import data, peer
from benchmarks.process import in_new_process
from benchmarks.suites._served import models
from benchmarks.suites._served.cache import cached, checksum
from benchmarks.suites._served.in_onnx import Files, has_vnni
from benchmarks.suites._served.models import Inputs, Model

Arrays = dict[str, np.ndarray]


def _download(checkpoint: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(checkpoint, name)


def _resnet50_layer(name: str) -> str:
    """The name that `networks.resnet50` gives to a layer of timm's."""
    if not (found := re.fullmatch(r"layer(\d)\.(\d)\.(.+)", name)):
        return {"conv1": "stem", "bn1": "stem_norm", "fc": "head"}[name]
    parts = {"downsample.0": "s", "downsample.1": "s_norm"}
    for number, letter in enumerate("abc", start=1):
        parts |= {f"conv{number}": letter, f"bn{number}": f"{letter}_norm"}
    return f"block{int(found[1]) - 1}{found[2]}{parts[found[3]]}"


def _resnet50_variables(arrays: Arrays) -> dict[str, dict[str, Arrays]]:
    variables: dict[str, dict[str, Arrays]] = {"params": {}, "batch_stats": {}}
    for key, array in arrays.items():
        layer, _, kind = key.rpartition(".")
        collection = "batch_stats" if kind.startswith("running_") else "params"
        if kind == "weight" and array.ndim > 1:
            kind, array = "kernel", np.moveaxis(array, (0, 1), (-1, -2))
        kind = {"weight": "scale"}.get(kind, kind.removeprefix("running_"))
        variables[collection].setdefault(_resnet50_layer(layer), {})[kind] = array
    return variables


@dataclass(frozen=True)
class Case:
    checkpoint: str
    model: Model
    normalisation: tuple[Sequence[float], Sequence[float]] | None = None  # None for sentences
    convert: Callable[[Arrays], Any] = dict

    @property
    def classifies(self) -> bool:
        return self.normalisation is not None

    @cached_property
    def calibration(self) -> list[Inputs]:
        return self._prepared(data.CALIBRATION_PHOTOGRAPHS, data.CALIBRATION_SENTENCES)

    @cached_property
    def inputs(self) -> list[Inputs]:
        return self._prepared(data.TEST_PHOTOGRAPHS, data.TEST_SENTENCES)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Stock JAX, closed over the weights."""
        return self.model.function(self._weights())

    def outputs(self, function: Callable[..., Any]) -> np.ndarray:
        return np.concatenate([function(*inputs) for inputs in self.inputs])

    @cached_property
    def stock_outputs(self) -> np.ndarray:
        def make(path: Path) -> None:
            apply, variables = self.model.in_jax(self._weights())
            np.save(path, self.outputs(partial(jax.jit(apply), jax.device_put(variables))))

        return np.load(cached(f"{self._stem}-jax-{jax.__version__}.npy", make))

    def onnxruntime_outputs(self, python: str) -> Arrays:
        def make(path: Path) -> None:
            files = Files(self.model, self._weights(), self._revision)
            arguments = files, self.calibration, self.inputs
            np.savez(path, **in_new_process(peer.onnxruntime_outputs, *arguments, python=python))

        # Its 8-bit weights are signed only where there is VNNI.
        name = f"{self._stem}-onnxruntime{'-vnni' * has_vnni()}.npz"
        with np.load(cached(name, make)) as archive:
            return dict(archive)

    @cached_property
    def _path(self) -> Path:
        return Path(_download(self.checkpoint, "model.safetensors"))

    @property
    def _revision(self) -> str:
        return self._path.parent.name[:8]

    @property
    def _stem(self) -> str:
        inputs = checksum(chain(*self.calibration, *self.inputs))
        return f"{self.model.stem}-{self._revision}-outputs-{inputs}"

    def _weights(self) -> Any:
        from safetensors.numpy import load_file

        # The others are counters and indices.
        return self.convert({k: a for k, a in load_file(self._path).items() if a.dtype.kind == "f"})

    def _prepared(self, photographs: Sequence[str], sentences: Sequence[str]) -> list[Inputs]:
        if self.normalisation:
            return data.images(photographs, *self.normalisation)
        return data.tokenised(sentences, _download(self.checkpoint, "tokenizer.json"))


_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CASES = {
    "resnet50": Case("timm/resnet50.a1_in1k", models.RESNET50, _IMAGENET, _resnet50_variables),
    "vit": Case("google/vit-base-patch16-224", models.VIT, ((0.5,) * 3, (0.5,) * 3)),
    "minilm": Case("sentence-transformers/all-MiniLM-L6-v2", models.MINILM),
}
