"""LSTM and GRU layers in float64 NumPy, with backpropagation through time written out."""

from collections.abc import Callable, Sequence

import numpy as np

Arrays = Sequence[np.ndarray]
# From the new state's cotangents to those of the input product, the hidden product and the state.
Pullback = Callable[[Arrays], tuple[np.ndarray, np.ndarray, Arrays]]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _lstm(x: np.ndarray, product: np.ndarray, state: Arrays) -> tuple[Arrays, Pullback]:
    sums = np.split(x + product, 4, -1)
    i, f, g, o = _sigmoid(sums[0]), _sigmoid(sums[1]), np.tanh(sums[2]), _sigmoid(sums[3])
    c = f * state[1] + i * g

    def pullback(cotangents: Arrays) -> tuple[np.ndarray, np.ndarray, Arrays]:
        dh, dc = cotangents
        dc = dc + dh * o * (1 - np.tanh(c) ** 2)
        di, df, do = dc * g * (i - i**2), dc * state[1] * (f - f**2), dh * np.tanh(c) * (o - o**2)
        dsums = np.concatenate([di, df, dc * i * (1 - g**2), do], -1)
        return dsums, dsums, [np.zeros_like(dh), dc * f]

    return [o * np.tanh(c), c], pullback


def _gru(x: np.ndarray, product: np.ndarray, state: Arrays) -> tuple[Arrays, Pullback]:
    (xr, xz, xn), (hr, hz, hn), (h,) = np.split(x, 3, -1), np.split(product, 3, -1), state
    r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
    n = np.tanh(xn + r * hn)

    def pullback(cotangents: Arrays) -> tuple[np.ndarray, np.ndarray, Arrays]:
        (dh,) = cotangents
        dn = dh * (1 - z) * (1 - n**2)
        both = [dn * hn * (r - r**2), dh * (h - n) * (z - z**2)]
        return np.concatenate([*both, dn], -1), np.concatenate([*both, dn * r], -1), [dh * z]

    return [n + z * (h - n)], pullback


class Layer:
    """``x`` is ``(batch, time, features)``, and ``mask`` says which of its steps are taken.

    ``state`` has two arrays for an LSTM and one for a GRU. ``history`` has each of them after every
    step, taken or not.
    """

    def __init__(
        self, x: np.ndarray, weights: Arrays, state: Arrays, mask: np.ndarray, reverse: bool
    ) -> None:
        """``weights`` are ``w_input``, ``w_hidden``, ``bias_input`` and ``bias_hidden``."""
        self._x, self._mask = x.astype(np.float64), mask
        self._weights = w_input, w_hidden, bias_input, bias_hidden = [
            w.astype(np.float64) for w in weights
        ]
        self.state = [part.astype(np.float64) for part in state]
        self.history = [np.zeros((*mask.shape, len(w_hidden))) for _ in state]
        self._tape = []
        for t in range(x.shape[1])[:: -1 if reverse else 1]:
            rows = mask[:, t]
            old = [part[rows] for part in self.state]
            products = self._x[rows, t] @ w_input + bias_input, old[0] @ w_hidden + bias_hidden
            new, pullback = (_lstm if len(state) == 2 else _gru)(*products, old)
            for part, value, history in zip(self.state, new, self.history, strict=True):
                part[rows] = value
                history[:, t] = part
            self._tape.append((t, old[0], pullback))
        self.y = np.where(mask[..., None], self.history[0], 0)

    def gradients(self, dhistory: Arrays, dstate: Arrays) -> list[np.ndarray]:
        """Those of ``x``, the weights and the first state. ``dhistory`` may lack the cells'."""
        dx, dweights = np.zeros_like(self._x), list(map(np.zeros_like, self._weights))
        dstate = [part.astype(np.float64) for part in dstate]
        for t, h, pullback in reversed(self._tape):
            for part, cotangent in zip(dstate, dhistory, strict=False):
                part += cotangent[:, t].astype(np.float64)
            rows = self._mask[:, t]
            dinput, dhidden, direct = pullback([part[rows] for part in dstate])
            for part, value in zip(dstate, direct, strict=True):
                part[rows] = value
            dstate[0][rows] += dhidden @ self._weights[1].T
            dx[rows, t] = dinput @ self._weights[0].T
            terms = self._x[rows, t].T @ dinput, h.T @ dhidden, dinput.sum(0), dhidden.sum(0)
            for total, term in zip(dweights, terms, strict=True):
                total += term
        return [dx, *dweights, *dstate]
