"""The models in PyTorch, from which the other engines get them.

Attention is spelled as ONNX Runtime's optimiser for transformers expects to find it.
"""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.suites._models import in_pytorch


class Layers(in_pytorch.PyTorch):
    """With the head that exports as the usual global pool and product."""

    def mean(self, x):
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)

    def dense(self, name, x, outputs, activation=None):
        return functional.linear(x, *self._linear(name))


class Convolutional(nn.Module):
    def __init__(self, network, weights, statistics):
        super().__init__()

        def parameters(arrays):
            layers = in_pytorch.tensors(arrays).items()
            return nn.ModuleDict({name: nn.ParameterDict(layer) for name, layer in layers})

        self.network = network
        self.weights, self.statistics = parameters(weights), parameters(statistics)
        self.requires_grad_(False)

    def forward(self, images):
        return self.network(Layers(self.weights, self.statistics, training=False), images)


class Transformer(nn.Module):
    def __init__(self, weights, depth, heads):
        super().__init__()
        self.depth, self.heads = depth, heads
        for name, array in weights.items():
            self.register_buffer(name.replace(".", "_"), torch.tensor(array))

    def array(self, name):
        return getattr(self, name.replace(".", "_"))

    def layer(self, name):
        return self.array(f"{name}.weight"), self.array(f"{name}.bias")

    def dense(self, name, x):
        return functional.linear(x, *self.layer(name))

    def norm(self, name, x):
        scale, bias = self.layer(name)
        return functional.layer_norm(x, [len(scale)], scale, bias, 1e-12)

    def attention(self, name, x, bias=None):
        width = len(self.array(f"{name}.query.bias"))
        size = width // self.heads
        query, key, value = (
            y.view(*y.shape[:-1], self.heads, size).permute(0, 2, 1, 3)
            for y in (self.dense(f"{name}.{part}", x) for part in ("query", "key", "value"))
        )
        scores = query @ key.transpose(-1, -2) / size**0.5
        y = (scores if bias is None else scores + bias).softmax(-1) @ value
        y = y.permute(0, 2, 1, 3)
        return y.reshape(*y.shape[:-2], width)

    def mlp(self, name, x):
        y = functional.gelu(self.dense(f"{name}.intermediate.dense", x))
        return self.dense(f"{name}.output.dense", y)


class ViT(Transformer):
    def forward(self, images):
        x = functional.conv2d(images, *self.layer("vit.embeddings.patch_embeddings.projection"), 16)
        token = self.array("vit.embeddings.cls_token").expand(images.shape[0], -1, -1)
        x = torch.cat([token, x.flatten(2).transpose(1, 2)], 1)
        x = x + self.array("vit.embeddings.position_embeddings")
        for name in (f"vit.encoder.layer.{index}" for index in range(self.depth)):
            y = self.norm(f"{name}.layernorm_before", x)
            y = self.attention(f"{name}.attention.attention", y)
            x = self.dense(f"{name}.attention.output.dense", y) + x
            x = self.mlp(name, self.norm(f"{name}.layernorm_after", x)) + x
        return self.dense("classifier", self.norm("vit.layernorm", x[:, 0]))


class SentenceEncoder(Transformer):
    def forward(self, tokens, mask):
        def embed(name, indices):
            return functional.embedding(indices, self.array(f"embeddings.{name}_embeddings.weight"))

        x = embed("word", tokens) + embed("token_type", torch.zeros_like(tokens))
        x = x + embed("position", torch.arange(tokens.shape[1])[None])
        x = self.norm("embeddings.LayerNorm", x)
        bias = (1.0 - mask[:, None, None, :].float()) * -10000.0
        for name in (f"encoder.layer.{index}" for index in range(self.depth)):
            y = self.attention(f"{name}.attention.self", x, bias)
            y = self.dense(f"{name}.attention.output.dense", y)
            x = self.norm(f"{name}.attention.output.LayerNorm", y + x)
            x = self.norm(f"{name}.output.LayerNorm", self.mlp(name, x) + x)
        weights = mask[..., None].float()
        return functional.normalize((x * weights).sum(1) / weights.sum(1))
