"""Tracing a call without losing what it does to Python objects.

The function gets its arguments themselves, not copies, so arrays enter the trace as constants and
all else is static. Whatever it stores in an object that it can reach is one more output of the
trace, and the real array is written there afterwards. That is how Flax NNX variables, Keras
variables and plain dictionaries end up as they would without us.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core import compat
from jax_mkl.rewrite.reachable import Place, Reachable, is_sealed, write

_FLAX_ERRORS = ("TraceContextError", "JaxTransformError")
_ADVICE = (
    "jax_mkl.accelerate writes back the state that it can reach from the function's arguments, its "
    "closure and the globals that it names. Pass the module as an argument: "
    "accelerate(step)(model, optimizer, batch)."
)


def _substitute(value: Any, change: Callable[[Any], Any]) -> Any:
    """Tuples and JAX's own pytrees are not written to, but rebuilt in the place that holds them."""
    kind: Any = type(value)
    rebuild: Callable[[list[Any]], Any]
    if isinstance(value, tuple):
        parts, rebuild = list(value), partial(tuple.__new__, kind)
    elif is_sealed(kind) and not jax.tree_util.all_leaves([value]):
        parts, structure = jax.tree.flatten(value)
        rebuild = partial(jax.tree.unflatten, structure)
    else:
        return change(value)
    items = [_substitute(part, change) for part in parts]
    is_same = all(new is old for new, old in zip(items, parts, strict=True))
    return value if is_same else rebuild(items)


def is_numpy_array(value: Any) -> bool:
    """NumPy's scalars are static, as Python's are."""
    if not (isinstance(value, np.ndarray) and value.ndim):
        return False
    return value.dtype.kind in "biufc" or value.dtype == jnp.bfloat16


def _as_jax(value: Any) -> Any:
    """NumPy would compute ``x.mean()`` itself, out of our sight."""
    return jnp.asarray(value) if is_numpy_array(value) else value


def _has_arrays(value: Any, depth: int = 3) -> bool:
    if depth and isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_arrays(item, depth - 1) for item in items)
    return isinstance(value, jax.Array)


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
        self._outer = compat.trace_state()
        self._stored: list[tuple[Place, Any]] = []
        self._changed: list[Any] = []  # Holders that were there before the call.
        # One more place, so that objects in the result keep their identity as all others do.
        self._result: list[Any] = []
        self._flattened: tuple[Any, list[Any]] | None = None
        self.is_finished = False

    def stage(self, call: Callable[[], Any]) -> list[Any]:
        inner, trace = compat.trace_state(), compat.current_trace()
        self._hand_over(self._before, self._outer, inner)
        outputs: list[Any] = []

        def as_output(value: Any) -> Any:
            if not compat.is_tracer_of(value, trace):
                return value
            outputs.append(value)
            return _Output(len(outputs) - 1)

        try:
            self._result.append(call())
        finally:
            after = Reachable([self._result, *self._roots])
            for place, value in after.entries():
                if (marked := _substitute(value, as_output)) is not value:
                    write(place, marked)
                    self._stored.append((place, marked))
                    self._changed += self._older_holder(place, after)
            self._changed += self._holders_that_lost_arrays(after)
            self._hand_over(after, inner, self._outer)
        # A pytree may keep its leaves where they cannot be written. Then the result is rebuilt.
        with suppress(TypeError, ValueError):  # Its dictionaries' keys cannot be sorted.
            leaves, structure = jax.tree.flatten(self._result[0], is_leaf=self._was_there)
            if any(compat.is_tracer_of(leaf, trace) for leaf in leaves):
                self._flattened = structure, list(map(as_output, leaves))
                self._result[0] = None
        return outputs

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Write the state back, and give the call's result."""

        def real(value: Any) -> Any:
            return outputs[value.index] if isinstance(value, _Output) else value

        for place, value in self._stored:
            write(place, _substitute(value, real))
        self.is_finished = True
        if self._flattened:
            structure, leaves = self._flattened
            return structure.unflatten(map(real, leaves))
        return self._result.pop()

    def undo(self) -> None:
        for holder in self._changed:
            self._before.restore(holder)

    def _holders_that_lost_arrays(self, after: Reachable) -> Iterator[Any]:
        """Other changes may be a library's own, such as a registration, and have to stay."""
        for (holder, key), old in self._before.entries():
            _, entries = after.contents.get(id(holder), (None, {key: old}))
            # A deque of arrays is likely to be a queue, which another thread fills.
            if entries.get(key) is not old and not isinstance(holder, deque) and _has_arrays(old):
                yield holder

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
