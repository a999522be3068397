"""The recurrence and its derivatives in plain lax: their meaning, and their fallback.

    forward(projected, mask, *state, w, bias) -> outputs, and the workspace if it is asked for
    tangent(gates, mask, extra, previous, *drives, *state's tangents, w) -> the outputs' tangents
    backward(gates, mask, extra, previous, *outputs' cotangents, w) -> (*drives, *state)

The outputs are ``y``, the last state, and perhaps the cell states. The workspace is three
sequences, which are zero at masked steps: the ``gates`` after their activations; ``extra``, which
is the cell state that enters an LSTM's step, or the hidden product of a GRU's ``n``; and
``previous``, the hidden state that enters the step. ``drives`` are the tangents of the sums that
feed the gates, without the part that comes through the state.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mkl.core.arguments import accumulator
from jax_mkl.core.custom_call import Shaped
from jax_mkl.ops.recurrent import packed
from jax_mkl.ops.recurrent.recurrence import Cell, Recurrence, instance_axes

Arrays = Sequence[jax.Array]


def _sequence(model: Shaped, features: int, dtype: Any) -> Shaped:
    return jax.ShapeDtypeStruct((*model.shape[:-1], features), dtype)


def _state(sequence: Shaped, w: Shaped, recurrence: Recurrence) -> list[Shaped]:
    shape = recurrence.state_shape(sequence, w.shape[-2])
    return [jax.ShapeDtypeStruct(shape, w.dtype)] * recurrence.cell.states


def tangent_results(*operands: Shaped, recurrence: Recurrence) -> list[Shaped]:
    gates, w = operands[0], operands[-1]
    y = _sequence(gates, w.shape[-2], w.dtype)
    return [y, *_state(gates, w, recurrence), *[y] * recurrence.cell_states]


def forward_results(*operands: Shaped, recurrence: Recurrence, workspace: bool) -> list[Shaped]:
    outputs = tangent_results(*operands[:-1], recurrence=recurrence)
    y = outputs[0]
    wide = [_sequence(y, like.shape[-1], accumulator(y.dtype)) for like in (operands[0], y)]
    return [*outputs, *wide, y] if workspace else outputs


def backward_results(*operands: Shaped, recurrence: Recurrence) -> list[Shaped]:
    gates, w = operands[0], operands[-1]
    drive = _sequence(gates, w.shape[-1], w.dtype)
    return [*[drive] * recurrence.cell.drives, *_state(gates, w, recurrence)]


def _widened(arrays: Arrays) -> list[jax.Array]:
    return [array.astype(accumulator(array.dtype)) for array in arrays]


def _rounded(arrays: Arrays, results: Sequence[Shaped]) -> list[jax.Array]:
    return [array.astype(result.dtype) for array, result in zip(arrays, results, strict=True)]


def _where(live: jax.Array, arrays: Arrays, others: Arrays | None = None) -> list[jax.Array]:
    fills: Sequence[Any] = others or [0] * len(arrays)
    pairs = zip(arrays, fills, strict=True)
    return [jnp.where(live[..., None], array, other) for array, other in pairs]


def _times(h: jax.Array, w: jax.Array) -> jax.Array:
    instances = tuple(range(instance_axes(w)))
    return lax.dot_general(h, w, (((h.ndim - 1,), (w.ndim - 2,)), (instances, instances)))


def _over_time(
    step: Callable[..., tuple[Any, Arrays]],
    state: Arrays,
    sequences: Arrays,
    axis: int,
    reverse: bool,
) -> tuple[Arrays, Arrays]:
    steps = [jnp.moveaxis(sequence, axis, 0) for sequence in sequences]
    state, stacked = lax.scan(step, list(state), steps, reverse=reverse)
    return state, [jnp.moveaxis(sequence, 0, axis) for sequence in stacked]


def _advance(
    live: jax.Array, new: Arrays, old: Arrays, recurrence: Recurrence
) -> tuple[Arrays, Arrays]:
    """The state after a step, and what the step adds to ``y`` and to the cell states."""
    state = _where(live, new, old)
    shown = state if recurrence.holds else _where(live, new)
    return state, shown[: 1 + recurrence.cell_states]


def _lstm(x: jax.Array, product: jax.Array, _: jax.Array, c: jax.Array) -> tuple[Arrays, ...]:
    i, f, g, o = jnp.split(x + product, 4, -1)
    i, f, g, o = lax.logistic(i), lax.logistic(f), jnp.tanh(g), lax.logistic(o)
    new = f * c + i * g
    return [o * jnp.tanh(new), new], [jnp.concatenate([i, f, g, o], -1), c]


def _gru(x: jax.Array, product: jax.Array, h: jax.Array) -> tuple[Arrays, ...]:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(product, 3, -1)
    r, z = lax.logistic(xr + hr), lax.logistic(xz + hz)
    n = jnp.tanh(xn + r * hn)
    return [(1 - z) * n + z * h], [jnp.concatenate([r, z, n], -1), hn]


def forward(
    projected: jax.Array,
    mask: jax.Array,
    *rest: jax.Array,
    recurrence: Recurrence,
    workspace: bool,
) -> list[jax.Array]:
    *state, w, bias = _widened(rest)
    w = packed.unpack(w) if recurrence.packed else w
    bias = jnp.expand_dims(bias, range(instance_axes(w), state[0].ndim - 1))
    cell: Callable[..., Any] = _lstm if recurrence.cell is Cell.LSTM else _gru

    def step(old: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        x, live = inputs
        # Were a NaN computed and then dropped, it would still reach the derivatives.
        x, *entering = _where(live, [x.astype(w.dtype), *old])
        new, saved = cell(x, _times(entering[0], w) + bias, *entering)
        kept, shown = _advance(live, new, old, recurrence)
        return kept, [*shown, *_where(live, [*saved, entering[0]] * workspace)]

    axis = recurrence.time_axis(projected)
    last, (y, *others) = _over_time(step, state, [projected, mask], axis, recurrence.reverse)
    results = forward_results(projected, mask, *rest, recurrence=recurrence, workspace=workspace)
    return _rounded([y, *last, *others], results)


def _lstm_tangent(saved: Arrays, drives: Arrays, product: jax.Array, dstate: Arrays) -> Arrays:
    (i, f, g, o), c = jnp.split(saved[0], 4, -1), saved[1]
    di, df, dg, do = jnp.split(drives[0] + product, 4, -1)
    squashed = jnp.tanh(f * c + i * g)
    dc = f * dstate[1] + c * f * (1 - f) * df + g * i * (1 - i) * di + i * (1 - g) * (1 + g) * dg
    return [squashed * o * (1 - o) * do + o * (1 - squashed) * (1 + squashed) * dc, dc]


def _gru_tangent(saved: Arrays, drives: Arrays, product: jax.Array, dstate: Arrays) -> Arrays:
    (r, z, n), hn, h = jnp.split(saved[0], 3, -1), saved[1], saved[2]
    dxr, dxz, dxn = jnp.split(drives[0], 3, -1)
    dhr, dhz, dhn = jnp.split(drives[1] + product, 3, -1)
    dn = (1 - n) * (1 + n) * (dxn + r * dhn + hn * r * (1 - r) * (dxr + dhr))
    return [(1 - z) * dn + z * dstate[0] + (h - n) * z * (1 - z) * (dxz + dhz)]


def _tangent_step(
    w: jax.Array, recurrence: Recurrence, known: Arrays, dstate: Arrays, drives: Arrays
) -> tuple[Arrays, Arrays]:
    gates, live, *others = known
    cell = _lstm_tangent if recurrence.cell is Cell.LSTM else _gru_tangent
    entering = _where(live, dstate)
    saved, drives = _widened([gates, *others]), _where(live, _widened(drives))
    return _advance(live, cell(saved, drives, _times(entering[0], w), entering), dstate, recurrence)


def tangent(*operands: jax.Array, recurrence: Recurrence) -> list[jax.Array]:
    sequences = 4 + recurrence.cell.drives
    *dstate, w = _widened(operands[sequences:])

    def step(old: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        return _tangent_step(w, recurrence, inputs[:4], old, inputs[4:])

    axis = recurrence.time_axis(operands[0])
    last, (dy, *others) = _over_time(step, dstate, operands[:sequences], axis, recurrence.reverse)
    return _rounded([dy, *last, *others], tangent_results(*operands, recurrence=recurrence))


def backward(*operands: jax.Array, recurrence: Recurrence) -> list[jax.Array]:
    end = 5 + recurrence.cell.states
    *dlast, w = _widened([*operands[5:end], operands[-1]])

    def step(dstate: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        # The step is linear, so it has the same transpose at any point.
        linear = partial(_tangent_step, w, recurrence, inputs[:4])
        _, transposed = jax.vjp(linear, dstate, [inputs[0]] * recurrence.cell.drives)
        earlier, drives = transposed((dstate, _widened(inputs[4:])))
        return earlier, drives

    axis, sequences = recurrence.time_axis(operands[0]), [*operands[:5], *operands[end:-1]]
    dstate, drives = _over_time(step, dlast, sequences, axis, not recurrence.reverse)
    return _rounded([*drives, *dstate], backward_results(*operands, recurrence=recurrence))
