"""A convolution after a nearest-neighbour upsampling, against stock JAX."""

import jax
import jax.numpy as jnp
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jax_mkl
from tests.rewrite.comparing import cases, check, check_transformed, conv, normal

X, W = normal(4, 8, 9, 16), normal(3, 3, 16, 16) / 12
JOINED = "conv_input_grad+upsampling"


def doubled(x, method="nearest", factor=2):
    return jax.image.resize(x, (len(x), *(factor * n for n in x.shape[1:3]), x.shape[3]), method)


def channels_first(x, w):
    def one(image):
        image = jnp.pad(image.repeat(2, 1).repeat(2, 2), [(0, 0), (1, 0), (2, 1)])
        return lax.conv(image[None], w.transpose(3, 2, 0, 1), (1, 1), "VALID")[0]

    return jax.vmap(one)(jnp.moveaxis(x, -1, 1))


def strided(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


@cases(
    layer=(
        lambda x, w: jax.nn.silu((conv(doubled(x), w) + w[0, 0, 0]) * w[0, 0, 1]),
        [f"{JOINED}+bias+scale+silu"],
    ),
    channels_first=(channels_first, [f"{JOINED}+padding"]),
    read_twice=(lambda x, w: conv(y := doubled(x), w) + y, ["resize", f"{JOINED}+residual"]),
    linear=(lambda x, w: conv(doubled(x, "linear"), w), ["resize", "conv"]),
    strided=(lambda x, w: strided(doubled(x), w), ["resize", "conv"]),
    one_tap=(lambda x, w: conv(doubled(x), w[:1, :1]), ["resize", "conv"]),
    few_pixels=(lambda x, w: conv(doubled(x[:3]), w), ["resize", "conv"]),
)
def test_spellings(function, expected):
    with jax_mkl.backend("native"):
        assert check(function, X, W) == expected


@settings(max_examples=6)
@given(
    st.tuples(st.integers(2, 4), st.integers(1, 3)),
    st.tuples(st.integers(2, 5), st.integers(2, 3)),
    st.lists(st.tuples(st.integers(-2, 5), st.integers(-2, 5)), min_size=2, max_size=2),
    st.sampled_from([(4, 8, 9), (30, 3, 3)]),
)
def test_any_factors_windows_and_padding(factors, window, padding, shape):
    def function(x, w):
        size = shape[0], *(n * factor for n, factor in zip(shape[1:], factors, strict=True)), 5
        # Enough padding that some windows fit.
        sides = [(low, max(high, 5 - low)) for low, high in padding]
        return conv(jax.image.resize(x, size, "nearest"), w, sides)

    with jax_mkl.backend("native"):
        assert check(function, normal(*shape, 5), normal(*window, 5, 7)) == [JOINED]


def test_second_order_and_mapped_weights():
    assert "resize" not in check_transformed(lambda x, w: conv(doubled(x), w) / 4, X, W)


def test_winograd_and_half_types_keep_the_window():
    def function(x, w):
        return conv(doubled(x), w)

    halves = (array.astype(jnp.bfloat16) for array in (X, W))
    assert jax_mkl.explain(function, *halves)[-1].op == "conv"
    assert jax_mkl.explain(jax_mkl.accelerate(function, winograd=True), X, W)[-1].op == "conv"
