"""One LSTM or GRU layer over 100 steps, with the gradients of its input and its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.suite import JAX_MKL, PYTORCH, XLA, Suite, Task
from benchmarks.suites._one_line import ENABLE, StockRow
from benchmarks.tasks import jax_export, jax_task, jax_with_gradients, random_array

_STEPS = 100
# Flax's letters for the gates, in the order that PyTorch has them.
_GATES = {"LSTM": "ifgo", "GRU": "rzn"}


@dataclass(frozen=True)
class Layer(StockRow):
    """The input has as many features as there are hidden units.

    Results are compared as `y` and the gradients of `x`, the two matrices and the input's bias.
    """

    cell: str
    batch: int
    hidden: int
    tolerance: float = 2e-4

    @property
    def name(self) -> str:
        return f"{self.cell}, batch {self.batch}, {self.hidden} hidden"

    def _arrays(self) -> list[np.ndarray]:
        """The cotangent, `x`, both matrices and the bias, scaled as at initialisation."""
        sequence, width = (self.batch, _STEPS, self.hidden), len(_GATES[self.cell]) * self.hidden
        shapes = [(self.hidden, width), (self.hidden, width), (width,)]
        parameters = (random_array(s, seed) * self.hidden**-0.5 for seed, s in enumerate(shapes, 2))
        return [random_array(sequence, 1), random_array(sequence), *parameters]

    def jax_mkl(self) -> list[Task]:
        import jax_mkl

        op = getattr(jax_mkl, self.cell.lower())
        return [jax_task(jax_with_gradients(lambda *arrays: op(*arrays)[0]), *self._arrays())]

    def xla(self) -> list[Task]:
        import flax.linen as nn

        dy, x, *matrices_and_bias = self._arrays()
        gates, is_lstm = _GATES[self.cell], self.cell == "LSTM"
        # Flax has a dense layer for each gate and side, and an LSTM's bias is on the hidden side.
        places = [("i", "kernel"), ("h", "kernel"), ("h" if is_lstm else "i", "bias")]
        params: dict[str, dict[str, np.ndarray]] = {s + gate: {} for s in "ih" for gate in gates}
        for (side, name), whole in zip(places, matrices_and_bias, strict=True):
            for gate, part in zip(gates, np.split(whole, len(gates), -1), strict=True):
                params[side + gate][name] = part
        if not is_lstm:
            params["hn"]["bias"] = np.zeros(self.hidden, np.float32)

        def export(result: Any) -> list[np.ndarray]:
            y, dx, grads = result
            parts = ([grads[side + gate][name] for gate in gates] for side, name in places)
            return jax_export([y, dx, *(np.concatenate(part, -1) for part in parts)])

        def task(cell: Callable[[int], Any]) -> Task:
            def layer(x: Any, params: Any) -> Any:
                return nn.RNN(cell(self.hidden)).apply({"params": {"cell": params}}, x)

            timed = jax_task(jax_with_gradients(layer), dy, x, params)
            return Task(
                timed.run, export, f"{cell.__name__}, {timed.detail}", timed.compile_seconds
            )

        return list(map(task, [nn.OptimizedLSTMCell, nn.LSTMCell] if is_lstm else [nn.GRUCell]))

    def pytorch(self) -> list[Task]:
        import torch

        dy, x, w_input, w_hidden, bias = map(torch.from_numpy, self._arrays())

        def task(batch_first: bool) -> Task:
            def laid_out(sequence: Any) -> Any:
                return sequence if batch_first else sequence.transpose(0, 1)

            layer = getattr(torch.nn, self.cell)(self.hidden, self.hidden, batch_first=batch_first)
            values = w_input.T, w_hidden.T, bias, torch.zeros_like(bias)
            layer.load_state_dict(dict(zip(layer.state_dict(), values, strict=True)))
            cotangent, source = (laid_out(array).contiguous().clone() for array in (dy, x))
            inputs = [source.requires_grad_(), *layer.parameters()]

            def run() -> Any:
                y, _ = layer(source)
                return y, *torch.autograd.grad(y, inputs, cotangent)

            def export(result: Any) -> list[np.ndarray]:
                y, dx, dw_input, dw_hidden, dbias, _ = result
                tensors = laid_out(y), laid_out(dx), dw_input.T, dw_hidden.T, dbias
                return [tensor.detach().numpy() for tensor in tensors]

            return Task(run, export, "batch-major" if batch_first else "time-major")

        return [task(batch_first=True), task(batch_first=False)]


SUITE = Suite(
    "Recurrent layers, forward and gradients",
    [
        Layer(cell, batch, hidden)
        for cell in _GATES
        for batch in (1, 16, 64)
        for hidden in (64, 256, 512)
    ],
    peers=(ENABLE, JAX_MKL, XLA, PYTORCH),
    ours=ENABLE,
)
