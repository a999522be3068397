"""Timing for the examples and notebooks. `python -m benchmarks` is more careful."""

import time

import jax
import numpy as np


def milliseconds(*functions, turns=15):
    """The median time of each. They take turns, so that a busy machine slows all alike."""
    times = np.zeros((turns, len(functions)))
    for turn, index in np.ndindex(times.shape):
        jax.block_until_ready(functions[index]())
        start = time.perf_counter()
        jax.block_until_ready(functions[index]())
        times[turn, index] = time.perf_counter() - start
    return np.median(times, axis=0) * 1000
