"""Quantise a pretrained ResNet-18 to int8, and compare it with float32 in speed and in answers.

    pip install ".[examples]"
    python examples/resnet18_int8.py

Ranges are calibrated on crops of one of scikit-learn's photographs and the answers are compared on
crops of the other, then the other way round. So no answer is for an image that calibration saw.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from PIL import Image
from resnet18 import DEVIATION, MEAN, ResNet18, load_variables
from sklearn.datasets import load_sample_images
from timing import milliseconds

import jax_mkl

BATCH = 16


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
    model = partial(ResNet18().apply, load_variables())
    photos = [crops(photo) for photo in load_sample_images().images]
    floats = jax_mkl.freeze(model, photos[0])

    expected, actual = [], []
    for seen, unseen in (photos, photos[::-1]):
        integers = jax_mkl.freeze(model, seen, dtype=jnp.int8, calibration=[(seen,)])
        expected.append(floats(unseen))
        actual.append(integers(unseen))
    print(integers.explain(), end="\n\n")
    report_agreement(np.concatenate(expected), np.concatenate(actual))

    for images in (unseen[:1], unseen):
        slow, fast = milliseconds(partial(floats, images), partial(integers, images))
        print(
            f"Batch {len(images):2}: float32 {slow:.1f} ms, int8 {fast:.1f} ms, {slow / fast:.2f}x"
        )


if __name__ == "__main__":
    main()
