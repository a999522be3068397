"""Quantise a pretrained ResNet-18 to int8, and compare it with float32 in speed and in answers.

    pip install ".[examples]"
    python examples/resnet18_int8.py

Ranges are calibrated on crops of one of scikit-learn's photographs and the answers are compared on
crops of the other, then the other way round. So no answer is for an image that calibration saw.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from PIL import Image
from resnet18 import DEVIATION, MEAN, load_variables
from sklearn.datasets import load_sample_images
from timing import milliseconds

import jax_mkl

BATCH = 16


def fold_batch_norms(variables):
    """Each layer's weights and bias, by name."""
    flat = {key[1:]: np.asarray(array) for key, array in flatten_dict(variables).items()}
    layers = {"fc": (flat["fc", "kernel"], flat["fc", "bias"])}
    for *block, name, kind in flat:
        if kind == "kernel" and name != "fc":
            norm = (*block, name.replace("conv", "bn").replace("downsample_0", "downsample_1"))
            gain = flat[*norm, "scale"] / np.sqrt(flat[*norm, "var"] + 1e-5)
            bias = flat[*norm, "bias"] - flat[*norm, "mean"] * gain
            layers["/".join((*block, name))] = flat[*block, name, kind] * gain, bias
    return layers


def features(x, conv, pool):
    """All but the head. `conv(name, x, strides=, activation=, residual=)` is a layer."""
    x = pool(conv("conv1", x, strides=2, activation="relu"))
    for stage in (1, 2, 3, 4):
        for index in (0, 1):
            block, strides = f"layer{stage}_{index}", 2 if stage > 1 and index == 0 else 1
            y = conv(f"{block}/conv1", x, strides=strides, activation="relu")
            if strides > 1:
                x = conv(f"{block}/downsample_0", x, strides=strides)
            x = conv(f"{block}/conv2", y, residual=x, activation="relu")
    return x


def max_pool(x):
    return jax_mkl.max_pool(x, 3, strides=2, padding=1)


def pack(w):
    # Packed weights serve any input size, so the smallest will do.
    return jax_mkl.pack_weights(w, w.shape[:-1])


def predict_float(layers, images, observe=lambda name, y: None):
    def conv(name, x, **options):
        w, bias = layers[name]
        y = jax_mkl.conv(x, w, bias, padding=w.shape[0] // 2, **options)
        observe(name, y)
        return y

    x = jax_mkl.adaptive_avg_pool(features(images, conv, max_pool), 1)
    return jax_mkl.dense(x[:, 0, 0], *layers["fc"])


@jax.jit
def calibrate(layers, images):
    """For the images and each layer's output, the scale and zero point that span it in uint8."""
    codings = {}

    def observe(name, y):
        low, high = jnp.minimum(y.min(), 0), y.max()
        scale = (high - low) / 255
        codings[name] = scale, jnp.round(-low / scale).astype(jnp.int32)

    observe("images", images)
    predict_float(layers, images, observe)
    return codings


def quantize_weights(w, bias):
    # Folding leaves some channels with next to no weights, and a scale must be positive.
    scale = np.maximum(np.abs(w).max(tuple(range(w.ndim - 1))) / 127, 1e-12)
    return pack(jax_mkl.quantize(w, scale, axis=-1)), jnp.asarray(scale), jnp.asarray(bias)


def predict_int8(layers, codings, images):
    """An activation is a triple: its bytes, their scale and their zero point."""

    def conv(name, x, residual=(None, None, 0), **options):
        (w, w_scale, bias), (scale, zero_point) = layers[name], codings[name]
        y = jax_mkl.quantized_conv(
            x[0],
            w,
            bias,
            x_scale=x[1],
            x_zero_point=x[2],
            w_scale=w_scale,
            residual=residual[0],
            residual_scale=residual[1],
            residual_zero_point=residual[2],
            out_scale=scale,
            out_zero_point=zero_point,
            out_dtype=jnp.uint8,
            padding=w.shape[0] // 2,
            **options,
        )
        return y, scale, zero_point

    x = jax_mkl.quantize(images, *codings["images"], jnp.uint8), *codings["images"]
    x = features(x, conv, lambda x: (max_pool(x[0]), *x[1:]))
    # Means are far smaller than the values, and would lose most of their bits in that scale.
    means = jax_mkl.adaptive_avg_pool(jax_mkl.dequantize(*x), 1)[:, 0, 0]
    w, w_scale, bias = layers["fc"]
    scale = means.max() / 255
    means = jax_mkl.quantize(means, scale, 0, jnp.uint8)
    return jax_mkl.quantized_dense(means, w, bias, x_scale=scale, w_scale=w_scale)


def crops(photo, count=BATCH):
    """Squares of many sizes, normalised as for ImageNet."""
    rng, squares = np.random.default_rng(0), []
    for size in np.linspace(224, min(photo.shape[:2]), count).astype(int):
        top, left = rng.integers(np.subtract(photo.shape[:2], size - 1))
        square = Image.fromarray(photo[top : top + size, left : left + size])
        squares.append(np.float32(square.resize((224, 224))) / 255)
    return jnp.asarray((np.stack(squares) - MEAN) / DEVIATION)


def report_agreement(expected, actual):
    top = expected.argmax(-1)
    in_top_five = (np.argsort(actual)[:, -5:] == top[:, None]).any(-1)
    correlations = [np.corrcoef(*pair)[0, 1] for pair in zip(expected, actual, strict=True)]
    print(
        f"On {len(top)} crops, float32's class is int8's first on {sum(actual.argmax(-1) == top)}"
    )
    print(f"and among its first five on {sum(in_top_five)}.")
    print(f"The logits correlate by {np.mean(correlations):.4f}, at worst {min(correlations):.4f}.")


def main():
    layers = fold_batch_norms(load_variables())
    floats = {name: (pack(w), jnp.asarray(bias)) for name, (w, bias) in layers.items()}
    integers = {name: quantize_weights(*layer) for name, layer in layers.items()}
    run_float, run_int8 = jax.jit(predict_float), jax.jit(predict_int8)

    photos = [crops(photo) for photo in load_sample_images().images]
    expected, actual = [], []
    for seen, unseen in (photos, photos[::-1]):
        codings = calibrate(floats, seen)
        expected.append(run_float(floats, unseen))
        actual.append(run_int8(integers, codings, unseen))
    report_agreement(np.concatenate(expected), np.concatenate(actual))

    for images in (unseen[:1], unseen):
        slow, fast = milliseconds(
            partial(run_float, floats, images), partial(run_int8, integers, codings, images)
        )
        print(
            f"Batch {len(images):2}: float32 {slow:.1f} ms, int8 {fast:.1f} ms, {slow / fast:.2f}x"
        )


if __name__ == "__main__":
    main()
