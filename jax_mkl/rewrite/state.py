"""Tracing a call without losing what it does to Python objects.

The function gets its arguments themselves, not copies, so arrays enter the trace as constants and
all else is static. Whatever it stores in an object that it can reach is one more output of the
trace, and the real array is written there afterwards. That is how Flax NNX variables, Keras
variables and plain dictionaries end up as they would without us.

Ctrl-C can stop any line here. So a holder is noted before we write to it, and undoing a call
assumes nothing about how far it got.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core import compat
from jax_mkl.rewrite import options
from jax_mkl.rewrite.reachable import Place, Reachable, is_sealed, write

# Takes a jaxpr and its constants. Gives the outputs, or None if the call is to leave no mark.
Evaluate = Callable[[Any, list[Any]], Sequence[Any] | None]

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


def _has_tracers(value: Any) -> bool:
    def blank(item: Any) -> Any:
        return _Output(0) if issubclass(type(item), jax.core.Tracer) else item

    return _substitute(value, blank) is not value


@dataclass(frozen=True)
class _Output:
    """Stands where a tracer stood, since none may outlive its trace."""

    index: int


class _TracedCall:
    """``finish`` takes the values of what ``stage`` gave. ``undo`` may be called at any time."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._before = Reachable(roots)
        self._callers_trace = compat.current_trace()
        self._callers_options = options.of_this_thread()
        # Flax lets an object be changed only under the trace that it was made in, which it notes.
        self._outer = self._inner = compat.trace_state()
        self._stored: list[tuple[Place, Any]] = []
        self._changed: dict[int, Any] = {}  # By identity, holders that were there before the call.
        # One more place, so that objects in the result keep their identity as all others do.
        self._result: list[Any] = []
        self._flattened: tuple[Any, list[Any]] | None = None

    def stage(self, call: Callable[[], Any]) -> list[Any]:
        self._inner, trace = compat.trace_state(), compat.current_trace()
        self._hand_over(self._before, self._outer, self._inner)
        outputs: list[Any] = []

        def as_output(value: Any) -> Any:
            if not compat.is_tracer_of(value, trace):
                return value
            outputs.append(value)
            return _Output(len(outputs) - 1)

        self._result.append(call())
        after = self._note_changes()
        for place, value in after.entries():
            if (marked := _substitute(value, as_output)) is not value:
                write(place, marked)
                self._stored.append((place, marked))
        self._hand_over(after, self._inner, self._outer)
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

        for (holder, key), value in self._stored:
            # A finaliser may have taken the entry out of a cache since.
            if not isinstance(holder, dict) or dict.__contains__(holder, key):
                write((holder, key), _substitute(value, real))
        if self._flattened:
            structure, leaves = self._flattened
            return structure.unflatten(map(real, leaves))
        return self._result.pop()

    def undo(self) -> None:
        """Put the state back as it was. To do so again changes nothing."""
        compat.return_to_trace(self._callers_trace)
        options.return_to(self._callers_options)
        self._hand_over(self._note_changes(), self._inner, self._outer)
        for holder in (*self._changed.values(), *self._nnx_holders()):
            self._before.restore(holder)
        # Also in the objects that the call had dropped, and that are now back.
        self._hand_over(self._before, self._outer, self._outer)

    def _note_changes(self) -> Reachable:
        after = Reachable([self._result, *self._roots])
        for holder in (
            *self._holders_that_got_tracers(after),
            *self._holders_that_lost_arrays(after),
        ):
            self._changed[id(holder)] = holder
        return after

    def _nnx_holders(self) -> Iterator[Any]:
        """All that a model holds is state, also its counters and its flags."""
        nnx = sys.modules.get("flax.nnx")
        kinds = tuple(getattr(nnx, name, ()) for name in ("Pytree", "Variable"))
        for item, _ in self._before.objects.values():
            if issubclass(type(item), kinds):
                parts = item, (vars(item) if type(item).__dictoffset__ else None)
                yield from (part for part in parts if id(part) in self._before.contents)

    def _holders_that_got_tracers(self, after: Reachable) -> Iterator[Any]:
        """Of any trace: the call may have been stopped inside a transformation of its own."""
        for (holder, key), value in after.entries():
            _, entries = self._before.contents.get(id(holder), (None, {}))
            if entries.get(key) is not value and _has_tracers(value):
                yield from self._older_holder((holder, key), after)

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


def call_traced(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    evaluate: Evaluate,
    context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Any:
    """The call's result. If anything stops the call, the state is left as it was.

    The function runs inside ``context()``.
    """

    def call() -> Any:
        with context():
            return function(*args, **kwargs)

    args = _substitute(tuple(args), _as_jax)
    kwargs = {name: _substitute(value, _as_jax) for name, value in kwargs.items()}
    traced = _TracedCall([function, *args, *kwargs.values()])
    # Not a context manager, since an interrupt on its way in or out would skip its cleaning up.
    try:
        jaxpr, consts = compat.trace(lambda: traced.stage(call), [], named_after=function)
        if (outputs := evaluate(jaxpr, consts)) is not None:
            return traced.finish(outputs)
        traced.undo()
        return None
    except BaseException as error:
        try:
            traced.undo()
        except KeyboardInterrupt:  # Ctrl-C was pressed again.
            traced.undo()
            raise
        if type(error).__name__ in _FLAX_ERRORS:
            error.add_note(_ADVICE)
        raise
