"""Rounding weights to bytes. It is NumPy's work, since XLA would compile it for each shape."""

import numpy as np

# If a pair sums to at most this, it is within `PAIR_BOUND` whichever way each weight is rounded.
_LARGEST = 127
_LEAST_SCALE = np.float32(2.0**-100)
# About as many weights as stay in the cache from one pass to the next.
_BLOCK = 2**17
# The scales that are tried are this far apart, which moves the largest weights by half a step.
_SEARCH_STEP = 1 / 256
_MOST_TRIALS = 12
_WEIGHTS_TRIED = 1024


def rounded(w: np.ndarray, in_pairs: bool, knows_means: bool) -> tuple[np.ndarray, np.ndarray]:
    """The bytes for weights of shape ``(taps, inputs, outputs)``, and each output's scale.

    Each weight becomes one of the two bytes beside it, so a zero stays a zero.

    Args:
        in_pairs: Whether the pairs of inputs must be bounded.
        knows_means: Whether the bias will make up for what the errors do to the inputs' means.
    """
    codes, scales = np.empty(w.shape, np.int8), np.empty(w.shape[-1], np.float32)
    width = max(_BLOCK // (w.shape[0] * w.shape[1]), 64)
    for start in range(0, w.shape[-1], width):
        block = np.s_[..., start : start + width]
        part = np.ascontiguousarray(w[block])
        scales[block] = _best_scales(part, _least_scales(part, in_pairs))
        units = np.clip(part / scales[block], -_LARGEST, _LARGEST)
        codes[block] = _balanced(units, knows_means)
    return codes, scales


def _least_scales(w: np.ndarray, in_pairs: bool) -> np.ndarray:
    units = w * np.float32(1 / _LARGEST)
    scales = np.abs(units).max((0, 1))
    if in_pairs:
        seconds = units[:, 1::2]
        sums = units[:, : 2 * seconds.shape[1] : 2] + seconds
        scales = np.maximum(scales, np.abs(sums).max((0, 1), initial=0))
    # The margin is for the rounding of these very steps.
    return np.where(scales > 0, np.maximum(scales * np.float32(1 + 2**-20), _LEAST_SCALE), 1)


def _best_scales(w: np.ndarray, least: np.ndarray) -> np.ndarray:
    """With few weights, a slightly larger scale may by luck fit them much better.

    With many, all scales are alike, and a smaller one loses in the largest weights what it gains.
    """
    rows = w.reshape(-1, w.shape[-1])
    trials = min(_WEIGHTS_TRIED // len(rows), _MOST_TRIALS)
    if trials < 2:
        return least
    growths = 1 + np.arange(trials, dtype=np.float32) * np.float32(_SEARCH_STEP)
    errors = []
    for growth in growths:
        units = rows / (least * growth)
        units -= np.rint(units)
        errors.append(np.einsum("rc,rc->c", units, units) * growth**2)
    best: np.ndarray = least * growths[np.argmin(errors, 0)]
    return best


def _balanced(units: np.ndarray, knows_means: bool) -> np.ndarray:
    """Rounds so that the errors cancel where the inputs are alike.

    Neighbouring pixels are, so the errors over a window should sum to nothing. So should those of
    a whole output, since the inputs after a ReLU share a positive mean.
    """
    codes = np.rint(units)
    if len(units) > 2:
        _balance_windows(units, codes)
    elif not knows_means and units.shape[1] >= 32:
        offsets = np.zeros(units.shape[-1], np.float32)
        for _ in range(2):
            offsets = np.clip(offsets + (units - codes).mean((0, 1)), -0.25, 0.25)
            codes = np.rint(units + offsets)
    return codes


def _balance_windows(units: np.ndarray, codes: np.ndarray) -> None:
    """Sends the weights that are nearest to halfway to their other neighbour."""
    codes = codes.reshape(len(units), -1)
    errors = units.reshape(codes.shape) - codes
    missing = np.rint(errors.sum(0))
    while (windows := np.flatnonzero(missing)).size:
        signs = np.sign(missing[windows])
        taps = (errors[:, windows] * signs).argmax(0)
        codes[taps, windows] += signs
        errors[taps, windows] -= signs
        missing[windows] -= signs
