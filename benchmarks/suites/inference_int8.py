"""`freeze(dtype=int8)`, beside ONNX Runtime's int8 and our own float32.

Both engines calibrate a convolutional network on the same inputs. For a transformer both find the
scales at each call, which is what ONNX Runtime recommends.
"""

from dataclasses import replace

import numpy as np

from benchmarks.suite import Suite, Task
from benchmarks.suites._served import in_onnx
from benchmarks.suites._served.models import Inputs, Transformer
from benchmarks.suites._served.rows import (
    FREEZE,
    ONNX_RUNTIME,
    UNAFFECTED_SECONDS,
    Request,
    by_batch,
    requests,
)

# This catches a wrong model. `benchmarks.accuracy` measures the error, on real weights.
_ROUNDED = {"narrow": True, "narrow_tolerance": 0.15}
INT8 = replace(FREEZE, label="freeze, int8", builder="int8", **_ROUNDED)
THEIR_INT8 = replace(ONNX_RUNTIME, label="ONNX Runtime, int8", **_ROUNDED)
FLOAT32 = replace(FREEZE, name="float32", label="freeze, float32")


class Quantised(Request):
    def calibration(self) -> list[Inputs] | None:
        if isinstance(self.model, Transformer):
            return None
        return [self.model.inputs(1, seed=seed) for seed in range(1, 5)]

    def int8(self) -> list[Task]:
        calibration = self.calibration()
        detail = "calibrated" if calibration else "scales at each call"
        return self.jax_mkl(detail, dtype=np.int8, calibration=calibration)

    def onnxruntime(self) -> list[Task]:
        files, seven_bits = in_onnx.Files(self.model), not in_onnx.has_vnni()
        if calibration := self.calibration():
            return [self.in_onnxruntime(files.static_int8(calibration, seven_bits), "static")]
        return [self.in_onnxruntime(files.dynamic_int8(g, seven_bits), g) for g in self.graphs]


SUITE = Suite(
    "Inference in int8",
    requests(Quantised, 1, 16),
    peers=(INT8, THEIR_INT8, FLOAT32),
    tail=True,
    unaffected_seconds=UNAFFECTED_SECONDS,
    notes=lambda results: list(by_batch(results, INT8, THEIR_INT8, FLOAT32)),
    ours=INT8,
)
