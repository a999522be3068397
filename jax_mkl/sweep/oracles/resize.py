"""Resizing in NumPy and float64, with a dense matrix for each axis."""

from collections.abc import Mapping

import numpy as np

METHODS = ("nearest", "linear", "cubic", "cubic-pytorch", "lanczos3", "lanczos5", "area")
# Enough pixels beyond each edge for the filter that repeats the edge.
_MARGIN = 3


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    near, far = np.polyval([a + 2, -a - 3, 0, 1], d), a * np.polyval([1, -5, 8, -4], d)
    return np.select([d <= 1, d < 2], [near, far])


def matrix(
    before: int, after: int, method: str, antialias: bool = True, align_corners: bool = False
) -> np.ndarray:
    """Of shape (after, before). A centre on the edge between two pixels is nearest to the later."""
    if before == after:
        return np.eye(before)
    step = before / after
    centres = (np.arange(after) + 0.5) * step - 0.5
    if align_corners:
        step = (before - 1) / (after - 1) if after > 1 else 0
        centres = np.arange(after, dtype=np.float64) * step
    if method == "nearest":
        return np.eye(before)[np.floor(centres + 0.5 + 1e-9).astype(int)]

    pixels = np.arange(-_MARGIN, before + _MARGIN)
    offsets = pixels - centres[:, None]
    d = np.abs(offsets) / (max(step, 1) if antialias else 1)
    repeats_edge = method == "cubic-pytorch" and not antialias
    if method == "area":
        half = (step or 1) / 2
        weights = np.clip(offsets + 0.5, -half, half) - np.clip(offsets - 0.5, -half, half)
    elif method == "linear":
        weights = np.maximum(1 - d, 0)
    elif method.startswith("cubic"):
        weights = _cubic(d, -0.75 if repeats_edge else -0.5)
    else:
        radius = int(method.removeprefix("lanczos"))
        weights = np.sinc(d) * np.sinc(d / radius) * (d < radius)
    sources = pixels.clip(0, before - 1) if repeats_edge else pixels
    weights = np.where(np.abs(weights) > 1e-12, weights, 0) @ (sources[:, None] == range(before))
    normalised: np.ndarray = weights / weights.sum(axis=1, keepdims=True)
    return normalised


def apply(matrices: Mapping[int, np.ndarray], x: np.ndarray) -> np.ndarray:
    x = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
    for axis, weights in matrices.items():
        x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
    return x


def gradient(matrices: Mapping[int, np.ndarray], dy: np.ndarray) -> np.ndarray:
    return apply({axis: weights.T for axis, weights in matrices.items()}, dy)
