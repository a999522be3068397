"""Values that no argument affects: how each is computed, and the arrays that are kept.

The same computation on the same values is the same ``Known``, in whichever trace it is met. That
is how the programs for different shapes share their weights.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# An array with fewer elements is compiled into each program, and a larger one is passed to it.
LARGE = 4096

# (the step's results, its operands with None for the one that is wanted) -> that operand.
Inverse = Callable[[Sequence[Any], Sequence[Any]], Any]


@dataclass(eq=False, repr=False)
class Known:
    aval: Any
    step: "Step | None" = None  # None for an array of the model's own.
    literal: Any = None
    readers: list["Step"] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def is_large(self) -> bool:
        return bool(self.aval.size >= LARGE)


@dataclass(frozen=True)
class Operation:
    # Operations with equal identities must do the same.
    identity: Hashable
    run: Callable[..., Sequence[Any]] = field(compare=False)
    # For the largest operand. With it, that operand need not be kept beside the results.
    inverse: Inverse | None = field(default=None, compare=False)
    # Whether the inverse divides by the other operands.
    divides: bool = field(default=False, compare=False)


@dataclass(eq=False, repr=False)
class Step:
    operation: Operation
    operands: tuple[Known, ...]
    results: list[Known] = field(default_factory=list)


def is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def own_copy(array: Any) -> jax.Array:
    """On one device, and safe from donation and from NumPy's writes."""
    with jax.core.eval_context():
        keeps_type = is_key(array) or jax.typeof(array).weak_type
        copy: jax.Array = jnp.copy(array) if keeps_type else jax.device_put(np.array(array))
    return copy


def digest(array: Any) -> Hashable:
    with jax.core.eval_context():
        aval, data = jax.typeof(array), jax.random.key_data(array) if is_key(array) else array
    flat = np.ascontiguousarray(data, jax.typeof(data).dtype).reshape(-1)
    return aval.shape, aval.dtype, aval.weak_type, hashlib.sha256(flat.view(np.uint8)).digest()


class Store:
    def __init__(self) -> None:
        self._arrays: dict[Known, Any] = {}
        self._borrowed: set[Known] = set()  # Their arrays are still the user's.
        self._needed_for_inverses: set[Known] = set()
        self._ways_back: dict[Known, Step] = {}
        self._constants: dict[Hashable, Known] = {}
        self._steps: dict[Hashable, Step] = {}
        self._compiled: dict[Hashable, Any] = {}

    def weight(self, array: Any) -> Known:
        aval = jax.typeof(array)
        known = Known(jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type))
        is_plain = not (is_key(array) or aval.weak_type)
        self._arrays[known] = np.asarray(array) if is_plain else array
        self._borrowed.add(known)
        return known

    def constant(self, array: Any) -> Known:
        """An array that a trace has met, which is known by its contents."""
        if (key := digest(array)) not in self._constants:
            self._constants[key] = self.weight(array)
        return self._constants[key]

    def find(self, array: Any) -> Known | None:
        """The constant with these contents."""
        return self._constants.get(digest(array))

    def literal(self, value: Any, aval: Any) -> Known:
        if aval.shape or is_key(aval):
            return self.constant(value)
        key = aval.dtype, aval.weak_type, np.asarray(value, aval.dtype).tobytes()
        return self._constants.setdefault(key, Known(aval, literal=value))

    def derive(
        self, operation: Operation, *operands: Known, avals: Sequence[Any] | None = None
    ) -> list[Known]:
        """The operation's results. Nothing is computed until ``array`` asks for one."""
        if (operation, operands) not in self._steps:
            if avals is None:
                types = (operand.aval for operand in operands)
                avals = jax.make_jaxpr(operation.run)(*types).out_avals
            step = Step(operation, operands)
            step.results = [Known(aval, step) for aval in avals]
            for operand in operands:
                operand.readers.append(step)
            self._steps[operation, operands] = step  # Last, in case of a KeyboardInterrupt.
        return self._steps[operation, operands].results

    def adopt(self, array: jax.Array, source: Known, inverse: Inverse) -> Known:
        """An array that was computed from ``source`` elsewhere, and so is never let go of."""
        operation = Operation(object(), lambda _: [array], inverse)
        (known,) = self.derive(operation, source, avals=[jax.typeof(array)])
        self._arrays[known] = array
        self._needed_for_inverses.add(known)
        return known

    def array(self, known: Known) -> Any:
        """The same object each time, until ``keep_only`` lets go of it."""
        if known.literal is not None:
            return known.literal
        if known in self._borrowed:
            self._arrays[known] = own_copy(self._arrays[known])
            self._borrowed.remove(known)
        elif known not in self._arrays:
            self._arrays[known] = self._computed(known)
        return self._arrays[known]

    def keep_only(self, used: Iterable[Known]) -> None:
        """Keep these, and those of the model's own arrays that could not be had back from them."""
        used = {*used, *self._needed_for_inverses}
        held = self._arrays
        for known in [each for each in held if each.step and each not in used]:
            del held[known]
        for known in [each for each in held if each.is_large and each not in used]:
            if known not in self._needed_for_inverses and self._finds_way_back(known):
                self._borrowed.discard(known)
                del held[known]
        for known in list(self._borrowed):
            self.array(known)
        self._compiled.clear()

    def _computed(self, wanted: Known) -> jax.Array:
        """In one program, which alike layers share."""
        if wanted.step is None:
            return self._restored(wanted)
        sources, steps = self._recipe(wanted)
        places = {known: index for index, known in enumerate(sources)}
        for step in steps:
            places.update((result, len(places)) for result in step.results if result not in places)
        outline: tuple[Any, ...] = tuple(
            (
                step.operation,
                *(tuple(map(places.get, side)) for side in (step.operands, step.results)),
            )
            for step in steps
        )
        key = outline, places[wanted], tuple(known.aval for known in sources)

        def prepare_weights(*arrays: Any) -> Any:
            values: dict[int | None, Any] = dict(enumerate(arrays))
            for operation, operands, results in outline:
                values.update(zip(results, operation.run(*map(values.get, operands)), strict=True))
            return values[key[1]]

        function = self._compiled.setdefault(key, jax.jit(prepare_weights))
        with jax.core.eval_context():
            # To wait keeps the temporary arrays of all layers from being alive at once.
            result: jax.Array = function(*map(self._source, sources)).block_until_ready()
        return result

    def _source(self, known: Known) -> Any:
        if known.literal is not None:
            return known.literal if known.aval.weak_type else np.asarray(known.literal, known.dtype)
        return self._arrays[known] if known in self._arrays else self._restored(known)

    def _recipe(self, wanted: Known) -> tuple[list[Known], list[Step]]:
        sources: dict[Known, None] = {}
        steps: dict[Step, None] = {}

        def is_ready(known: Known) -> bool:
            return known in sources or known.step in steps

        stack = [wanted]
        while stack:
            known = stack[-1]
            if is_ready(known):
                stack.pop()
            elif known.step is None or known in self._arrays:
                sources[stack.pop()] = None
            elif waiting := [each for each in known.step.operands if not is_ready(each)]:
                stack += waiting
            else:
                steps[known.step] = None
        return list(sources), list(steps)

    def _finds_way_back(self, known: Known) -> bool:
        """A step whose results are kept, or can be had back in turn, and give this value."""
        for step in known.readers:
            others = [operand for operand in step.operands if operand is not known]
            is_largest = len(others) == len(step.operands) - 1 and all(
                each.aval.size < known.aval.size for each in others
            )
            if not (step.operation.inverse and is_largest):
                continue
            if not all(each in self._arrays or self._finds_way_back(each) for each in step.results):
                continue
            if all(self._is_safe_operand(each, step.operation) for each in others):
                self._ways_back[known] = step
                return True
        return False

    def _is_safe_operand(self, known: Known, operation: Operation) -> bool:
        """It is kept from here on, since it may itself derive from the array that is dropped."""
        self._needed_for_inverses.add(known)
        values = np.abs(np.asarray(self.array(known), np.float64))
        return not operation.divides or bool(np.all((values > 2.0**-40) & (values < 2.0**40)))

    def _restored(self, known: Known) -> Any:
        """For a shape at which the model uses a weight otherwise than it did so far."""
        if known in self._arrays:
            return self._arrays[known]
        step = self._ways_back[known]
        assert step.operation.inverse is not None
        results = list(map(self._restored, step.results))
        others = [None if each is known else self.array(each) for each in step.operands]
        with jax.core.eval_context():
            return step.operation.inverse(results, others).astype(known.dtype)
