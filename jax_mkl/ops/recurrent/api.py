"""The LSTM and GRU layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mkl.core import sharding
from jax_mkl.core.arguments import (
    broadcast_to,
    broadcastable,
    flag,
    float_dtype,
    parse_lengths,
    real_array,
)
from jax_mkl.ops.conv import primitives as dense
from jax_mkl.ops.conv.geometry import DENSE
from jax_mkl.ops.recurrent.projected import Outputs, recur
from jax_mkl.ops.recurrent.recurrence import Cell


def lstm(
    x: ArrayLike,
    w_input: ArrayLike,
    w_hidden: ArrayLike,
    bias: ArrayLike | None = None,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """A long short-term memory layer. Gives every step's output, and the last state ``(h, c)``.

    Args:
        x: ``(..., time, features)``.
        w_input: ``(features, 4 * hidden)``, with the gates in the order ``i, f, g, o``.
        w_hidden: ``(hidden, 4 * hidden)``.
        bias: ``(4 * hidden,)``. None means 0.
        state: ``(h, c)``, each of which broadcasts to ``(..., hidden)``. None means zeros.
        lengths: Integers that broadcast to the batch axes. Past its length, a sequence's output
            is 0 and its state stays.
        reverse: Runs each sequence backwards within its own length.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> x, w_input, w_hidden = jnp.ones((2, 7, 3)), jnp.ones((3, 20)), jnp.ones((5, 20))
        >>> y, (h, c) = jax_mkl.lstm(x, w_input, w_hidden, lengths=[7, 4])
        >>> y.shape, c.shape, bool((y[1, 3] == h[1]).all()), bool((y[1, 4:] == 0).all())
        ((2, 7, 5), (2, 5), True, True)
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        got = f"an array of shape {state.shape}" if hasattr(state, "shape") else repr(state)
        raise TypeError(f"lstm: state must be a pair (h, c), got {got}")
    states = {} if state is None else {"state[0]": state[0], "state[1]": state[1]}
    biases = {"bias": bias, "bias_hidden": None}
    y, (h, c), _ = _checked(Cell.LSTM, x, w_input, w_hidden, biases, states, lengths, reverse)
    return y, (h, c)


def gru(
    x: ArrayLike,
    w_input: ArrayLike,
    w_hidden: ArrayLike,
    bias_input: ArrayLike | None = None,
    bias_hidden: ArrayLike | None = None,
    state: ArrayLike | None = None,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """A layer of gated recurrent units. Gives every step's output, and the last state.

    The arguments are those of ``lstm``, with three gates in the order ``r, z, n`` and a state of
    one array. ``r`` is applied after the hidden product and ``bias_hidden``.

    Example:
        >>> import jax.numpy as jnp, jax_mkl
        >>> zeros = jnp.zeros((1, 3))
        >>> y, h = jax_mkl.gru(jnp.ones((3, 1)), zeros, zeros, state=jnp.array([8.0]))
        >>> y.tolist(), h.tolist()
        ([[4.0], [2.0], [1.0]], [1.0])
    """
    states = {} if state is None else {"state": state}
    biases = {"bias_input": bias_input, "bias_hidden": bias_hidden}
    y, (h,), _ = _checked(Cell.GRU, x, w_input, w_hidden, biases, states, lengths, reverse)
    return y, h


def _checked(
    cell: Cell,
    x: Any,
    w_input: Any,
    w_hidden: Any,
    biases: dict[str, Any],
    states: dict[str, Any],
    lengths: Any,
    reverse: Any,
) -> Outputs:
    op = cell.name.lower()
    x, w_input = real_array(op, "x", x), real_array(op, "w_input", w_input)
    w_hidden = real_array(op, "w_hidden", w_hidden)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must be (..., time, features), got shape {x.shape}")
    if w_hidden.ndim != 2 or w_hidden.shape[1] != cell.gates * w_hidden.shape[0]:
        raise ValueError(
            f"{op}: w_hidden must be (hidden, {cell.gates} * hidden), got shape {w_hidden.shape}"
        )
    hidden, width = w_hidden.shape
    reason = f"x of shape {x.shape} and w_hidden of shape {w_hidden.shape}"
    if w_input.shape != (x.shape[-1], width):
        raise ValueError(
            f"{op}: w_input must have shape {(x.shape[-1], width)} for {reason}, got "
            f"{w_input.shape}"
        )
    vectors = [
        None if value is None else broadcastable(op, name, value, (width,), reason)
        for name, value in biases.items()
    ]
    shape = (*x.shape[:-2], hidden)
    state = [broadcastable(op, name, value, shape, reason) for name, value in states.items()]
    if lengths is not None:
        lengths = parse_lengths(op, "lengths", lengths)
        lengths = broadcastable(op, "lengths", lengths, x.shape[:-2], f"x of shape {x.shape}")
    outputs: Outputs = _layer(
        cell, flag(op, "reverse", reverse), x, (w_input, w_hidden), vectors, state, lengths
    )
    return outputs


def _mask(lengths: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    steps = jnp.expand_dims(jnp.arange(shape[-1], dtype=lengths.dtype), range(lengths.ndim))
    return jnp.broadcast_to(steps < lengths[..., None], shape)


@partial(jax.jit, static_argnums=(0, 1))
def _layer(
    cell: Cell,
    reverse: bool,
    x: jax.Array,
    weights: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    state: Sequence[jax.Array],
    lengths: jax.Array | None,
) -> Outputs:
    dtype = float_dtype(jnp.result_type(*jax.tree.leaves((x, weights, biases, state))))
    x, (w_input, w_hidden) = x.astype(dtype), (w.astype(dtype) for w in weights)
    hidden, width = w_hidden.shape
    bias, bias_hidden = (
        b if b is None else broadcast_to(b.astype(dtype), (width,)) for b in biases
    )
    state = [
        broadcast_to(part.astype(dtype), (*x.shape[:-2], hidden))
        for part in state or [jnp.zeros((), dtype)] * cell.states
    ]
    mask = None
    if lengths is not None:
        x, mask = sharding.align([x, _mask(lengths, x.shape[:-1])], [x.ndim - 2] * 2)
        # The padding may hold anything, and the gradient of w_input multiplies it.
        x = jnp.where(mask[..., None], x, 0)
    projected = dense.apply_filter(dense.forward, x, w_input, bias, geometry=DENSE)
    return recur(cell, projected, w_hidden, bias_hidden, state, mask=mask, reverse=reverse)
