"""Open a model's file in ONNX Runtime or OpenVINO, for inputs of one shape."""

import sys
import threading
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.process import usable_cores
from benchmarks.suites._served.cache import cached
from benchmarks.suites._served.in_onnx import Files
from benchmarks.suites._served.models import Inputs, Model

# Or importing OpenVINO tries to report usage. A suite imports this module before any peer.
sys.modules["openvino_telemetry"] = None

# From `channels_first(inputs)` to the output. Several threads may call it at once.
Predict = Callable[..., np.ndarray]


def in_onnxruntime(path: Path, model: Model, inputs: Inputs, threads: int | None = None) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads or usable_cores()
    for axes, array in zip(model.free_axes.values(), inputs, strict=True):
        for axis, size in zip(axes, array.shape, strict=False):
            options.add_free_dimension_override_by_name(axis, size)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(model.free_axes, arrays, strict=True)))[0]


def openvino_file(model: Model) -> Path:
    """The export in OpenVINO's own format, which it opens sooner."""
    import openvino

    def make(folder: Path) -> None:
        folder.mkdir()
        converted = openvino.Core().read_model(Files(model).float32())
        openvino.save_model(converted, folder / "model.xml", compress_to_fp16=False)

    return cached(f"{model.stem}-openvino-{version('openvino')}", make) / "model.xml"


def in_openvino(path: Path, inputs: Inputs, hint: str = "LATENCY") -> Predict:
    import openvino

    core = openvino.Core()
    graph = core.read_model(path)
    graph.reshape({index: list(array.shape) for index, array in enumerate(inputs)})
    settings = {
        "PERFORMANCE_HINT": hint,
        # Left alone, it computes in bfloat16 where the processor has that.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": usable_cores(),
    }
    compiled, own = core.compile_model(graph, "CPU", settings), threading.local()

    def predict(*arrays: np.ndarray) -> np.ndarray:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(arrays, share_inputs=True)[0]

    return predict
