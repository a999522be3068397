"""The model in floating point, as a program whose layers can be watched while it runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Literal

from jax_mkl.core import compat
from jax_mkl.ops.conv import primitives
from jax_mkl.rewrite.graph import Node
from jax_mkl.serving import report
from jax_mkl.serving.int8.sites import Site, Sites
from jax_mkl.serving.layers import FloatLayers
from jax_mkl.serving.model import Model
from jax_mkl.serving.signature import Signature
from jax_mkl.serving.staging import Scope


@dataclass(frozen=True)
class Seen:
    """What went into a layer, and what came out."""

    number: int
    site: Site
    x: jax.Array
    bias: jax.Array | None
    residual: jax.Array | None
    y: jax.Array


class Survey(FloatLayers):
    """Its weights are folded and not packed, since it runs only a few times."""

    def __init__(self, model: Model, signature: Signature) -> None:
        super().__init__()
        # By their numbers. Gated ones and the model's own in integers are not among them.
        self.layers: dict[int, Site] = {}
        self.scopes: list[tuple[Scope, dict[Node, Site]]] = []
        self._model, self._signature, self._sites = model, signature, Sites()
        self._staged = model.staged(model.rewritten(signature), self)

    def for_scope(self, scope: Scope) -> Callable[[Node], Sequence[Any] | None]:
        sites, emit_other = self._sites.in_scope(scope), super().for_scope(scope)
        self.scopes.append((scope, sites))
        return lambda node: (
            self._unpacked(sites[node], scope) if node in sites else emit_other(node)
        )

    def _unpacked(self, site: Site, scope: Scope) -> list[jax.Array]:
        layer = site.layer
        op = primitives.input_grad if layer.is_transposed else primitives.forward
        x, _, *terms = layer.node.inputs
        operands = scope.array(x), scope.staging.array(layer.weights), *map(scope.array, terms)
        self.layers[len(self.notes)] = site
        with report.noting(self.notes, layer.note(layer.weights.dtype)):
            return op(*operands, **layer.node.params)

    @property
    def has_effects(self) -> bool:
        return bool(self._staged.jaxpr.effects)

    def places(self) -> dict[int, str]:
        """The ``where`` of each layer's row in ``explain``."""
        rows = self._model.explained(self._staged, self._signature, self.notes).rows
        return {row.layer: row.where for row in rows if row.layer is not None}

    def run(self, arrays: Sequence[Any], watch: Callable[[Seen], None]) -> None:
        """One op at a time, so that no array outlives its readers and alike ops compile once.

        The layers inside loops and branches are not seen.
        """
        jaxpr = self._staged.jaxpr
        inputs = *self._staged.consts, *arrays
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))
        ends = [i + 1 for i, eqn in enumerate(jaxpr.eqns) if _number_of_layer(eqn) in self.layers]
        equations = jaxpr.eqns[: max(ends, default=0)]
        last_reader = {var: eqn for eqn in equations for var in _variables(eqn.invars)}
        for eqn in equations:
            operands = [a.val if isinstance(a, Literal) else values[a] for a in eqn.invars]
            with eqn.ctx.manager:
                results = compat.bind(eqn, operands, compat.params_of(eqn))
            values.update(zip(eqn.outvars, results, strict=True))
            if (number := _number_of_layer(eqn)) is not None and number in self.layers:
                site = self.layers[number]
                terms = site.layer.epilogue.split(tuple(operands[2:]))
                watch(Seen(number, site, operands[0], *terms, results[0]))
            for var in _variables([*eqn.invars, *eqn.outvars]):
                if last_reader.get(var, eqn) is eqn:
                    values.pop(var, None)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _number_of_layer(eqn: Any) -> int | None:
    is_forward = eqn.primitive is primitives.forward.primitive
    return report.number_in(str(eqn.source_info.name_stack)) if is_forward else None
