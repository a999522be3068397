"""A batch split across devices stays split, however the model is written or mapped."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.support import targets_in

rng = np.random.default_rng(0)
# Each device's images have another mean, so that statistics of one shard alone would show.
X = (rng.normal(size=(8, 6, 6, 16)) + np.arange(8).reshape(8, 1, 1, 1) / 4).astype(np.float32)
W = rng.normal(size=(3, 3, 16, 16)).astype(np.float32) / 12


def with_ops(w, x, axis_name):
    y, _, _ = jax_mkl.batch_norm(jax_mkl.conv(x, w), activation="relu", axis_name=axis_name)
    return (jax_mkl.max_pool(y, 2, 2) ** 2).sum()


def stock(w, x, axis_name):
    def mean(values):
        local = values.mean((0, 1, 2))
        return lax.pmean(local, axis_name) if axis_name else local

    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    y -= mean(y)
    y = jax.nn.relu(y * lax.rsqrt(mean(y * y) + 1e-5))
    return (lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") ** 2).sum()


@functools.cache
def expected():
    return jax.jit(jax.grad(functools.partial(stock, axis_name=None), (0, 1)))(W, X)


def compiled_gradient(loss, mode):
    """The program and its operands."""
    if mode == "pmap":

        def gradient(w, x):
            dw, dx = jax.grad(loss, (0, 1))(w, x, "data")
            return lax.psum(dw, "data"), dx

        operands = W, X.reshape(4, 2, *X.shape[1:])
        mapped = jax.pmap(gradient, "data", in_axes=(None, 0), out_axes=(None, 0))
        return mapped.lower(*operands).compile(), functools.partial(mapped, *operands)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto if mode == "auto" else AxisType.Explicit,))
    specs = P(), P("data")
    whole = functools.partial(loss, axis_name=None)
    if mode == "shard_map":
        whole = jax.shard_map(
            lambda w, x: lax.psum(loss(w, x, "data"), "data"), in_specs=specs, out_specs=P()
        )
    operands = jax.device_put((W, X), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.grad(whole, (0, 1))).lower(*operands).compile()
    return compiled, functools.partial(compiled, *operands)


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map", "pmap"])
@pytest.mark.parametrize("way", ["ops", "accelerate", "enable"])
def test_no_all_gather_and_the_gradients_of_the_whole_batch(way, mode, native):
    wanted = expected()
    loss = {"ops": with_ops, "accelerate": jax_mkl.accelerate(stock), "enable": stock}[way]
    with contextlib.ExitStack() as stack:
        if way == "enable":
            jax_mkl.enable()
            stack.callback(jax_mkl.disable)
        compiled, run = compiled_gradient(loss, mode)
        gradients = run()
    targets = set(targets_in(compiled))
    assert {"conv", "fused_conv"} & targets
    assert {"conv_filter_grad", "max_pool_backward"} <= targets
    assert "all-gather" not in compiled.as_text()
    for actual, right in zip(gradients, wanted, strict=True):
        np.testing.assert_allclose(np.reshape(actual, right.shape), right, rtol=1e-3, atol=2e-3)
