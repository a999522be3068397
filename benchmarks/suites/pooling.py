"""Pooling layers of well-known networks, as a training step runs them."""

from dataclasses import replace

from benchmarks.suite import Suite
from benchmarks.suites._pool import TABLE

SUITE = Suite(
    "Pooling, forward and gradient (window/stride/padding)",
    [replace(row, gradient=True) for row in TABLE],
)
