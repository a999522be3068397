"""Rounding to bytes. It is in float32, since a last bit can decide which byte is the nearest."""

from typing import Any

import numpy as np


def to_bytes(units: np.ndarray, zero_point: Any, dtype: Any) -> np.ndarray:
    limits = np.iinfo(dtype)
    return np.clip(np.rint(units) + zero_point, limits.min, limits.max).astype(dtype)


def rounded(x: np.ndarray, coding: tuple[Any, Any] | None) -> tuple[np.ndarray, Any]:
    """The distances of ``uint8`` from their zero point, and their scale.

    Without a ``coding``, 255 steps span 0 and the values of each entry of the first axis.
    """
    if coding:
        scale, zero_point = coding
    else:
        axes = tuple(range(1, x.ndim))
        low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
        scale = np.maximum((high / 2 - low / 2) * np.float32(2 / 255), np.float32(2**-100))
        zero_point = np.rint(-low * (1 / scale))
    return to_bytes(x * (1 / scale), zero_point, np.uint8) - np.float64(zero_point), scale
