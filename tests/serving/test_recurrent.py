"""LSTMs and GRUs whose hidden weights are packed once."""

from functools import partial

import jax
import numpy as np
import pytest

import jax_mkl
from jax_mkl.core.backend import using
from jax_mkl.sweep.recurrent import SHARINGS
from tests.recurrent.support import FEATURES, GATES, STEPS, ours, sample, stock
from tests.serving.support import assert_close, counting_new_bytes, drawn
from tests.support import call_target, custom_calls, targets_in


def layer(op, hidden):
    width = GATES[op] * hidden
    biases = [drawn(width, seed=seed) for seed in range(1 + (op == "gru"))]
    return [drawn(FEATURES, width), drawn(hidden, width), *biases]


def examples(batch, hidden):
    lengths = np.resize(np.int32([STEPS, 2, 0]), batch)
    return sample(batch, STEPS, FEATURES), sample(batch, hidden), lengths


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("op", "hidden", "batch", "sharing"),
    [
        # Several blocks each way, and a last part that is shorter than the others.
        ("lstm", 592, 1, "by units"),
        ("gru", 80, 5, "by units"),
        ("gru", 48, 9, "by examples"),
    ],
)
def test_each_way_of_sharing_reads_packed_weights(op, hidden, batch, sharing):
    weights, arguments = layer(op, hidden), examples(batch, hidden)
    with using(SHARINGS[sharing]):
        frozen = jax_mkl.freeze(partial(ours, weights), *arguments)
    assert "packed_recurrence" in custom_calls(frozen, *arguments)
    assert_close(frozen(*arguments), jax.jit(stock)(weights, *arguments))


def test_all_shapes_share_one_copy_of_the_weights():
    weights, arguments = layer("lstm", 128), examples(3, 128)
    with counting_new_bytes() as held:
        frozen = jax_mkl.freeze(partial(ours, weights), *examples(1, 128))
        mapped = jax.jit(jax.vmap(frozen)).lower(*arguments).compile()
        assert held() < 1.2 * weights[1].nbytes
    assert "packed_recurrence" in targets_in(mapped)
    assert_close(mapped(*arguments), jax.jit(stock)(weights, *arguments))


def test_units_that_do_not_fill_blocks_are_packed_at_each_call():
    weights, arguments = layer("lstm", 20), examples(2, 20)
    frozen = jax_mkl.freeze(partial(ours, weights), *arguments)
    assert "recurrence" in custom_calls(frozen, *arguments)
    assert_close(frozen(*arguments), jax.jit(stock)(weights, *arguments))


@pytest.mark.wrong_calls
@pytest.mark.parametrize(("hidden", "dtype"), [(20, np.float32), (16, np.float16)])
def test_the_target_refuses_weights_that_cannot_have_been_packed(hidden, dtype):
    shapes = [(3, 4 * hidden), (hidden,), (hidden, 4 * hidden), (4 * hidden,), (3, hidden)]
    projected, h, w, bias, y = (np.zeros(shape, dtype) for shape in shapes)
    names = ("cell", "inner_axes", "reverse", "holds", "cell_states", "workspace")
    operands = [projected, np.ones(3, np.uint8), h, h, w, bias]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="packed w must be float32"):
        call_target(
            "packed_recurrence", operands, [y, h, h], dict.fromkeys(names, 0) | {"version": 1}
        )
