"""A model's ONNX files: exported from PyTorch, fused, and quantised by ONNX Runtime's own tools.

Each is made in a process of its own, so that the one which is timed holds none of their threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from benchmarks.process import cpuinfo, in_new_process
from benchmarks.suites._served.cache import cached, checksum
from benchmarks.suites._served.models import Inputs, Model, Transformer, ViT, channels_first

GRAPHS = PLAIN, FUSED, MULTI_HEAD = "plain", "Attention", "MultiHeadAttention"


def has_vnni() -> bool:
    return not {"avx_vnni", "avx512_vnni"}.isdisjoint(cpuinfo("flags").split())


@dataclass(frozen=True)
class Files:
    model: Model
    weights: Any = None  # the model's random ones, unless they are given
    origin: str = "random"  # tells the weights apart in the cache

    def float32(self, graph: str = PLAIN) -> Path:
        """`graph` is the op that the optimiser for transformers fuses attention into."""
        if graph == PLAIN:
            return self._cached(PLAIN, _export, self.model, self.weights)
        return self._cached(graph, _fuse, self.float32(), self.model, graph)

    def static_int8(self, calibration: Sequence[Inputs], seven_bits: bool) -> Path:
        name = f"static-{8 - seven_bits}-bits-{checksum(chain(*calibration))}"
        names = self.model.free_axes
        examples = [dict(zip(names, channels_first(each), strict=True)) for each in calibration]
        return self._cached(name, _quantise_statically, self.float32(), examples, seven_bits)

    def dynamic_int8(self, graph: str, seven_bits: bool) -> Path:
        name = f"{graph}-dynamic-{8 - seven_bits}-bits"
        return self._cached(name, _quantise_dynamically, self.float32(graph), seven_bits)

    def _cached(self, kind: str, make: Callable[..., None], *arguments: Any) -> Path:
        name = f"{self.model.stem}-{self.origin}-{kind}-{version('onnxruntime')}.onnx"
        return cached(name, lambda path: in_new_process(make, path, *arguments))


def _export(path: Path, model: Model, weights: Any) -> None:
    import torch

    module = model.in_pytorch(model.random_weights() if weights is None else weights).eval()
    torch.onnx.export(
        module,
        tuple(map(torch.from_numpy, channels_first(model.inputs(1)))),
        path,
        input_names=list(model.free_axes),
        dynamic_axes={name: dict(enumerate(axes)) for name, axes in model.free_axes.items()},
        opset_version=17,
        dynamo=False,  # The optimiser for transformers knows this exporter's spelling.
    )


def _fuse(path: Path, source: Path, model: Transformer, graph: str) -> None:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    kind = "vit" if isinstance(model, ViT) else "bert"
    options = FusionOptions(kind)
    options.use_multi_head_attention = graph == MULTI_HEAD
    optimised = optimize_model(str(source), kind, model.heads, model.width, options)
    fused = optimised.get_fused_operator_statistics()
    if fused[graph] != model.depth:
        raise RuntimeError(f"{model.title} has {model.depth} blocks, but the fusions are {fused}")
    optimised.save_model_to_file(str(path))


def _weight_options(seven_bits: bool) -> dict[str, Any]:
    """Without VNNI, the fast product of unsigned by signed bytes saturates on 8-bit weights.

    ONNX Runtime then offers 7 bits at that speed, or 8 unsigned bits at a lower one.
    """
    from onnxruntime.quantization import QuantType

    signed = seven_bits or has_vnni()
    weight_type = QuantType.QInt8 if signed else QuantType.QUInt8
    return {"per_channel": True, "reduce_range": seven_bits, "weight_type": weight_type}


def _quantise_statically(
    path: Path, source: Path, examples: Sequence[dict[str, Any]], seven_bits: bool
) -> None:
    from onnxruntime import quantization

    remaining = iter(examples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(remaining, None)

    prepared = path.with_suffix(".prepared.onnx")
    quantization.quant_pre_process(source, prepared)
    quantization.quantize_static(
        prepared,
        path,
        Reader(),
        quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        **_weight_options(seven_bits),
    )


def _quantise_dynamically(path: Path, source: Path, seven_bits: bool) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        source,
        path,
        # Its default adds tables of embeddings, which costs accuracy, and convolutions, which
        # costs time.
        op_types_to_quantize=["MatMul", "Attention"],
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
        **_weight_options(seven_bits),
    )
