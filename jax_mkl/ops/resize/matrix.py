"""The interpolation matrix of one axis, which holds only its nonzero entries."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Matrix:
    """Each output is the weighted sum of its taps. It is hashable, so an op can carry it.

    The arrays have one entry for each tap, ordered by output and then by input.
    """

    input_size: int
    output_size: int
    outputs: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray  # float64, and never zero

    @staticmethod
    def of_taps(
        sizes: tuple[int, int], outputs: np.ndarray, inputs: np.ndarray, weights: np.ndarray
    ) -> "Matrix":
        """``sizes`` are the input's and the output's. Taps come in any order, and repeats add."""
        input_size, output_size = sizes
        places, which = np.unique(outputs * input_size + inputs, return_inverse=True)
        sums = np.bincount(which.ravel(), weights.ravel(), len(places))
        outputs, inputs = np.divmod(places[sums != 0], input_size)
        return Matrix(input_size, output_size, outputs, inputs, sums[sums != 0])

    @staticmethod
    def selecting(input_size: int, indices: np.ndarray) -> "Matrix":
        count = len(indices)
        return Matrix(input_size, count, np.arange(count), indices.astype(np.int64), np.ones(count))

    @cached_property
    def transposed(self) -> "Matrix":
        order = np.argsort(self.inputs, kind="stable")
        taps = self.inputs[order], self.outputs[order], self.weights[order]
        return Matrix(self.output_size, self.input_size, *taps)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many taps each output has."""
        return np.bincount(self.outputs, minlength=self.output_size)

    @cached_property
    def selects(self) -> bool:
        """Whether each output is a copy of one input."""
        return bool(np.all(self.counts == 1) and np.all(self.weights == 1))

    @cached_property
    def repeats(self) -> bool:
        """Whether it gives each input in turn, and all equally often."""
        copies, rest = divmod(self.output_size, self.input_size)
        return self.selects and not rest and np.array_equal(self.inputs, self.outputs // copies)

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """Inputs and weights as (outputs, taps), filled up with an input past the end."""
        is_tap = np.arange(self.counts.max(initial=1)) < self.counts[:, None]
        inputs, weights = np.full(is_tap.shape, self.input_size, np.int32), np.zeros(is_tap.shape)
        inputs[is_tap], weights[is_tap] = self.inputs, self.weights
        return inputs, weights

    @cached_property
    def _name(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for array in (self.outputs, self.inputs, self.weights):
            digest.update(array.tobytes())
        return f"Matrix({self.input_size} to {self.output_size}, {digest.hexdigest()})"

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Matrix) and self._name == other._name
