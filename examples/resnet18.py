"""A pretrained ResNet-18 in stock Flax gives the same logits after `freeze`, sooner.

    pip install ".[examples]"
    python examples/resnet18.py

The weights are timm/resnet18.a1_in1k from the Hugging Face Hub, a download of 47 MB.
"""

import tempfile
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images
from timing import milliseconds

import jax_mkl

CHECKPOINT = "timm/resnet18.a1_in1k"
# Of each colour in ImageNet.
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def conv_norm(x, features, size, stride, names):
    x = nn.Conv(features, (size, size), stride, size // 2, use_bias=False, name=names[0])(x)
    return nn.BatchNorm(use_running_average=True, name=names[1])(x)


class Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(conv_norm(x, self.features, 3, self.stride, ("conv1", "bn1")))
        y = conv_norm(y, self.features, 3, 1, ("conv2", "bn2"))
        if self.stride > 1:
            x = conv_norm(x, self.features, 1, self.stride, ("downsample_0", "downsample_1"))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(conv_norm(x, 64, 7, 2, ("conv1", "bn1")))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, features in enumerate((64, 128, 256, 512), start=1):
            x = Block(features, 1 if stage == 1 else 2, name=f"layer{stage}_0")(x)
            x = Block(features, 1, name=f"layer{stage}_1")(x)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def load_variables():
    """The checkpoint as the variables of `ResNet18`."""
    variables = {}
    for key, array in load_file(hf_hub_download(CHECKPOINT, "model.safetensors")).items():
        *path, kind = key.replace(".0.", "_0.").replace(".1.", "_1.").split(".")
        if kind.startswith("running_"):
            variables["batch_stats", *path, kind.removeprefix("running_")] = array
        elif kind == "weight" and array.ndim > 1:
            kernel = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
            variables["params", *path, "kernel"] = kernel
        elif kind in ("weight", "bias"):
            variables["params", *path, "scale" if kind == "weight" else "bias"] = array
    return jax.device_put(unflatten_dict(variables))


def load_images():
    """scikit-learn's two photographs, cropped and normalised as for ImageNet."""
    photos = np.stack(load_sample_images().images)[:, :, 106:533] / np.float32(255)
    photos = jax.image.resize(photos, (len(photos), 224, 224, 3), "linear")
    return (photos - MEAN) / DEVIATION


def main():
    model, variables, images = ResNet18(), load_variables(), load_images()
    frozen = jax_mkl.freeze(lambda x: model.apply(variables, x), images)
    print(frozen.explain(), end="\n\n")

    with tempfile.TemporaryDirectory() as folder:
        frozen.save(path := Path(folder, "resnet18.frozen"))
        loaded = jax_mkl.load(path)

    stock = partial(jax.jit(model.apply), variables)
    expected = stock(images)
    for name, predict in {"stock": stock, "frozen": frozen, "loaded": loaded}.items():
        logits = predict(images)
        (time,) = milliseconds(partial(predict, images), turns=5)
        print(
            f"{name:6} {time:6.1f} ms, ImageNet classes {logits.argmax(-1).tolist()}, "
            f"logits within {abs(logits - expected).max():.0e} of stock"
        )
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


if __name__ == "__main__":
    main()
