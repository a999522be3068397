"""The norms and their gradients in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np


def _sigmoid(z):
    return 0.5 + 0.5 * np.tanh(z / 2)


ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    (-0.5, 1.0): lambda z: np.clip(z, -0.5, 1),
    "leaky_relu": lambda z: np.maximum(z, 0.01 * z),
    "elu": lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))),
    "gelu": lambda z: z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z * z * z))),
    "silu": lambda z: z * _sigmoid(z),
    "hard_swish": lambda z: z * np.clip(z + 3, 0, 6) / 6,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
}
_KINKS = (-3, -0.5, 0, 1, 3, 6)

# As a fraction of the largest magnitude in a result.
TOLERANCES = {"float64": 1e-8, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def normal(seed, shape, dtype="float32", mean=0.0, spread=1.0):
    values = np.random.default_rng(seed).standard_normal(shape) * spread + mean
    return np.asarray(values).astype(jnp.dtype(dtype))


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, dtype="float32", floor=1.0):
    """NaN and infinities must be in the same places."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = wide(got), wide(want)
        assert got.shape == want.shape
        size = np.abs(want[np.isfinite(want)]).max(initial=floor)
        np.testing.assert_allclose(got, want, rtol=0, atol=TOLERANCES[dtype] * size)


def with_gradients(function):
    def both(cotangents, *args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(cotangents)

    return both


def _sum_like(values, array):
    axes = tuple(axis for axis, size in enumerate(np.shape(array)) if size == 1)
    return values.sum(axes, keepdims=True)


class Norm:
    """Every array has the rank of `x`."""

    def __init__(
        self, x, axes, scale, bias, *, epsilon, residual=0, activation=None, given=None, rms=False
    ):
        x, self.scale, self.axes, self.given, self.rms = wide(x), wide(scale), axes, given, rms
        self.mean = 0 if rms else wide(given[0]) if given else x.mean(axes, keepdims=True)
        self.centred = x - self.mean
        self.var = wide(given[1]) if given else (self.centred**2).mean(axes, keepdims=True)
        self.inverse = (self.var + epsilon) ** -0.5
        self.z = self.centred * self.inverse * self.scale + wide(bias) + wide(residual)
        self.activation = ACTIVATIONS[activation]
        self.y = self.activation(self.z)

    def cotangent(self, dtype):
        """Random, but zero where rounding could put an element on either side of a kink."""
        safe = np.all([np.abs(self.z - kink) > 1e-3 for kink in _KINKS], axis=0)
        return (normal(99, self.z.shape) * safe).astype(jnp.dtype(dtype))

    def gradients(self, dy, dmean=0, dvar=0):
        slope = (self.activation(self.z + 1e-5) - self.activation(self.z - 1e-5)) / 2e-5
        g = wide(dy) * slope
        dx = g * self.scale * self.inverse
        dmean = dmean - dx.sum(self.axes, keepdims=True)
        dvar = dvar - (dx * self.centred).sum(self.axes, keepdims=True) * self.inverse**2 / 2
        if not self.given:
            count = g.size // dvar.size
            dx = dx + (dmean * (not self.rms) + 2 * dvar * self.centred) / count
        return {
            "x": dx,
            "scale": _sum_like(g * self.centred * self.inverse, self.scale),
            "bias": _sum_like(g, self.scale),
            "residual": g,
            "mean": dmean,
            "var": dvar,
        }


def softmax(x, axes, dy):
    """The result and the gradient."""
    powers = np.exp(wide(x) - wide(x).max(axes, keepdims=True))
    y = powers / powers.sum(axes, keepdims=True)
    return y, y * (wide(dy) - (y * wide(dy)).sum(axes, keepdims=True))
