"""Each model's weights and inputs, which are the same in every process, and its code.

To get one as a stock JAX function that closes over its weights:

    from benchmarks.suites._served.models import MINILM, RESNET50

    predict, (images,) = RESNET50.function(), RESNET50.inputs(batch=1)
    embed, (tokens, mask) = MINILM.function(), MINILM.inputs(batch=16, length=128)
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from benchmarks.suites._models import networks
from benchmarks.suites._models.layers import Initialiser, Network
from benchmarks.tasks import random_array

Inputs = tuple[np.ndarray, ...]
Shapes = dict[str, tuple[int, ...]]
IMAGE = (224, 224, 3)


@dataclass(frozen=True)
class Model(ABC):
    title: str

    # The names of each input's free axes.
    free_axes: ClassVar[dict[str, tuple[str, ...]]] = {"images": ("batch",)}

    @property
    def stem(self) -> str:
        """For the names of files."""
        return self.title.lower().replace("/", "-")

    @abstractmethod
    def random_weights(self) -> Any: ...

    @abstractmethod
    def in_jax(self, weights: Any) -> tuple[Callable[..., Any], Any]:
        """`apply(variables, *inputs)`, and the weights as its variables."""

    @abstractmethod
    def in_pytorch(self, weights: Any) -> Any:
        """A module that takes `channels_first(inputs)`."""

    def inputs(self, batch: int, length: int | None = None, seed: int = 0) -> Inputs:
        return (random_array((batch, *IMAGE), seed),)

    def function(self, weights: Any = None) -> Callable[..., Any]:
        """Closes over the weights, which are random unless they are given."""
        import jax

        apply, variables = self.in_jax(self.random_weights() if weights is None else weights)
        return partial(apply, jax.device_put(variables))


def channels_first(inputs: Inputs) -> Inputs:
    """Images in the peers' own layout. Tokens, which have two axes, stay as they are."""
    return tuple(np.ascontiguousarray(np.moveaxis(x, -1, 1)) for x in inputs)


@dataclass(frozen=True)
class Convolutional(Model):
    """Its weights are Flax's variables."""

    network: Network

    def random_weights(self) -> Any:
        initial = Initialiser(self.network, (1, *IMAGE))
        for seed, (name, running) in enumerate(initial.statistics.items()):
            noise = random_array((2, len(running["mean"])), seed) / 10
            # A block's last norm is damped, as training leaves it. Or each residual would double
            # the variance, and the rounding of int8 would grow from block to block.
            variance = 4 if name.endswith("c_norm") else 1
            running.update(mean=noise[0], var=variance + noise[1])
        return {"params": initial.weights, "batch_stats": initial.statistics}

    def in_jax(self, weights: Any) -> tuple[Callable[..., Any], Any]:
        from benchmarks.suites._models import in_flax

        return in_flax.Model(self.network, dtype=None, training=False).apply, weights

    def in_pytorch(self, weights: Any) -> Any:
        from benchmarks.suites._served import in_pytorch

        return in_pytorch.Convolutional(self.network, weights["params"], weights["batch_stats"])


@dataclass(frozen=True)
class Transformer(Model):
    """Its weights have the names and shapes that Hugging Face's checkpoints give them."""

    depth: int
    width: int
    heads: int

    @abstractmethod
    def shapes(self) -> Shapes: ...

    def random_weights(self) -> dict[str, np.ndarray]:
        def initial(name: str, shape: tuple[int, ...]) -> np.ndarray:
            values = random_array(shape, zlib.crc32(name.encode()))
            if len(shape) == 1:
                return values / 10 + name.endswith("weight")
            values *= (3 / np.prod(shape[1:])) ** 0.5
            return values

        return {name: initial(name, shape) for name, shape in self.shapes().items()}

    def _blocks(self, prefix: str, attention: str, norms: tuple[str, str]) -> Shapes:
        width = self.width
        block = {
            **{f"{attention}.{part}": (width, width) for part in ("query", "key", "value")},
            "attention.output.dense": (width, width),
            "intermediate.dense": (4 * width, width),
            "output.dense": (width, 4 * width),
            **dict.fromkeys(norms, (width,)),
        }
        return {f"{prefix}.{i}.{name}": block[name] for i in range(self.depth) for name in block}


def _with_biases(layers: Shapes) -> Shapes:
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}


class ViT(Transformer):
    def shapes(self) -> Shapes:
        norms = "layernorm_before", "layernorm_after"
        layers = self._blocks("vit.encoder.layer", "attention.attention", norms) | {
            "vit.embeddings.patch_embeddings.projection": (self.width, 3, 16, 16),
            "vit.layernorm": (self.width,),
            "classifier": (1000, self.width),
        }
        return _with_biases(layers) | {
            "vit.embeddings.cls_token": (1, 1, self.width),
            "vit.embeddings.position_embeddings": (1, 197, self.width),
        }

    def in_jax(self, weights: Any) -> tuple[Callable[..., Any], Any]:
        from flax.traverse_util import unflatten_dict

        from examples.transformer_models import classify

        arrays = {name: array.T if array.ndim == 2 else array for name, array in weights.items()}
        return partial(classify, heads=self.heads), unflatten_dict(arrays, sep=".")

    def in_pytorch(self, weights: Any) -> Any:
        from benchmarks.suites._served import in_pytorch

        return in_pytorch.ViT(weights, self.depth, self.heads)


class SentenceEncoder(Transformer):
    """BERT, then the mean over the tokens that are not padding, scaled to a length of 1."""

    free_axes: ClassVar = dict.fromkeys(("tokens", "mask"), ("batch", "length"))
    VOCABULARY = 30522

    def shapes(self) -> Shapes:
        norms = "attention.output.LayerNorm", "output.LayerNorm"
        layers = self._blocks("encoder.layer", "attention.self", norms)
        tables = {"word": self.VOCABULARY, "position": 512, "token_type": 2}
        return _with_biases(layers | {"embeddings.LayerNorm": (self.width,)}) | {
            f"embeddings.{name}_embeddings.weight": (rows, self.width)
            for name, rows in tables.items()
        }

    def inputs(self, batch: int, length: int | None = None, seed: int = 0) -> Inputs:
        """No token is padding, but no engine can know that before the call."""
        shape = batch, length or 128
        tokens = np.random.default_rng(seed).integers(self.VOCABULARY, size=shape, dtype=np.int32)
        return tokens, np.ones(shape, np.int32)

    def in_jax(self, weights: Any) -> tuple[Callable[..., Any], Any]:
        from benchmarks.suites._served import in_flax

        model = in_flax.SentenceEncoder(self.depth, self.width, self.heads, self.VOCABULARY)
        return model.apply, in_flax.variables(weights, self.depth, self.heads)

    def in_pytorch(self, weights: Any) -> Any:
        from benchmarks.suites._served import in_pytorch

        return in_pytorch.SentenceEncoder(weights, self.depth, self.heads)


RESNET18 = Convolutional("ResNet-18", networks.resnet18)
RESNET50 = Convolutional("ResNet-50", networks.resnet50)
MOBILENET = Convolutional("MobileNetV2", networks.mobilenet_v2)
VIT = ViT("ViT-B/16", depth=12, width=768, heads=12)
MINILM = SentenceEncoder("MiniLM-L6", depth=6, width=384, heads=12)
