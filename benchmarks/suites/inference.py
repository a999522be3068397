"""Stock models under `freeze` in float32, beside the engines that people convert them to.

`_served/models.py` has the models, and says how to get one as a JAX function.
"""

from benchmarks.suite import PYTORCH, XLA, Suite
from benchmarks.suites._served.rows import (
    FREEZE,
    ONNX_RUNTIME,
    OPENVINO,
    UNAFFECTED_SECONDS,
    Request,
    by_batch,
    requests,
)

SUITE = Suite(
    "Inference in float32",
    requests(Request, 1, 16),
    peers=(FREEZE, ONNX_RUNTIME, OPENVINO, XLA, PYTORCH),
    tail=True,
    unaffected_seconds=UNAFFECTED_SECONDS,
    notes=lambda results: list(by_batch(results, FREEZE, ONNX_RUNTIME, OPENVINO)),
    ours=FREEZE,
)
