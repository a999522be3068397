"""How far one engine's outputs are from another's."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Distance:
    largest_error: float  # over the largest magnitude of any output
    relative_error: float  # the mean, over the inputs, of the error's length over the output's
    mean_cosine: float
    least_cosine: float
    same_top: int  # inputs whose largest output is the same one


def distance(actual: np.ndarray, expected: np.ndarray) -> Distance:
    """Each has a row for every input."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    error, length, actual_length = np.linalg.norm([actual - expected, expected, actual], axis=-1)
    cosines = (actual * expected).sum(-1) / (length * actual_length)
    return Distance(
        float(np.abs(actual - expected).max() / np.abs(expected).max()),
        float(np.mean(error / length)),
        float(cosines.mean()),
        float(cosines.min()),
        int((actual.argmax(-1) == expected.argmax(-1)).sum()),
    )
