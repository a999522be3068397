"""The architectures."""

from typing import Any

from benchmarks.suites._models.layers import Layers


def _normed(
    layers: Layers,
    name: str,
    x: Any,
    *conv: int,
    depthwise: bool = False,
    activation: str | None = "relu",
    residual: Any = None,
) -> Any:
    x = layers.conv(name, x, *conv, depthwise=depthwise)
    return layers.batch_norm(f"{name}_norm", x, activation, residual)


def small_cnn(layers: Layers, x: Any) -> Any:
    for outputs in (32, 64, 128):
        x = layers.conv(f"conv{outputs}", x, outputs, 3, bias=True)
        x = layers.max_pool(x, 2, "relu")
    return layers.dense("head", layers.mean(x), 10)


def _resnet(layers: Layers, x: Any, depths: tuple[int, ...], bottleneck: bool) -> Any:
    x = layers.max_pool(_normed(layers, "stem", x, 64, 7, 2), 3)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        outputs, last_size = (4 * width, 1) if bottleneck else (width, 3)
        for index in range(depth):
            name, skipped = f"block{stage}{index}", x
            stride = 2 if stage and not index else 1
            if not index and (stage or bottleneck):
                skipped = _normed(layers, f"{name}s", x, outputs, 1, stride, activation=None)
            if bottleneck:
                x = _normed(layers, f"{name}a", x, width, 1)
            x = _normed(layers, f"{name}b", x, width, 3, stride)
            x = _normed(layers, f"{name}c", x, outputs, last_size, residual=skipped)
    return layers.dense("head", layers.mean(x), 1000)


def resnet18(layers: Layers, x: Any) -> Any:
    return _resnet(layers, x, (2, 2, 2, 2), bottleneck=False)


def resnet50(layers: Layers, x: Any) -> Any:
    return _resnet(layers, x, (3, 4, 6, 3), bottleneck=True)


# Expansion, channels, blocks, and the first block's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(layers: Layers, x: Any) -> Any:
    x = _normed(layers, "stem", x, 32, 3, 2, activation="relu6")
    inputs = 32
    for stage, (expansion, outputs, depth, first_stride) in enumerate(MOBILENET_STAGES):
        for index in range(depth):
            name, wide = f"block{stage}{index}", inputs * expansion
            stride, skipped = (1, x) if index else (first_stride, None)
            if expansion > 1:
                x = _normed(layers, f"{name}a", x, wide, 1, activation="relu6")
            x = _normed(layers, f"{name}b", x, wide, 3, stride, depthwise=True, activation="relu6")
            x = _normed(layers, f"{name}c", x, outputs, 1, activation=None, residual=skipped)
            inputs = outputs
    x = _normed(layers, "top", x, 1280, 1, activation="relu6")
    return layers.dense("head", layers.mean(x), 1000)


def _squeeze_and_excite(layers: Layers, name: str, x: Any, narrow: int, wide: int) -> Any:
    squeezed = layers.dense(f"{name}_squeeze", layers.mean(x), narrow, "silu")
    return layers.gate(x, layers.dense(f"{name}_excite", squeezed, wide, "sigmoid"))


# Expansion, channels, blocks, the first block's stride, and the depthwise window.
_EFFICIENTNET_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


def efficientnet_b0(layers: Layers, x: Any) -> Any:
    """Without dropout and stochastic depth, whose random masks the frameworks would not share."""
    x = _normed(layers, "stem", x, 32, 3, 2, activation="silu")
    inputs = 32
    for stage, (expansion, outputs, depth, first_stride, size) in enumerate(_EFFICIENTNET_STAGES):
        for index in range(depth):
            name, wide = f"block{stage}{index}", inputs * expansion
            stride, skipped = (1, x) if index else (first_stride, None)
            if expansion > 1:
                x = _normed(layers, f"{name}a", x, wide, 1, activation="silu")
            x = _normed(
                layers, f"{name}b", x, wide, size, stride, depthwise=True, activation="silu"
            )
            x = _squeeze_and_excite(layers, name, x, inputs // 4, wide)
            x = _normed(layers, f"{name}c", x, outputs, 1, activation=None, residual=skipped)
            inputs = outputs
    x = _normed(layers, "top", x, 1280, 1, activation="silu")
    return layers.dense("head", layers.mean(x), 1000)


def densenet121(layers: Layers, x: Any) -> Any:
    def norm_then_conv(name: str, x: Any, outputs: int, size: int) -> Any:
        return layers.conv(name, layers.batch_norm(f"{name}_norm", x, "relu"), outputs, size)

    growth, width = 32, 64
    x = layers.max_pool(_normed(layers, "stem", x, width, 7, 2), 3)
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            width //= 2
            x = layers.avg_pool(norm_then_conv(f"transition{stage}", x, width, 1))
        for index in range(depth):
            name = f"block{stage}_{index}"
            y = norm_then_conv(f"{name}a", x, 4 * growth, 1)
            x = layers.join(x, norm_then_conv(f"{name}b", y, growth, 3))
            width += growth
    return layers.dense("head", layers.mean(layers.batch_norm("top_norm", x, "relu")), 1000)


def convnext_tiny(layers: Layers, x: Any) -> Any:
    x = layers.layer_norm("stem_norm", layers.conv("stem", x, 96, 4, 4, bias=True))
    for stage, depth in enumerate((3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            x = layers.layer_norm(f"down{stage}_norm", x)
            x = layers.conv(f"down{stage}", x, width, 2, 2, bias=True)
        for index in range(depth):
            name = f"block{stage}{index}"
            y = layers.conv(f"{name}a", x, width, 7, depthwise=True, bias=True)
            y = layers.dense(f"{name}b", layers.layer_norm(f"{name}_norm", y), 4 * width, "gelu")
            x = x + layers.scale(f"{name}_scale", layers.dense(f"{name}c", y, width))
    return layers.dense("head", layers.layer_norm("head_norm", layers.mean(x)), 1000)


def unet(layers: Layers, x: Any) -> Any:
    """Four levels, and four classes for each pixel."""

    def two_layers(name: str, x: Any, width: int) -> Any:
        return _normed(layers, f"{name}b", _normed(layers, f"{name}a", x, width, 3), width, 3)

    skipped = {}
    for width in (16, 32, 64):
        skipped[width] = two_layers(f"down{width}", x, width)
        x = layers.max_pool(skipped[width], 2)
    x = two_layers("bottom", x, 128)
    for width in (64, 32, 16):
        x = layers.join(skipped[width], layers.upsample(f"up{width}", x, width))
        x = two_layers(f"up{width}", x, width)
    return layers.conv("head", x, 4, 1, bias=True)
