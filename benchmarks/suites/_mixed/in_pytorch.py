"""The networks in stock PyTorch, with its fused attention and LSTM. Each gives a batch's loss."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.suites._mixed import common


class Attention(nn.Module):
    def __init__(self, width, heads, causal=False):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1)
        by_head = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        y = functional.scaled_dot_product_attention(*by_head, is_causal=self.causal)
        return self.out(y.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self, width, heads, gelu, causal=False):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, heads, causal)
        self.norm2, self.gelu = nn.LayerNorm(width), nn.GELU(gelu)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.gelu(self.up(self.norm2(x))))


class ViT(nn.Module):
    def __init__(self, depth=12, width=192, tokens=197):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(tokens, width))
        self.blocks = nn.Sequential(*(TransformerBlock(width, 3, "none") for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, common.IMAGE_CLASSES)

    def forward(self, images, labels):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return functional.cross_entropy(self.head(self.norm(self.blocks(x))[:, 0]), labels)


class Decoder(nn.Module):
    def __init__(self, depth=4, width=384, length=512):
        super().__init__()
        self.words = nn.Embedding(common.VOCABULARY, width)
        self.positions = nn.Embedding(length, width)
        blocks = (TransformerBlock(width, 6, "tanh", causal=True) for _ in range(depth))
        self.blocks, self.norm = nn.Sequential(*blocks), nn.LayerNorm(width)

    def forward(self, tokens, following):
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        logits = functional.linear(self.norm(self.blocks(x)), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


def conv3x3(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


class UNetBlock(nn.Module):
    def __init__(self, inputs, width, attends):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, inputs), conv3x3(inputs, width)
        self.time = nn.Linear(4 * common.UNET_WIDTHS[0], width)
        self.norm2, self.conv2 = nn.GroupNorm(32, width), conv3x3(width, width)
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)
        self.attends = attends
        if attends:
            self.norm3, self.attention = nn.GroupNorm(32, width), Attention(width, 4)

    def forward(self, x, time):
        y = self.conv1(functional.silu(self.norm1(x)))
        y = y + self.time(functional.silu(time))[:, :, None, None]
        x = self.skip(x) + self.conv2(functional.silu(self.norm2(y)))
        if self.attends:
            tokens = self.norm3(x).flatten(2).transpose(1, 2)
            x = x + self.attention(tokens).transpose(1, 2).unflatten(2, x.shape[2:])
        return x


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        widths = common.UNET_WIDTHS
        first, last = widths[0], widths[-1]
        self.register_buffer("frequencies", torch.from_numpy(common.frequencies(first // 2)))
        self.time1, self.time2 = nn.Linear(first, 4 * first), nn.Linear(4 * first, 4 * first)
        self.stem, self.middle = conv3x3(3, first), UNetBlock(last, last, True)
        self.shrink = nn.ModuleList(conv3x3(width, width, 2) for width in widths[:-1])
        self.grow = nn.ModuleList(conv3x3(width, width) for width in widths[1:])
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level, width in enumerate(widths):
            above, below = (first, *widths)[level], (*widths, last)[level + 1]
            self.down.append(UNetBlock(above, width, level > 0))
            self.up.append(UNetBlock(below + width, width, level > 0))
        self.norm, self.head = nn.GroupNorm(32, first), conv3x3(first, 3)

    def forward(self, images, steps, noise):
        angles = steps[:, None] * self.frequencies
        time = torch.cat([angles.sin(), angles.cos()], -1)
        time = self.time2(functional.silu(self.time1(time)))
        x, skipped = self.stem(images), []
        for level, block in enumerate(self.down):
            x = block(self.shrink[level - 1](x) if level else x, time)
            skipped.append(x)
        x = self.middle(x, time)
        for level, block in reversed(list(enumerate(self.up))):
            x = block(torch.cat([x, skipped.pop()], 1), time)
            if level:
                x = self.grow[level - 1](functional.interpolate(x, scale_factor=2))
        return functional.mse_loss(self.head(functional.silu(self.norm(x))), noise)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs, width, size=1, stride=1, dilation=1, groups=1, clamp=nn.ReLU):
        super().__init__()
        padding = size // 2 * dilation
        self.conv = nn.Conv2d(inputs, width, size, stride, padding, dilation, groups, bias=False)
        self.norm, self.clamp = nn.BatchNorm2d(width), clamp(inplace=True)


class InvertedResidual(nn.Module):
    def __init__(self, inputs, expansion, width, stride, dilation):
        super().__init__()
        wide = inputs * expansion
        self.expand = ConvNorm(inputs, wide, clamp=nn.ReLU6) if expansion > 1 else nn.Identity()
        self.depthwise = ConvNorm(wide, wide, 3, stride, dilation, wide, nn.ReLU6)
        self.project = ConvNorm(wide, width, clamp=nn.Identity)

    def forward(self, x):
        y = self.project(self.depthwise(self.expand(x)))
        return x + y if x.shape == y.shape else y


class DeepLab(nn.Module):
    def __init__(self):
        super().__init__()
        width = 32
        self.stem, self.blocks = ConvNorm(3, width, 3, 2, clamp=nn.ReLU6), nn.Sequential()
        for block in common.mobilenet_blocks():
            self.blocks.append(InvertedResidual(width, *block))
            width = block[1]
        self.branches = nn.ModuleList(
            ConvNorm(width, 256, size, dilation=rate) for size, rate in common.ATROUS_BRANCHES
        )
        self.pooled, self.project = ConvNorm(width, 256), ConvNorm(5 * 256, 256)
        self.refine, self.head = ConvNorm(256, 256, 3), nn.Conv2d(256, common.PIXEL_CLASSES, 1)

    def forward(self, images, labels):
        x = self.blocks(self.stem(images))
        pooled = self.pooled(functional.adaptive_avg_pool2d(x, 1))
        pooled = functional.interpolate(pooled, x.shape[2:], mode="bilinear")
        # One pixel has no memory format, and a mixed concatenation would lose the others'.
        if self.stem.conv.weight.is_contiguous(memory_format=torch.channels_last):
            pooled = pooled.contiguous(memory_format=torch.channels_last)
        x = self.project(torch.cat([*(branch(x) for branch in self.branches), pooled], 1))
        x = functional.interpolate(self.head(self.refine(x)), labels.shape[1:], mode="bilinear")
        return functional.cross_entropy(x, labels)


class Recogniser(nn.Module):
    def __init__(self, hidden=256, rows=4):
        super().__init__()
        self.stages, inputs = nn.Sequential(), 1
        for width, window in common.RECOGNISER_STAGES:
            self.stages.append(ConvNorm(inputs, width, 3))
            self.stages[-1].pool = nn.MaxPool2d(window) if window else nn.Identity()
            inputs = width
        self.lstm = nn.LSTM(rows * inputs, hidden, num_layers=2, bidirectional=True)
        self.head = nn.Linear(2 * hidden, common.CHARACTERS)

    def forward(self, images, text):
        x, _ = self.lstm(self.stages(images).permute(3, 0, 2, 1).flatten(2))
        lengths = [len(x)] * len(text), [text.shape[1]] * len(text)
        scores = self.head(x).log_softmax(-1)
        return functional.ctc_loss(scores, text, *lengths, reduction="none").mean()


def _as_in_flax(module, layer, kind, tensor):
    """The parts of one parameter, or of its gradient, with Flax's names and order of axes."""
    if isinstance(module, nn.LSTM):
        kind, side, cell = kind.split("_", 2)
        parts = zip("ifgo", tensor.chunk(4), strict=True)
        if (kind, side) == ("bias", "ih"):
            return {}  # Flax has only the other bias.
        kind = "kernel" if kind == "weight" else kind
        return {f"{layer}.{cell}.{side[0]}{gate}.{kind}": part.t() for gate, part in parts}
    if kind == "weight" and isinstance(module, nn.Linear | nn.Conv2d):
        kind, tensor = "kernel", tensor.movedim((1, 0), (-2, -1))
    elif kind == "weight":
        kind = "embedding" if isinstance(module, nn.Embedding) else "scale"
    if layer.endswith("qkv"):
        parts = zip(("query", "key", "value"), tensor.chunk(3, -1), strict=True)
        return {f"{layer.removesuffix('qkv')}{name}.{kind}": part for name, part in parts}
    return {f"{layer}.{kind}".lstrip("."): tensor}


def views(model, tensors):
    """Of one tensor for each of the model's parameters, as arrays that share their memory."""
    found = {}
    for (name, _), tensor in zip(model.named_parameters(), tensors, strict=True):
        layer, _, kind = name.rpartition(".")
        found |= _as_in_flax(model.get_submodule(layer), layer, kind, tensor.detach())
    return {name: tensor.numpy() for name, tensor in found.items()}


def initialise(model):
    for parameter in model.parameters():
        parameter.detach().zero_()
    for name, array in views(model, model.parameters()).items():
        array[...] = common.initial(name, array.shape)
    return model
