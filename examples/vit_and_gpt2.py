"""A pretrained ViT gives the same labels after `enable()`, and a pretrained GPT-2 the same text.

    pip install ".[examples]"
    python examples/vit_and_gpt2.py

The weights are google/vit-base-patch16-224 and distilbert/distilgpt2 from the Hugging Face Hub, a
download of 700 MB. The models are in `transformer_models.py`.
"""

import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images
from timing import milliseconds
from tokenizers import Tokenizer
from transformer_models import classify, generate

import jax_mkl

VIT, GPT2 = "google/vit-base-patch16-224", "distilbert/distilgpt2"
PROMPT = (
    "The lighthouse stood on a rock two miles from the shore. Every evening the keeper climbed its "
    "stairs, cleaned the glass and lit the lamp. In 1962 the government decided to"
)
NEW_TOKENS = 20


def load_weights(checkpoint, matrices_are_out_in):
    arrays = load_file(hf_hub_download(checkpoint, "model.safetensors"))
    if matrices_are_out_in:
        arrays = {name: array.T if array.ndim == 2 else array for name, array in arrays.items()}
    return jax.device_put(unflatten_dict(arrays, sep="."))


def load_images():
    """A square from the left and the middle of scikit-learn's two photographs, from -1 to 1."""
    photos = load_sample_images().images
    squares = np.stack([photo[:, left : left + 427] for photo in photos for left in (0, 106)])
    return jax.image.resize(squares / np.float32(127.5) - 1, (len(squares), 224, 224, 3), "linear")


def measure(name, model, arguments, describe):
    predict = jax.jit(model)
    logits = np.asarray(predict(*arguments))
    (time,) = milliseconds(lambda: predict(*arguments), turns=3)
    print(f"{name:8} {time:6.0f} ms  {describe(logits.argmax(-1))!r}")
    return logits


def compare(title, model, *arguments, describe):
    print(title)
    stock = measure("stock", model, arguments, describe)
    jax_mkl.enable()
    enabled = measure("enabled", model, arguments, describe)
    jax_mkl.disable()
    print(f"The logits differ by at most {np.abs(enabled - stock).max():.1e}.\n")
    np.testing.assert_array_equal(enabled.argmax(-1), stock.argmax(-1))
    np.testing.assert_allclose(enabled, stock, rtol=0, atol=2e-3)


def main():
    names = json.loads(Path(hf_hub_download(VIT, "config.json")).read_text())["id2label"]
    compare(
        f"{VIT} labels four images:",
        classify,
        load_weights(VIT, matrices_are_out_in=True),
        load_images(),
        describe=lambda classes: [names[str(each)].partition(",")[0] for each in classes],
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json")).compile()
    compare(
        f"{GPT2} adds {NEW_TOKENS} tokens to: {PROMPT}",
        partial(generate, count=NEW_TOKENS),
        load_weights(GPT2, matrices_are_out_in=False),
        np.array([tokenizer.encode(PROMPT).ids]),
        describe=lambda tokens: tokenizer.decode(tokens[0].tolist()),
    )


if __name__ == "__main__":
    main()
