"""The model of the files in stored/, which every later release must load.

`python -m tests.serving.stored_model`, with the oldest JAX, writes those that are missing. A new
version of the format gets new names here. The old files and this model never change.
"""

import collections
import dataclasses
import math
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_mkl
from tests.serving.support import conv, free

FOLDER = Path(__file__).parent / "stored"


def values(*shape):
    """NumPy's generators may change from release to release."""
    return np.sin(np.arange(math.prod(shape)) ** 2 % 1009).reshape(shape).astype(np.float32)


STEM, DEPTHWISE, NARROW = (
    values(3, 3, 16, 32) / 8,
    values(3, 3, 1, 32) / 2,
    values(1, 1, 32, 32) / 4,
)
BIAS, HEAD = values(32), values(32, 128) / 4
X = values(3, 12, 12, 16)


def model(inputs):
    x = jax.nn.relu(conv(inputs["images"], STEM) + BIAS)
    y = jax.nn.relu(conv(x, DEPTHWISE, feature_group_count=32))
    features = jnp.mean(x + conv(y, NARROW), (1, 2))
    return {"logits": features @ HEAD, "features": (features, None)}


def in_numpy(images):
    def windows(x):
        padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))

    x = np.einsum("nhwcij,ijco->nhwo", windows(images.astype(np.float64)), STEM)
    x = np.maximum(x + BIAS, 0)
    y = np.maximum(np.einsum("nhwcij,ijc->nhwc", windows(x), DEPTHWISE[:, :, 0]), 0)
    features = np.mean(x + y @ NARROW[0, 0], (1, 2)).astype(np.float32)
    return {"logits": features @ HEAD, "features": (features, None)}


@partial(jax.tree_util.register_dataclass, data_fields=["x"], meta_fields=["power"])
@dataclasses.dataclass
class State:
    x: object
    power: int


@dataclasses.dataclass(frozen=True)
class Options:
    names: frozenset
    negates: bool


def with_containers(state, pair, key, options):
    """It has every kind of container that a header can hold, static values and a key."""
    y = state.x**state.power * pair[0] * (-1 if options.negates else 1)
    ordered = collections.OrderedDict(b=[y, pair[1]], a={1: jax.random.key_data(key)})
    return ordered, State(y + len(options.names), 1)


def containers():
    options = Options(frozenset("abc"), negates=True)
    return State(values(3), 2), [0.5, None], jax.random.key(7, impl="threefry2x32"), options


def write_missing():
    if not (path := FOLDER / "v1_containers.frozen").exists():
        jax_mkl.freeze(with_containers, *containers()).save(path)
    any_batch = free("batch, 12, 12, 16", constraints=["batch <= 8"])
    for name, images, options in [
        ("v1_float32", any_batch, {}),
        ("v1_bfloat16", X, {"dtype": jnp.bfloat16}),
        ("v1_int8", X, {"dtype": jnp.int8, "calibration": [({"images": X},)]}),
        ("v1_int8_uncalibrated", X, {"dtype": jnp.int8}),
    ]:
        if not (path := FOLDER / f"{name}.frozen").exists():
            jax_mkl.freeze(model, {"images": images}, **options).save(path)


if __name__ == "__main__":
    write_missing()
