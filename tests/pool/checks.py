"""Inputs for the pooling tests, and comparisons with the oracle."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_mkl
from jax_mkl.sweep.oracles import pool as oracle
from tests.support import run

FLOATS = ["float32", "bfloat16", "float16"]
CHANNELS = [1, 3, 16, 17, 35]
LAYOUTS = ["channels_last", "channels_first"]
POOLS = ["max_pool", "min_pool", "avg_pool", "l2_pool"]

KERNELS = [pytest.param(owner, marks=pytest.mark.kernel) for owner in ("onednn", "native")]
each_backend = pytest.mark.parametrize("backend", ["auto", *KERNELS, "xla"], indirect=True)
each_route = pytest.mark.parametrize("backend", [*KERNELS, "xla"], indirect=True)


def rounding_error(dtype):
    """One unit in the last place of a narrow type; some tens of them for a sum in a wide one."""
    return {"float64": 1e-13, "float32": 3e-6}.get(
        np.dtype(dtype).name, float(ml_dtypes.finfo(dtype).eps)
    )


def sample(shape, dtype="float32", kind="normal", seed=0):
    """Random values: "normal", "ties", "nonfinite", or "extremes", which adds the type's limits."""
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    if not oracle.is_float(dtype):
        least, most = oracle.limits(dtype)
        if kind == "normal":
            return rng.integers(least, most, shape, dtype, endpoint=True)
        few = [least, least + 1, most - 1, most] if kind == "extremes" else [0, 1, 2, 3]
        return rng.choice(np.array(few, dtype), shape)
    if kind == "normal":
        return (2 * rng.standard_normal(shape)).astype(dtype)
    values = rng.choice([-2, -1, -0.5, 0, 0, 0.5, 1, 6, 7], shape)
    if kind != "ties":
        largest = float(ml_dtypes.finfo(dtype).max)
        odd = [np.nan, np.inf, -np.inf] + [largest, -largest] * (kind == "extremes")
        # Some kinds at a time: one of them can set off a slow, exact path that hides the others.
        odd = rng.choice(odd, rng.integers(1, 4))
        rare = rng.random(shape) < rng.choice([0.02, 0.3, 0.9])
        values = np.where(rare, rng.choice(odd, shape), values)
    return values.astype(dtype)


def assert_same(actual, expected, dtype=None, what=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, jnp.dtype(dtype or expected.dtype)), (
        what
    )
    if oracle.is_float(actual.dtype):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, what)


def assert_close(actual, expected, dtype="float32", what=""):
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert (actual.shape, actual.dtype) == (expected.shape, jnp.dtype(dtype)), what
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    error = rounding_error(dtype) * scale
    np.testing.assert_allclose(actual.astype(np.float64), expected, 0, error, err_msg=what)


def value_and_vjp(function, x, dy):
    y, pull_back = jax.vjp(function, x)
    return y, pull_back(dy)[0]


@dataclass
class Problem:
    """One pool of one input. Floats are checked with their derivatives in both modes."""

    op: str
    x: np.ndarray = field(repr=False)
    geometry: dict
    options: dict = field(default_factory=dict)
    with_tangent: bool = True

    def __post_init__(self):
        name = self.op.removeprefix("adaptive_")
        windows = oracle.Windows.sliding if name == self.op else oracle.Windows.adaptive
        self.expected = getattr(oracle, name)(
            windows(self.x.shape, **self.geometry), self.x, **self.options
        )
        self.selects = isinstance(self.expected, oracle.Selected)
        self.is_float = oracle.is_float(self.x.dtype)
        self.arguments = (self.x,)
        if self.is_float:
            self.settled = self._settled()
            dy = sample(self.settled.shape, self.x.dtype, seed=1)
            self.dy = np.where(self.settled, dy, np.zeros_like(dy))
            self.t = sample(self.x.shape, self.x.dtype, seed=2)
            self.arguments = (self.x, self.dy, self.t)

    def _settled(self):
        """Where rounding cannot move a result across a clamp's bound."""
        y, margin = self.expected.unclamped, 8 * rounding_error(self.x.dtype)
        near = np.zeros(y.shape, bool)
        if self.expected.bounds and not self.selects:
            for bound in filter(np.isfinite, self.expected.bounds):
                near |= np.isclose(y, bound, margin, 1e-5)
        return self.expected.windows.pooled(~near)

    def pool(self, x):
        return getattr(jax_mkl, self.op)(x, **self.geometry, **self.options)

    def compute(self, x, dy=None, t=None):
        results = {"inference": self.pool(x)}
        if self.is_float:
            results["training"], results["gradient"] = value_and_vjp(self.pool, x, dy)
            if self.with_tangent:
                results["tangent"] = jax.jvp(self.pool, (x,), (t,))[1]
        return results

    def verify(self, results):
        expected, dtype = self.expected, self.x.dtype
        exact = self.selects or not self.is_float
        for name in {"inference", "training"} & set(results):
            compare = assert_same if exact else assert_close
            compare(results[name], expected.y, dtype, f"{name} of {self}")
        if self.is_float:
            gradient = expected.gradient(self.dy)
            if self.op == "l2_pool":  # As in lax, a square's slope is NaN even outside all windows.
                gradient = np.where(np.isfinite(self.x), gradient, np.nan)
            assert_close(results["gradient"], gradient, dtype, f"gradient of {self}")
        if "tangent" in results:
            # An average of no elements has no tangent to speak of.
            counted = np.broadcast_to(expected.windows.real.any(-1), expected.unclamped.shape)
            defined = self.settled & (expected.windows.pooled(counted) | ~np.isnan(expected.y))
            actual, tangent = np.asarray(results["tangent"]), expected.tangent(self.t)
            assert_close(actual[defined], tangent[defined], dtype, f"tangent of {self}")

    def __str__(self):
        return f"{self.op} of {self.x.dtype}{list(self.x.shape)}, {self.geometry | self.options}"


def check(*problems):
    """Compare with the oracle. One program holds all the problems, since compiling is slow."""

    def compute(arguments):
        return [problem.compute(*own) for problem, own in zip(problems, arguments, strict=True)]

    results = run(compute, [problem.arguments for problem in problems])
    for problem, own in zip(problems, results, strict=True):
        problem.verify(own)
