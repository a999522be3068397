"""A frozen model's program for one signature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_mkl.serving.report import CALLED, FrozenExplanation

_NO_DERIVATIVE = (
    "A frozen model has no derivative, since its weights are folded and packed for inference. "
    "Differentiate the model itself, under jax_mkl.accelerate, or put jax.lax.stop_gradient round "
    "the frozen model's arguments."
)

# (the weights, the call's arrays) -> the result's leaves.
Function = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


@dataclass(frozen=True, eq=False)
class Prepared:
    function: Function  # From `compiled`.
    # They are arguments, since XLA would copy constants into the program for each shape.
    weights: tuple[jax.Array, ...]
    result_structure: Any
    explain: Callable[[], FrozenExplanation]

    def __call__(self, arrays: Sequence[Any]) -> Any:
        return self.result_structure.unflatten(self.function(self.weights, arrays))


# It stands before the model and not round it, since JAX cannot lower a `Ref` inside one.
@jax.custom_jvp
def _without_derivative(arrays: Sequence[Any]) -> Sequence[Any]:
    return arrays


@_without_derivative.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(_NO_DERIVATIVE)


def compiled(function: Function) -> Function:
    def frozen(weights: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        with jax.named_scope(CALLED):
            return function(weights, _without_derivative(arrays))

    return jax.jit(frozen)
