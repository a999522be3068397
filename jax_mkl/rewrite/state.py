"""Tracing a call without losing what it does to Python objects.

The function gets its arguments themselves, not copies, so arrays enter the trace as constants and
all else is static. Whatever it stores in an object that it can reach is one more output of the
trace, and the real array is written there afterwards. That is how Flax NNX variables, Keras
variables and plain dictionaries end up as they would without us.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jax_mkl.core import compat
from jax_mkl.rewrite.reachable import Place, Reachable, write

_FLAX_ERRORS = ("TraceContextError", "JaxTransformError")
_ADVICE = (
    "jax_mkl.accelerate writes back the state that it can reach from the function's arguments, its "
    "closure and the globals that it names. Pass the module as an argument: "
    "accelerate(step)(model, optimizer, batch)."
)


def _substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    """Tuples cannot be written to, so they count as part of the place that holds them."""
    if not isinstance(value, tuple):
        return change(value)
    items = [_substitute(item, change) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return tuple.__new__(type(value), items)


def is_numpy_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"


def _as_jax(value: Any) -> Any:
    """NumPy would compute ``x.mean()`` itself, out of our sight."""
    return jnp.asarray(value) if is_numpy_array(value) and value.ndim else value


@dataclass(frozen=True)
class _Output:
    """Stands where a tracer stood, since none may outlive its trace."""

    index: int


class TracedCall:
    """``finish`` takes the outputs of ``jaxpr`` on ``consts``. Without it, ``undo`` must follow."""

    jaxpr: Any
    consts: list[Any]

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._before = Reachable(roots)
        # Flax lets an object be changed only under the trace that it was made in, which it notes.
        self._outer = get_opaque_trace_state()
        self._stored: list[tuple[Place, Any]] = []
        self._changed: list[Any] = []  # Holders that were there before the call.
        self._leaves: list[Any] = []
        self._structure: Any = None
        self.is_finished = False

    def stage(self, call: Callable[[], Any]) -> list[Any]:
        inner, trace = get_opaque_trace_state(), compat.current_trace()
        self._hand_over(self._before, self._outer, inner)
        outputs: list[Any] = []

        def as_output(value: Any) -> Any:
            if not compat.is_tracer_of(value, trace):
                return value
            outputs.append(value)
            return _Output(len(outputs) - 1)

        try:
            leaves, self._structure = jax.tree.flatten(call(), is_leaf=self._was_there)
            self._leaves = list(map(as_output, leaves))
        finally:
            after = Reachable([*self._roots, *self._leaves])
            for place, value in after.entries():
                if (marked := _substitute(value, as_output)) is not value:
                    write(place, marked)
                    self._stored.append((place, marked))
                    self._changed += self._older_holder(place, after)
            self._hand_over(after, inner, self._outer)
        return outputs

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Write the state back, and give the call's result."""

        def real(value: Any) -> Any:
            return outputs[value.index] if isinstance(value, _Output) else value

        for place, value in self._stored:
            write(place, _substitute(value, real))
        self.is_finished = True
        return self._structure.unflatten(map(real, self._leaves))

    def undo(self) -> None:
        for holder in self._changed:
            self._before.restore(holder)

    def _older_holder(self, place: Place | None, after: Reachable) -> list[Any]:
        """The nearest one that leads to ``place`` and was not made by the call, if there is one."""
        while place and id(place[0]) not in self._before.contents:
            place = after.objects.get(id(place[0]), (None, None))[1]
        return [place[0]] if place else []

    def _was_there(self, item: Any) -> bool:
        return id(item) in self._before.objects and not isinstance(item, tuple)

    @staticmethod
    def _hand_over(reachable: Reachable, old: Any, new: Any) -> None:
        for place, value in reachable.entries():
            if type(value) is type(old) and value == old:
                write(place, new)


@contextmanager
def traced_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[TracedCall]:
    """If the block does not finish the call, the state is left as it was."""
    args = _substitute(tuple(args), _as_jax)
    kwargs = {name: _substitute(value, _as_jax) for name, value in kwargs.items()}
    traced = TracedCall([function, *args, *kwargs.values()])
    try:
        traced.jaxpr, traced.consts = compat.trace(
            lambda: traced.stage(lambda: function(*args, **kwargs)), [], named_after=function
        )
        yield traced
    except Exception as error:
        if type(error).__name__ in _FLAX_ERRORS:
            error.add_note(_ADVICE)
        raise
    finally:
        if not traced.is_finished:
            traced.undo()
