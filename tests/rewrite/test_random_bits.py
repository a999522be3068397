"""Random numbers under `accelerate` are stock JAX's, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import random
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.ops.random_bits import random_bits
from tests.rewrite.comparing import QUICKLY, cases, normal
from tests.support import call_target, run, targets_in

SHAPE = (3, 107, 109)


def is_replaced(function, *args):
    """The results must be the same either way."""
    compiled = jax.jit(jax_mkl.accelerate(function)).lower(*args).compile(QUICKLY)
    stock = jax.jit(lambda *args: function(*args)).lower(*args).compile(QUICKLY)
    np.testing.assert_array_equal(compiled(*args), stock(*args), strict=True)
    return "threefry" in targets_in(compiled)


def dropout_gradient(key):
    def loss(x):
        return (jnp.where(random.bernoulli(key, 0.9, SHAPE), x, 0) ** 2).sum()

    return jax.grad(jax.checkpoint(loss))(normal(*SHAPE))


def in_the_older_order(key):
    with jax.threefry_partitionable(False):
        return random.bits(key, SHAPE)


@cases(
    dropout=(dropout_gradient, True),
    raw_key=(lambda key: random.uniform(random.key_data(key), SHAPE), True),
    bytes=(lambda key: random.bits(key, SHAPE, np.uint8), True),
    mapped=(
        lambda key: jax.vmap(lambda k: random.bits(k, SHAPE, np.uint16))(random.split(key)),
        True,
    ),
    few=(lambda key: random.bits(key, (99,)), False),
    one_for_each_key=(lambda key: jax.vmap(random.bits)(random.split(key, 2**15)), False),
    other_generator=(lambda key: random.bits(random.key(1, impl="rbg"), SHAPE), False),
    older_order=(in_the_older_order, False),
)
def test_draws(function, expected):
    assert is_replaced(function, random.key(2**31 - 5)) == expected


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_still_makes_its_own_part(kind):
    def draw(key):
        if kind == AxisType.Explicit:
            return random.bits(key, (8, 2**13), out_sharding=P("devices"))
        return jax.lax.with_sharding_constraint(random.bits(key, (8, 2**13)), P("devices"))

    with jax.set_mesh(jax.make_mesh((4,), ("devices",), axis_types=(kind,))):
        assert not is_replaced(draw, random.key(0))


@pytest.mark.kernel
@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1), st.integers(1, 20_000))
def test_the_kernel_against_stock_jax(high, low, count):
    keys = np.array([[high, low], [2**32 - 1, high]], np.uint32)
    with jax_mkl.backend("native"):
        (bits,) = run(lambda keys: random_bits(keys, shape=(count,)), keys)
    # An element's bits depend only on its key and its place.
    expected = [random.bits(key, (20_000,))[:count] for key in keys]
    np.testing.assert_array_equal(bits, expected)


@pytest.mark.parametrize(
    ("keys", "bits"),
    [((3,), (8,)), ((), (8,)), ((4, 2), (3, 8)), ((4, 2), ())],
)
def test_the_target_checks_its_buffers(keys, bits):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"threefry: .*must be"):
        call_target(
            "threefry", [np.ones(keys, np.uint32)], [np.ones(bits, np.uint32)], {"version": 1}
        )
