"""From a model and the shapes of a call to the program that serves it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from jax_mkl.core import compat
from jax_mkl.core.backend import current_backend, using
from jax_mkl.rewrite import installation
from jax_mkl.rewrite.interpreter import Rewriter
from jax_mkl.serving import labelling, report
from jax_mkl.serving.chains import chained
from jax_mkl.serving.embedding import embedded
from jax_mkl.serving.known import LARGE, Known, Store, digest
from jax_mkl.serving.layers import FloatLayers
from jax_mkl.serving.prepared import Prepared, compiled
from jax_mkl.serving.signature import Signature, as_structs
from jax_mkl.serving.snapshot import Snapshot
from jax_mkl.serving.staging import Layers, Staging


@dataclass(frozen=True)
class Rewritten:
    """A trace with our ops in it. Its inputs are the ``known`` values, and then the call's."""

    jaxpr: Any
    known: Sequence[Known]
    signature: Signature
    result_structure: Any


@dataclass(frozen=True)
class Staged:
    """A program that has only what depends on the call's arrays."""

    jaxpr: Any
    consts: Sequence[Any]
    used: Sequence[Known]
    unchained: Any  # The same program, with each layer an op of its own.

    @property
    def weights(self) -> tuple[jax.Array, ...]:
        return tuple(const for const in self.consts if const.size >= LARGE)

    def function(self) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
        jaxpr = self.jaxpr
        small = [None if const.size >= LARGE else const for const in self.consts]

        def run(weights: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
            each = iter(weights)
            return compat.evaluate(
                jaxpr, [*(next(each) if c is None else embedded(c) for c in small), *arrays]
            )

        return run


class Model:
    """Its methods are for one thread at a time."""

    def __init__(self, fn: Callable[..., Any], example: Signature, winograd: bool) -> None:
        self._rewriter = Rewriter(current_backend(), winograd=winograd)
        self._used: set[Known] = set()
        try:
            self._capture(fn, example, traces_weights=True)
            return
        except Exception:  # Its Python may read the weights' values, as NumPy's functions do.
            pass
        self._capture(fn, example, traces_weights=False)

    def _capture(self, fn: Callable[..., Any], example: Signature, traces_weights: bool) -> None:
        self._snapshot, weights = Snapshot.take(fn, traces_weights)
        self.store = Store()
        self._weights = list(map(self.store.weight, weights))
        self._constants: list[Known] = []  # Of the example's trace.
        self._reachable: set[Hashable] = set()
        self._example: Rewritten | None = None
        self._example = self.rewritten(example)

    def rewritten(self, signature: Signature) -> Rewritten:
        if self._example and self._example.signature == signature:
            return self._example
        installation.prepare_for_accelerate()
        with jax.core.eval_context(), using(self._rewriter.backend):
            self._check_shared_arrays()
            stock, consts, structure = self._traced(signature)
            is_known = [True] * len(self._weights) + [False] * len(signature.avals)
            stock, _ = labelling.labelled(stock, is_known)
            avals = [var.aval for var in (*stock.constvars, *stock.invars)]
            jaxpr, own = compat.trace(lambda *xs: self._rewriter.run(stock, xs), avals, final=True)
            constants = list(map(self.store.constant, consts))
            known = [*map(self.store.constant, own), *constants, *self._weights]
        if constants and not self._example:
            self._constants, self._reachable = constants, self._reachable_now()
        return Rewritten(jaxpr, known, signature, structure)

    def _traced(self, signature: Signature) -> tuple[Any, Sequence[Any], Any]:
        """The stock program, its constants, and the structure of its result."""
        count, structures = len(self._weights), []

        def frozen_model(*arrays: Any) -> list[Any]:
            args, kwargs = signature.call_with(arrays[count:])
            with self._rewriter.differentiating():
                result = self._snapshot.with_weights(arrays[:count])(*args, **kwargs)
            leaves, structure = jax.tree.flatten(result)
            structures.append(structure)
            return list(map(_as_result, leaves))

        avals = [*(weight.aval for weight in self._weights), *signature.avals]
        stock, consts = compat.trace(frozen_model, avals)
        if any(isinstance(const, jax.core.Tracer | jax.Ref) for const in consts):
            raise TypeError(
                "freeze: fn uses a traced array or a jax.Ref that is not among its arguments, and "
                "so has no fixed value"
            )
        return stock, consts, structures[0]

    def _reachable_now(self) -> set[Hashable]:
        return set(map(digest, self._snapshot.reachable_arrays()))

    def _check_shared_arrays(self) -> None:
        """Some could not be copied. Only a trace tells whether the model reads one that changed."""
        if not (self._example and self._reachable and self._reachable - self._reachable_now()):
            return
        _, consts, _ = self._traced(self._example.signature)
        if list(map(self.store.find, consts)) != self._constants:
            raise RuntimeError(
                "This frozen model cannot be compiled for a new shape, since an array that it "
                "reads from a class or from another module has changed. Freeze it again, or let "
                "the model hold the array itself."
            )

    def staged(self, rewritten: Rewritten, layers: Layers) -> Staged:
        staging = Staging(self.store, layers)
        run = partial(staging.run, rewritten.jaxpr, *rewritten.known)
        with jax.core.eval_context(), using(self._rewriter.backend):
            jaxpr, consts = compat.trace(run, rewritten.signature.avals)
        return Staged(chained(jaxpr), consts, list(staging.used), jaxpr)

    def prepared(self, signature: Signature, layers: FloatLayers) -> Prepared:
        rewritten = self.rewritten(signature)
        staged = self.staged(rewritten, layers)
        self._used.update(staged.used)
        self.store.keep_only(self._used)
        explain = partial(self.explained, staged, signature, layers.notes)
        function = compiled(staged.function())
        return Prepared(function, staged.weights, rewritten.result_structure, explain)

    def explained(
        self, staged: Staged, signature: Signature, notes: Sequence[report.LayerNote]
    ) -> report.FrozenExplanation:
        arrays = as_structs(signature.avals)
        explain = partial(report.explained, operands=(staged.weights, arrays), notes=notes)
        with using(self._rewriter.backend):
            found = explain(staged.function())
            if staged.unchained is staged.jaxpr:
                return found
            apart = replace(staged, jaxpr=staged.unchained)
            return report.with_joined_layers(found, explain(apart.function()))


def _as_result(leaf: Any) -> jax.Array:
    try:
        return jax.numpy.asarray(leaf)
    except TypeError:
        raise TypeError(f"freeze: fn must return arrays, got {leaf!r} among its results") from None
