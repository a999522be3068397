"""Photographs and sentences: some to calibrate on, and others to compare outputs on."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.suites._served.models import IMAGE, Inputs

# The files are scikit-learn's, and the others are functions of `skimage.data`.
CALIBRATION_PHOTOGRAPHS = (
    "astronaut",
    "coffee",
    "flower.jpg",
    "camera",
    "grass",
    "immunohistochemistry",
)
TEST_PHOTOGRAPHS = (
    "chelsea",
    "rocket",
    "china.jpg",
    "stereo_motorcycle",
    "coins",
    "brick",
    "hubble_deep_field",
    "clock",
)

CALIBRATION_SENTENCES = (
    "The ferry leaves the harbour at a quarter past seven.",
    "How do I reset the password of my router?",
    "Whisk three eggs with the sugar until the mixture is pale, then fold in the flour.",
    "Shares fell by 4.2% after the bank cut its forecast for the year.",
    "She has played the cello since she was six.",
    "Mitochondria turn the energy in food into a form that the cell can use.",
    "terrible service, cold soup, never again",
    "The treaty was signed in 1648 and ended thirty years of war.",
    "A hash table finds a key in constant time, on average.",
    "Heavy snow is expected in the north tonight, and some roads may close.",
    "Thanks!",
    "The tenant must give two months' notice in writing before leaving the flat.",
    "He scored twice in the second half, but his team still lost the final.",
    "What is the tallest mountain in South America?",
    "Take one tablet after meals, and do not drive if you feel dizzy.",
    "Two dogs are chasing a ball along an empty beach.",
)
TEST_SENTENCES = (
    "My parcel was due on Monday and has still not arrived.",
    "Why does bread go stale faster in the fridge?",
    "The committee will vote on the new budget next week.",
    "A woman in a red coat is waiting for the tram.",
    "Glaciers carve wide valleys as they creep downhill over thousands of years.",
    "cheap flights to lisbon in october",
    "The compiler reports an undefined symbol when I link the library statically.",
    "I loved the first half of the novel, but the ending felt rushed.",
    "Prune the roses in late winter, just above a bud that faces outwards.",
    "Good morning.",
    "The telescope has found water vapour in the atmosphere of a distant planet.",
    "Interest on the loan is charged daily at a yearly rate of 6.9%.",
    "Can children under twelve visit the museum for free?",
    "The patient had a mild fever and a dry cough for five days.",
    "Every even number above two seems to be the sum of two primes.",
    "Turn left at the old mill, cross the bridge, and follow the river for a mile.",
    "The orchestra opened the season with a symphony that few had heard before.",
    "battery drains overnight after the update",
    "Bees tell each other where the flowers are by dancing.",
    "The court ruled that the contract had never been valid.",
    "Roman roads were built in layers of sand, gravel and stone.",
    "We are sorry, but the position has been filled.",
    "The goalkeeper saved a penalty in the last minute!",
    "Is it safe to swim in the lake after heavy rain?",
)
_TOKENS = 32


def _photograph(name: str) -> np.ndarray:
    from skimage import data
    from sklearn.datasets import load_sample_image

    if name.endswith(".jpg"):
        return load_sample_image(name)
    pixels = getattr(data, name)()
    return pixels[0] if isinstance(pixels, tuple) else pixels  # The left of a stereo pair.


def _crops(name: str) -> Iterator[np.ndarray]:
    """The largest central square, and two smaller ones from opposite corners."""
    from PIL import Image

    image = Image.fromarray(_photograph(name)).convert("RGB")
    for fraction, place in (1, 0.5), (0.75, 0), (0.75, 1):
        side = fraction * min(image.size)
        left, top = (place * (size - side) for size in image.size)
        box = left, top, left + side, top + side
        yield np.asarray(image.resize(IMAGE[:2], Image.Resampling.BICUBIC, box))


def images(names: Sequence[str], mean: Sequence[float], deviation: Sequence[float]) -> list[Inputs]:
    crops = (crop / np.float32(255) for name in names for crop in _crops(name))
    return [((crop[None] - np.float32(mean)) / np.float32(deviation),) for crop in crops]


def tokenised(sentences: Sequence[str], tokenizer_path: str) -> list[Inputs]:
    """The tokens and the mask of each, padded to one length."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_path).compile()
    # The tokenizer pads with token 0, to a greater length.
    rows = (np.int32([tokenizer.encode(sentence).ids[:_TOKENS]]) for sentence in sentences)
    return [(tokens, np.int32(tokens != 0)) for tokens in rows]
