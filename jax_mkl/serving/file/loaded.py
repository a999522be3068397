"""A model that has only its saved program, and so takes only the calls that fit it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_mkl.serving.file import array_types, outline
from jax_mkl.serving.file.saving import Contents, outline_of_call
from jax_mkl.serving.frozen import Frozen
from jax_mkl.serving.prepared import Prepared, compiled
from jax_mkl.serving.report import FrozenExplanation
from jax_mkl.serving.signature import Signature, as_structs, split_call

_HOW_TO_FREE_A_SIZE = (
    " To leave a size free, freeze the model with an example such as "
    'jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 128"), "float32"), and save it again.'
)


class Interface:
    """Between a call's containers and the flat lists of a saved program."""

    def __init__(
        self,
        exported: jax.export.Exported,
        inputs: Sequence[jax.ShapeDtypeStruct],
        constraints: Sequence[str],
        arguments: outline.Outline,
        results: outline.Outline,
    ) -> None:
        self._exported, self._inputs, self._arguments = exported, inputs, arguments
        if arguments["kind"] != "tuple":
            raise ValueError(f"the arguments are a {arguments['kind']}")
        outline.flattened(arguments, len(inputs))
        self._order, self._structure = outline.flattened(results, len(exported.out_avals))
        if self._structure.num_leaves != len(self._order):
            raise ValueError("a result is not an array")
        self.example, _ = split_call(outline.rebuilt(arguments, inputs.__getitem__), {})
        self.text = outline.as_text(arguments, list(map(array_types.as_text, inputs)))
        self.text += f", where {' and '.join(constraints)}" if constraints else ""

    def prepared(
        self, weights: tuple[jax.Array, ...], explanation: FrozenExplanation, signature: Signature
    ) -> Prepared:
        places = self._places(signature)
        # JAX cannot map an exported program, so `vmap` runs it once for each entry.
        call = jax.custom_batching.sequential_vmap(self._exported.call)

        def run(weights: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            pairs = zip(places, self._inputs, strict=True)
            inputs = (_as_saved(arrays[place], saved.dtype) for place, saved in pairs)
            results = jax.tree.leaves(call(*weights, *inputs))
            return [results[index] for index in self._order]

        function = compiled(run)
        if signature is not self.example:
            self._check_symbolic_sizes(function, weights, signature, places)
        return Prepared(function, weights, self._structure, lambda *_, **__: explanation)

    def _check_symbolic_sizes(
        self, function: Any, weights: Sequence[Any], signature: Signature, places: Sequence[int]
    ) -> None:
        """JAX does so while tracing, and keeps the trace for the call."""
        given = as_structs(signature.avals)
        try:
            function.trace(weights, given)
        except (ValueError, jax.errors.InconclusiveDimensionOperation) as error:
            shapes = ", ".join(array_types.as_text(given[place]) for place in places)
            raise self._misfit(ValueError, f"its arrays are {shapes}") from error

    def _places(self, signature: Signature) -> list[int]:
        """Where each saved input is among the call's arrays."""
        arguments, keywords = outline_of_call(signature)
        if keywords["keys"]:
            raise self._misfit(TypeError, f"{keywords['keys']} must be given by position")
        try:
            pairs = outline.paired(self._arguments, arguments, "args")
        except outline.Mismatch as mismatch:
            raise self._misfit(ValueError, str(mismatch)) from None
        avals = signature.avals
        for index, saved in enumerate(self._inputs):
            place, where = pairs[index]
            found = f"{where} is {array_types.as_text(avals[place])}"
            if not _has_dtype(avals[place], saved.dtype):
                raise self._misfit(ValueError, found)
            if not _has_fixed_sizes(avals[place].shape, saved.shape):
                raise self._misfit(ValueError, found, _HOW_TO_FREE_A_SIZE)
        return [pairs[index][0] for index in range(len(pairs))]

    def _misfit(self, kind: type[Exception], reason: str, advice: str = "") -> Exception:
        return kind(
            f"This call does not fit the loaded model: {reason}. The model was saved for the "
            f"arguments {self.text}.{advice}"
        )


def _has_dtype(given: Any, dtype: Any) -> bool:
    """A Python number gives way, as it does in arithmetic."""
    if given.dtype == dtype or not given.weak_type:
        return bool(given.dtype == dtype)
    kinds = (jnp.integer, jnp.floating, jnp.complexfloating)
    own, saved = (
        next((rank for rank, kind in enumerate(kinds) if jnp.issubdtype(each, kind)), -1)
        for each in (given.dtype, dtype)
    )
    return 0 <= own <= saved


def _has_fixed_sizes(given: Sequence[Any], saved: Sequence[Any]) -> bool:
    return len(given) == len(saved) and all(
        jax.export.is_symbolic_dim(size) or size == found
        for found, size in zip(given, saved, strict=True)
    )


def _as_saved(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else array.astype(dtype)


class Loaded(Frozen):
    def __init__(
        self, contents: Contents, interface: Interface, explanation: FrozenExplanation
    ) -> None:
        prepare = partial(interface.prepared, tuple(contents.weights), explanation)
        super().__init__(prepare, interface.example)
        self._saved, self._interface = contents, interface

    def __repr__(self) -> str:
        return f"<Frozen, loaded for the arguments {self._interface.text}>"

    def _contents(self) -> Contents:
        return self._saved
