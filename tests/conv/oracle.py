"""Convolution in NumPy's float64, tap by tap, and random problems to try it on."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jax_mkl
from jax_mkl.ops.conv import costs

TOLERANCES = {"float32": 2e-5, "float64": 1e-12, "bfloat16": 2**-7, "float16": 2**-10}
DIRECT_METHODS = [method for method in costs.Method if method is not costs.Method.WINOGRAD]


def random(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(jnp.dtype(dtype))


def assert_close(actual, expected):
    """Pytrees agree within a fraction of each array's largest finite magnitude."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        relative = TOLERANCES[got.dtype.name]
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=relative * scale)


def stock_conv(
    x,
    w,
    bias=0,
    *,
    strides=1,
    padding="SAME",
    dilation=1,
    groups=1,
    residual=0,
    activation=None,
    data_format="channels_last",
):
    """`jax_mkl.conv` in stock JAX, with one batch axis."""
    axes = "DHW"[2 - w.ndim :]
    layouts = (
        (f"N{axes}C", f"{axes}IO") if data_format == "channels_last" else (f"NC{axes}", f"OI{axes}")
    )
    strides, dilation = (np.broadcast_to(n, len(axes)).tolist() for n in (strides, dilation))
    y = jax.lax.conv_general_dilated(
        x, w, strides, padding, None, dilation, (*layouts, layouts[0]), groups
    )
    y = y + bias + residual
    return getattr(jax.nn, activation)(y) if activation else y


def with_gradients(function):
    """The value, then the gradient of each argument for a fixed, random cotangent."""

    def value_and_gradients(*args):
        value, pullback = jax.vjp(function, *args)
        return value, *pullback(jnp.asarray(random(value.shape, 9, value.dtype)))

    return value_and_gradients


@contextmanager
def forced(method):
    """Programs that are compiled inside ask for this kind of kernel."""
    with mock.patch.object(costs, "choose_method", return_value=method), jax_mkl.backend("onednn"):
        yield


@dataclass(frozen=True)
class Case:
    """A channels-last problem. Channels are those of one group."""

    batch: int
    spatial: tuple
    window: tuple
    inputs: int
    outputs: int
    groups: int = 1
    strides: tuple | int = 1
    dilation: tuple | int = 1
    padding: tuple | int = 0
    dtype: str = "float32"

    @property
    def options(self):
        rank = len(self.spatial)
        return {
            "strides": tuple(np.broadcast_to(self.strides, rank).tolist()),
            "dilation": tuple(np.broadcast_to(self.dilation, rank).tolist()),
            "padding": tuple(map(tuple, np.broadcast_to(self.padding, (rank, 2)).tolist())),
            "groups": self.groups,
        }

    def positions(self):
        """For each axis, the input position of every output position and tap."""
        *per_axis, _ = self.options.values()
        for size, taps, stride, gap, (low, high) in zip(
            self.spatial, self.window, *per_axis, strict=True
        ):
            starts = np.arange(-low, size + high - (taps - 1) * gap, stride)
            yield starts[:, None] + gap * np.arange(taps)

    def arrays(self):
        """x, w and a cotangent."""
        shapes = [
            (self.batch, *self.spatial, self.groups * self.inputs),
            (*self.window, self.inputs, self.groups * self.outputs),
            (self.batch, *map(len, self.positions()), self.groups * self.outputs),
        ]
        return [random(shape, seed, self.dtype) for seed, shape in enumerate(shapes)]

    def expected(self, x, w, dy):
        """y, dx and dw."""
        x, w, dy = (
            array.astype(np.float64).reshape(*array.shape[:-1], self.groups, channels)
            for array, channels in ((x, self.inputs), (w, self.outputs), (dy, self.outputs))
        )
        y, dx, dw = map(np.zeros_like, (dy, x, w))
        positions = list(self.positions())
        for tap in itertools.product(*map(range, self.window)):
            read = [axis[:, index] for axis, index in zip(positions, tap, strict=True)]
            inside = [(at >= 0) & (at < size) for at, size in zip(read, self.spatial, strict=True)]
            at_y = (slice(None), *np.ix_(*inside))
            at_x = (slice(None), *np.ix_(*(at[ok] for at, ok in zip(read, inside, strict=True))))
            xs, dys, pixels = x[at_x], dy[at_y], "nabc"[: len(tap) + 1]
            y[at_y] += np.einsum("...gi,igo->...go", xs, w[tap])
            dx[at_x] += np.einsum("...go,igo->...gi", dys, w[tap])
            dw[tap] = np.einsum(f"{pixels}gi,{pixels}go->igo", xs, dys)
        return [a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1]) for a in (y, dx, dw)]


@st.composite
def cases(draw, dtypes=("float32", "float32", "bfloat16", "float16")):
    rank = draw(st.integers(1, 3))

    def per_axis(values):
        return tuple(draw(values) for _ in range(rank))

    window = per_axis(st.integers(1, (9, 5, 3)[rank - 1]))
    dilation = per_axis(st.sampled_from([1, 1, 1, 2, 3]))
    if draw(st.booleans()):
        padding = tuple(((n - 1) * gap // 2,) * 2 for n, gap in zip(window, dilation, strict=True))
    else:
        padding = per_axis(st.tuples(st.integers(-1, 4), st.integers(-1, 4)))
    spatial = tuple(
        max((n - 1) * gap + 1 - sum(pair), 1) + draw(st.integers(0, (40, 14, 5)[rank - 1]))
        for n, gap, pair in zip(window, dilation, padding, strict=True)
    )
    groups = draw(st.sampled_from([1, 1, 1, 2, 5, 16, 35]))
    channels = st.sampled_from([1, 3, 16, 17, 35, 80] if groups < 5 else [1, 1, 1, 2, 3, 4, 8])
    return Case(
        draw(st.sampled_from([2, 1, 5])),
        spatial,
        window,
        draw(channels),
        draw(channels),
        groups,
        per_axis(st.sampled_from([1, 1, 2, 2, 3, 5])),
        dilation,
        padding,
        draw(st.sampled_from(dtypes)),
    )
