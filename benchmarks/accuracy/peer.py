"""What runs in the peers' interpreter."""

from collections.abc import Sequence

import numpy as np

from benchmarks.suites._served import engines, in_onnx
from benchmarks.suites._served.models import Inputs, Transformer, channels_first

FLOAT32 = "float32"


def onnxruntime_outputs(
    files: in_onnx.Files, calibration: Sequence[Inputs], inputs: Sequence[Inputs]
) -> dict[str, np.ndarray]:
    """By variant: float32, and the int8 that it recommends for the model, with both widths."""
    paths = {FLOAT32: files.float32()}
    for seven_bits in True, False:
        weights = f"{8 - seven_bits}-bit weights"
        if isinstance(files.model, Transformer):
            paths[f"int8, at each call, {weights}"] = files.dynamic_int8(in_onnx.PLAIN, seven_bits)
        else:
            paths[f"int8, calibrated, {weights}"] = files.static_int8(calibration, seven_bits)
    outputs, examples = {}, [channels_first(each) for each in inputs]
    for variant, path in paths.items():
        predict = engines.in_onnxruntime(path, files.model, examples[0])
        outputs[variant] = np.concatenate([predict(*each) for each in examples])
    return outputs
