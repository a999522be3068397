"""The matrix of each method of ``jax.image.resize``.

Positions are whole multiples of a fraction of a pixel. So they are exact at any size, and a filter
is exactly zero where it ends or crosses zero.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.tuning.stopwatch import apart
from jax_mkl.ops.resize.matrix import Matrix


def _triangle(distance: np.ndarray) -> np.ndarray:
    return 1 - distance


def _cubic(slope: float, distance: np.ndarray) -> np.ndarray:
    """Keys's, which has this slope at a distance of 1."""
    near = (distance - 1) * ((slope + 2) * distance**2 - distance - 1)
    return np.where(distance < 1, near, slope * (distance - 1) * (distance - 2) ** 2)


def _lanczos(radius: int, distance: np.ndarray) -> np.ndarray:
    return np.where(distance % 1, np.sinc(distance) * np.sinc(distance / radius), distance == 0)


# Each with its radius.
_FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "linear": (1, _triangle),
    "cubic": (2, partial(_cubic, -0.5)),
    "cubic-pytorch": (2, partial(_cubic, -0.75)),
    "lanczos3": (3, partial(_lanczos, 3)),
    "lanczos5": (5, partial(_lanczos, 5)),
}
METHODS = ("nearest", *_FILTERS, "area")


@lru_cache(maxsize=64)
def matrix_of(
    input_size: int, output_size: int, method: str, antialias: bool, align_corners: bool
) -> Matrix:
    # The outputs' centres are `step` apart, where the inputs' are `pixel` apart and start at 0.
    pixel, step, first = 2 * output_size, 2 * input_size, input_size - output_size
    if align_corners:
        pixel, step, first = 2 * max(output_size - 1, 1), 2 * (input_size - 1), 0
        step = step if output_size > 1 else 0
    outputs = np.arange(output_size)[:, None]
    centres = first + step * outputs

    if method == "nearest":
        nearest, past_edge = np.divmod(centres[:, 0] + pixel // 2, pixel)
        is_near_edge = np.minimum(past_edge, pixel - past_edge) < pixel * (nearest + 1) / 2**21
        if is_near_edge.any() and not align_corners:
            nearest = _as_jax_rounds(input_size, output_size)
        return Matrix.selecting(input_size, nearest)

    repeats_edge = method == "cubic-pytorch" and not antialias
    if method == "area":
        reach = (pixel + (step or pixel)) // 2
    else:
        radius, weigh = _FILTERS["cubic" if method == "cubic-pytorch" and antialias else method]
        unit = max(step, pixel) if antialias else pixel
        reach = radius * unit
    inputs = (centres - reach) // pixel + 1 + np.arange(-(-2 * reach // pixel))
    distances = np.abs(inputs * pixel - centres)
    if method == "area":
        weights = np.minimum(reach - distances, min(step or pixel, pixel)).astype(np.float64)
    else:
        weights = weigh(distances / unit)
    inside = np.clip(inputs, 0, input_size - 1)
    weights = weights * ((distances < reach) & (repeats_edge or inputs == inside))
    weights /= weights.sum(axis=1, keepdims=True)
    return Matrix.of_taps((input_size, output_size), outputs, inside, weights)


def _as_jax_rounds(input_size: int, output_size: int) -> np.ndarray:
    """At the edge between two pixels, the choice follows how each version of XLA divides."""

    def indices() -> jax.Array:
        return jax.image.resize(jnp.arange(input_size, dtype=np.int32), (output_size,), "nearest")

    return apart(lambda: np.asarray(jax.jit(indices)()))
