"""From a saved float32 model to its first answer, and what it costs to freeze one.

Each time is taken in a new process, after its imports, with the file in the system's cache.
"""

import importlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import in_new_process, memory_bytes, reset_peak_memory
from benchmarks.suite import SCRATCH_VARIABLE, Results, Suite, Task
from benchmarks.suites._served import engines, in_onnx
from benchmarks.suites._served.engines import Predict
from benchmarks.suites._served.models import MINILM, RESNET50, VIT, Inputs, Model, channels_first
from benchmarks.suites._served.rows import FREEZE, ONNX_RUNTIME, OPENVINO, Request


def _first_answer(
    module: str, open_model: Callable[..., Predict], arguments: tuple[Any, ...], inputs: Inputs
) -> tuple[float, np.ndarray]:
    importlib.import_module(module)
    start = time.perf_counter()
    output = np.asarray(open_model(*arguments)(*inputs))
    return time.perf_counter() - start, output


def _load(path: Path) -> Predict:
    import jax_mkl

    return jax_mkl.load(path)


def _own_bytes() -> float:
    """What the process holds besides files, or NaN where the system does not tell."""
    return math.nan if reset_peak_memory() is None else memory_bytes("RssAnon")


def _freeze_and_save(model: Model, inputs: Inputs, path: Path) -> dict[str, float]:
    import flax.linen  # noqa: F401 (so that its memory is not taken for the model's)
    import jax

    import jax_mkl

    def array_bytes() -> int:
        return sum(array.nbytes for array in jax.live_arrays())

    jax.devices()
    before = _own_bytes()
    function = model.function()
    figures = {"weights": array_bytes()}
    start = time.perf_counter()
    frozen = jax_mkl.freeze(function, *inputs)
    figures["freeze"] = time.perf_counter() - start
    frozen(*inputs).block_until_ready()
    figures["answered"] = time.perf_counter() - start
    del function
    grown = _own_bytes() - before
    figures |= {"arrays": array_bytes(), "resident": grown}
    frozen.save(path)
    return figures | {"file": path.stat().st_size}


def _task(*arguments: Any, **fields: Any) -> Task:
    return Task(
        lambda: in_new_process(_first_answer, *arguments),
        lambda result: [result[1]],
        elapsed=itemgetter(0),
        **fields,
    )


class Start(Request):
    def jax_mkl(self) -> list[Task]:
        path = Path(tempfile.mkdtemp(dir=os.environ[SCRATCH_VARIABLE]), "frozen")
        figures = in_new_process(_freeze_and_save, self.model, self.inputs(), path)
        return [_task("jax_mkl", _load, (path,), self.inputs(), detail="load", figures=figures)]

    def onnxruntime(self) -> list[Task]:
        inputs = channels_first(self.inputs())
        # With the fusions already in the file, a session has less to do.
        arguments = in_onnx.Files(self.model).float32(self.graphs[-1]), self.model, inputs
        return [_task("onnxruntime", engines.in_onnxruntime, arguments, inputs)]

    def openvino(self) -> list[Task]:
        inputs = channels_first(self.inputs())
        arguments = engines.openvino_file(self.model), inputs
        return [_task("openvino", engines.in_openvino, arguments, inputs)]


def _cost_of_freezing(results: Results) -> Iterator[str]:
    for row, by_peer in results.items():
        if FREEZE.name in by_peer and (figures := by_peer[FREEZE.name].figures):
            weights, arrays, resident, file = (
                f"{figures[name] / 1e6:.0f} MB"
                for name in ("weights", "arrays", "resident", "file")
            )
            yield (
                f"{row}: freeze takes {figures['freeze']:.1f} s, and {figures['answered']:.1f} s "
                f"with its first answer. The weights are {weights}. Once the model is dropped, JAX "
                f"holds {arrays} of arrays, and the process has grown by {resident}. The file is "
                f"{file}."
            )


SUITE = Suite(
    "From a saved model to its first answer",
    [Start(RESNET50, 1), Start(VIT, 1), Start(MINILM, 1, 128)],
    peers=(FREEZE, ONNX_RUNTIME, OPENVINO),
    unaffected_seconds=0,  # Every call is a first one.
    notes=lambda results: list(_cost_of_freezing(results)),
    ours=FREEZE,
)
