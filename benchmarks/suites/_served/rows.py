"""One request to a served model, in each engine. All take NumPy arrays and give one back."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import speedups
from benchmarks.suite import JAX_MKL, Peer, Results, Task
from benchmarks.suites._served import engines, in_onnx
from benchmarks.suites._served.engines import Predict
from benchmarks.suites._served.models import (
    MINILM,
    MOBILENET,
    RESNET18,
    RESNET50,
    VIT,
    Inputs,
    Model,
    Transformer,
    channels_first,
)

FREEZE = replace(JAX_MKL, label="freeze")
ONNX_RUNTIME = Peer("onnxruntime", "ONNX Runtime", "onnxruntime", "onnxruntime", optional=True)
OPENVINO = Peer("openvino", "OpenVINO", "openvino", "openvino", optional=True)
UNAFFECTED_SECONDS = 0.75


@dataclass(frozen=True)
class Request:
    model: Model
    batch: int
    length: int | None = None  # in tokens
    tolerance: float = 1e-4

    @property
    def name(self) -> str:
        size = f"{self.length} tokens" if self.length else "224x224x3"
        return f"{self.model.title}, {self.batch}x{size}"

    def inputs(self, seed: int = 0) -> Inputs:
        return self.model.inputs(self.batch, self.length, seed)

    def task(self, predict: Predict, inputs: Inputs, detail: str) -> Task:
        return Task(lambda: np.asarray(predict(*inputs)), lambda output: [output], detail)

    def jax_mkl(self, detail: str = "float32", **options: Any) -> list[Task]:
        import jax_mkl

        function, inputs = self.model.function(), self.inputs()
        start = time.perf_counter()
        frozen = jax_mkl.freeze(function, *inputs, **options)
        frozen(*inputs).block_until_ready()
        seconds = time.perf_counter() - start
        return [replace(self.task(frozen, inputs, detail), compile_seconds=seconds)]

    def xla(self) -> list[Task]:
        import jax

        apply, variables = self.model.in_jax(self.model.random_weights())
        return [self.task(partial(jax.jit(apply), jax.device_put(variables)), self.inputs(), "XLA")]

    @property
    def graphs(self) -> tuple[str, ...]:
        return in_onnx.GRAPHS if isinstance(self.model, Transformer) else (in_onnx.PLAIN,)

    def onnxruntime(self) -> list[Task]:
        files = in_onnx.Files(self.model)
        return [self.in_onnxruntime(files.float32(graph), graph) for graph in self.graphs]

    def in_onnxruntime(self, path: Path, detail: str, threads: int | None = None) -> Task:
        inputs = channels_first(self.inputs())
        return self.task(engines.in_onnxruntime(path, self.model, inputs, threads), inputs, detail)

    def openvino(self, hint: str = "LATENCY") -> list[Task]:
        inputs = channels_first(self.inputs())
        predict = engines.in_openvino(engines.openvino_file(self.model), inputs, hint)
        return [self.task(predict, inputs, hint.lower())]

    def pytorch(self) -> list[Task]:
        import torch

        module = self.model.in_pytorch(self.model.random_weights()).eval()
        first = tuple(map(torch.tensor, channels_first(self.inputs())))
        last = tuple(torch.tensor(x).movedim(-1, 1) for x in self.inputs())
        with warnings.catch_warnings(action="ignore"):
            # This packs the weights for oneDNN and keeps activations in its layout.
            optimised = torch.jit.optimize_for_inference(torch.jit.trace(module, first))
        return [
            self.task(torch.no_grad()(module), last, "eager"),
            self.task(torch.no_grad()(optimised), first, "optimize_for_inference"),
        ]


def requests(kind: type[Request], *batches: int) -> list[Request]:
    images = [(model, None) for model in (RESNET18, RESNET50, MOBILENET, VIT)]
    sizes = [*images, (MINILM, 16), (MINILM, 128)]
    return [kind(model, batch, length) for batch in batches for model, length in sizes]


def by_batch(results: Results, ours: Peer, *peers: Peer) -> Iterator[str]:
    for batch in 1, 16:
        rows = {row: by_peer for row, by_peer in results.items() if f", {batch}x" in row}
        ratios = speedups(rows, ours)
        for peer in peers:
            if ratio := ratios.get(peer.name):
                yield (
                    f"Batch {batch}, {peer.label}: {ratio.geometric_mean:.2f}x on average; "
                    f"the worst row is {ratio.worst_row}, at {ratio.worst:.2f}x."
                )
