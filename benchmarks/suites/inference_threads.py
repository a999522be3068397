"""Four Python threads that call one float32 model at once, each with a batch of 1.

A time is that of all their calls over the number of calls, so it is the inverse of the throughput.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.process import usable_cores
from benchmarks.suite import Suite, Task
from benchmarks.suites._served import in_onnx
from benchmarks.suites._served.engines import Predict
from benchmarks.suites._served.models import MINILM, VIT, Inputs
from benchmarks.suites._served.rows import (
    FREEZE,
    ONNX_RUNTIME,
    OPENVINO,
    UNAFFECTED_SECONDS,
    Request,
    requests,
)

CALLERS = 4


class Concurrent(Request):
    def task(self, predict: Predict, inputs: Inputs, detail: str) -> Task:
        # Enough that the callers overlap for nearly all of a run.
        repeats = {VIT: 1, MINILM: 8}.get(self.model, 3)
        predict(*inputs)  # OpenVINO can deadlock if several threads make its first call at once.
        pool = ThreadPoolExecutor(CALLERS)
        # Each has pixels or tokens of its own, so the check sees an answer that is another's.
        first, *others = inputs
        own = [(first * (index + 1) / CALLERS).astype(first.dtype) for index in range(CALLERS)]

        def caller(array: np.ndarray) -> np.ndarray:
            return [np.asarray(predict(array, *others)) for _ in range(repeats)][-1]

        return Task(lambda: list(pool.map(caller, own)), list, detail, calls=CALLERS * repeats)

    def onnxruntime(self) -> list[Task]:
        """A session's threads can serve every caller, or be as few as one caller's share."""
        files = in_onnx.Files(self.model)
        return [
            self.in_onnxruntime(files.float32(graph), f"{graph}, threads: {threads}", threads)
            for graph in self.graphs
            for threads in sorted({usable_cores(), max(1, usable_cores() // CALLERS)})
        ]

    def openvino(self) -> list[Task]:
        return super().openvino("LATENCY") + super().openvino("THROUGHPUT")


SUITE = Suite(
    "Inference in float32, with four threads calling at once",
    requests(Concurrent, 1),
    peers=(FREEZE, ONNX_RUNTIME, OPENVINO),
    unaffected_seconds=UNAFFECTED_SECONDS,
    ours=FREEZE,
)
