"""The kernels that a frozen model's float32 and half-type layers take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mkl
from jax_mkl.ops.conv import routes
from tests.serving.support import assert_close, conv, drawn, images
from tests.support import custom_calls

WIDEN, DEPTHWISE, NARROW = drawn(1, 1, 16, 48), drawn(3, 3, 1, 48), drawn(1, 1, 48, 16)
WINDOW, HEAD = drawn(3, 3, 32, 48), drawn(48, 80)


def inverted_residual(x):
    """Also gives the widened input."""
    wide = jax.nn.relu6(conv(x, WIDEN))
    return x + conv(jax.nn.relu6(conv(wide, DEPTHWISE, feature_group_count=48)), NARROW), wide


def test_a_depthwise_layer_is_joined_with_its_neighbours():
    x = images(2, 20, 16)
    frozen = jax_mkl.freeze(lambda x: inverted_residual(x)[0], x)
    assert custom_calls(frozen, x) == ["conv_chain"]
    assert_close(frozen(x), inverted_residual(x)[0])
    *earlier, row = frozen.explain()
    assert [each.layer for each in frozen.explain()] == [0, 1, 2]
    assert [each.kernel for each in earlier] == ["in the layers beside it"] * 2
    assert row.kernel.startswith("banded_loops")
    assert row.fused == ("residual", "earlier conv", "earlier depthwise conv")


def test_a_result_that_is_read_again_stays_out_of_the_chain():
    x = images(2, 20, 16)
    frozen = jax_mkl.freeze(inverted_residual, x)
    assert custom_calls(frozen, x) == ["packed_conv", "conv_chain"]
    assert_close(frozen(x), inverted_residual(x))


@pytest.mark.parametrize("winograd", [False, True])
def test_winograd_follows_the_keyword(winograd):
    x = images(1, 16)
    frozen = jax_mkl.freeze(lambda x: conv(x, WINDOW), x, winograd=winograd)
    assert frozen.explain()[0].kernel.startswith("winograd" if winograd else "packed")
    assert_close(frozen(x), conv(x, WINDOW))


def network(x, window=WINDOW, head=HEAD):
    return jax.nn.relu(conv(x, window)) @ head


@pytest.mark.parametrize("natively", [False, True])
def test_bfloat16_is_packed_unless_the_processor_multiplies_it(monkeypatch, native, natively):
    monkeypatch.setattr(routes, "multiplies_natively", lambda _: natively)
    x = images(1)
    frozen = jax_mkl.freeze(network, x, dtype=jnp.bfloat16)
    assert custom_calls(frozen, x) == ["conv" if natively else "packed_conv"] * 2
    assert {row.dtype.name for row in frozen.explain()} == {"bfloat16"}
    # With packed weights, nothing else is rounded.
    rounded = (w.astype(jnp.bfloat16).astype(np.float32) for w in (WINDOW, HEAD))
    assert_close(frozen(x), network(x, *rounded), 2e-2 if natively else 2e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_model_in_a_half_type_is_packed_as_it_is(monkeypatch, dtype):
    monkeypatch.setattr(routes, "multiplies_natively", lambda _: False)
    x, *weights = (array.astype(dtype) for array in (images(1), WINDOW, HEAD))
    frozen = jax_mkl.freeze(lambda x: network(x, *weights), x)
    assert custom_calls(frozen, x) == ["packed_conv"] * 2
    expected = network(*(array.astype(np.float32) for array in (x, *weights)))
    assert_close(frozen(x), expected.astype(dtype), 2 * float(jnp.finfo(dtype).eps))
