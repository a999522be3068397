"""ResNet-18 as it is served: float32, batch norms folded in, and weights prepared beforehand."""

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import tasks
from benchmarks.suite import JAX_MKL, PYTORCH, XLA, Peer, Suite, Task

ONNX_RUNTIME = Peer("onnxruntime", "ONNX Runtime", "onnxruntime", "onnxruntime", optional=True)
STAGES = (64, 64, 128, 256, 512)


def random_layers() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each layer's channels-last weights and bias."""
    shapes = {"stem": (7, 7, 3, 64), "head": (512, 1000)}
    for stage, (inputs, outputs) in enumerate(itertools.pairwise(STAGES)):
        shapes |= {f"{stage}{part}": (3, 3, outputs, outputs) for part in "abcd"}
        shapes[f"{stage}a"] = (3, 3, inputs, outputs)
        if stage:
            shapes[f"{stage}skip"] = (1, 1, inputs, outputs)
    return {
        name: (
            tasks.random_array(shape, seed) * math.sqrt(3 / math.prod(shape[:-1])),
            tasks.random_array(shape[-1:], seed) / 10,
        )
        for seed, (name, shape) in enumerate(shapes.items())
    }


def features(x: Any, conv: Callable[..., Any], pool: Callable[[Any], Any]) -> Any:
    """All but the head. `conv(name, x, stride, residual, relu)` pads by half its window."""
    x = pool(conv("stem", x, 2, None, True))
    for stage in range(4):
        skip = conv(f"{stage}skip", x, 2, None, False) if stage else x
        x = conv(f"{stage}b", conv(f"{stage}a", x, 2 if stage else 1, None, True), 1, skip, True)
        x = conv(f"{stage}d", conv(f"{stage}c", x, 1, None, True), 1, x, True)
    return x


def channels_first_layers() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {
        name: (np.ascontiguousarray(np.moveaxis(w, (-1, -2), (0, 1))), bias)
        for name, (w, bias) in random_layers().items()
    }


@dataclass(frozen=True)
class ResNet18:
    batch: int
    tolerance: float = 1e-4

    @property
    def name(self) -> str:
        return f"ResNet-18, {self.batch}x224x224x3"

    def images(self) -> np.ndarray:
        return tasks.random_array((self.batch, 224, 224, 3))

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        def predict(layers: Any, images: Any) -> Any:
            def conv(name: str, x: Any, stride: int, residual: Any, relu: bool) -> Any:
                w, bias = layers[name]
                window = {"strides": stride, "padding": w.shape[0] // 2}
                activation = "relu" if relu else None
                return jax_mkl.conv(x, w, bias, residual=residual, activation=activation, **window)

            x = features(images, conv, lambda x: jax_mkl.max_pool(x, 3, 2, 1))
            return jax_mkl.dense(jax_mkl.adaptive_avg_pool(x, 1)[:, 0, 0], *layers["head"])

        layers = {
            name: (jax_mkl.pack_weights(w, (self.batch, *w.shape[:-1])), bias)
            for name, (w, bias) in random_layers().items()
        }
        return [tasks.jax_task(predict, layers, self.images())]

    def xla(self) -> list[Task]:
        from jax import lax, nn

        def pool(x: Any) -> Any:
            padding = ((0, 0), (1, 1), (1, 1), (0, 0))
            return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

        def predict(layers: Any, images: Any) -> Any:
            def conv(name: str, x: Any, stride: int, residual: Any, relu: bool) -> Any:
                w, bias = layers[name]
                padding, layouts = [(w.shape[0] // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
                y = lax.conv_general_dilated(x, w, (stride,) * 2, padding, None, None, layouts)
                y = y + bias if residual is None else y + bias + residual
                return nn.relu(y) if relu else y

            w, bias = layers["head"]
            return features(images, conv, pool).mean((1, 2)) @ w + bias

        return [tasks.jax_task(predict, random_layers(), self.images())]

    def pytorch(self) -> list[Task]:
        import torch
        from torch.nn import functional

        class Model(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                for name, (w, bias) in channels_first_layers().items():
                    self.register_buffer(f"w_{name}", torch.tensor(w))
                    self.register_buffer(f"b_{name}", torch.tensor(bias))

            def conv(self, name: str, x: Any, stride: int, residual: Any, relu: bool) -> Any:
                w, bias = self.get_buffer(f"w_{name}"), self.get_buffer(f"b_{name}")
                y = functional.conv2d(x, w, bias, stride, int(w.shape[-1]) // 2)
                y = y if residual is None else y.add_(residual)
                return y.relu_() if relu else y

            def forward(self, x: Any) -> Any:
                x = features(x, self.conv, lambda x: functional.max_pool2d(x, 3, 2, 1))
                x = functional.adaptive_avg_pool2d(x, 1).flatten(1)
                return functional.linear(x, self.w_head, self.b_head)

        def task(model: Any, images: Any, detail: str) -> Task:
            run = torch.no_grad()(lambda: model(images))
            return Task(run, lambda logits: [logits.numpy()], detail)

        last = torch.tensor(self.images()).movedim(-1, 1)
        first = last.contiguous()
        with warnings.catch_warnings(action="ignore"):
            # This packs the weights for oneDNN and keeps activations in its layout.
            frozen = torch.jit.optimize_for_inference(torch.jit.trace(Model().eval(), first))
        return [
            task(Model().to(memory_format=torch.channels_last), last, "channels-last"),
            task(frozen, first, "optimize_for_inference"),
        ]

    def onnxruntime(self) -> list[Task]:
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        layers, nodes = channels_first_layers(), []

        def node(op: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(op, inputs, [f"y{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def conv(name: str, x: str, stride: int, residual: str | None, relu: bool) -> str:
            pads = [layers[name][0].shape[-1] // 2] * 4
            y = node("Conv", x, f"w_{name}", f"b_{name}", strides=[stride] * 2, pads=pads)
            y = y if residual is None else node("Add", y, residual)
            return node("Relu", y) if relu else y

        window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
        x = features("images", conv, lambda x: node("MaxPool", x, **window))
        x = node("Flatten", node("GlobalAveragePool", x))
        logits = node("Gemm", x, "w_head", "b_head", transB=1)
        images = np.ascontiguousarray(np.moveaxis(self.images(), -1, 1))
        graph = helper.make_graph(
            nodes,
            "resnet18",
            [helper.make_tensor_value_info("images", TensorProto.FLOAT, images.shape)],
            [helper.make_tensor_value_info(logits, TensorProto.FLOAT, (self.batch, 1000))],
            [
                numpy_helper.from_array(array, f"{kind}_{name}")
                for name, arrays in layers.items()
                for kind, array in zip("wb", arrays, strict=True)
            ],
        )
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        return [Task(lambda: session.run(None, {"images": images}), list, "all optimisations")]


SUITE = Suite(
    "Inference in float32, with packed weights",
    [ResNet18(1), ResNet18(16)],
    peers=(JAX_MKL, XLA, ONNX_RUNTIME, PYTORCH),
)
