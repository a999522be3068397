"""Open a model's file in ONNX Runtime or OpenVINO, for inputs of one shape."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suites._served.models import Inputs, Model

Answer = Callable[[], np.ndarray]


def cores() -> int:
    """Those that this process may run on, which is how many threads jax_mkl and XLA use."""
    return len(os.sched_getaffinity(0))


def onnxruntime_session(path: Path, model: Model, inputs: Inputs, threads: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads or cores()
    for axes, array in zip(model.free_axes.values(), inputs, strict=True):
        for axis, size in zip(axes, array.shape, strict=False):
            options.add_free_dimension_override_by_name(axis, size)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
