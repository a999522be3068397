"""Names for a model's layers that are the same at every shape."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from jax_mkl.rewrite.graph import Node
from jax_mkl.serving.known import Known
from jax_mkl.serving.layers import FrozenLayer
from jax_mkl.serving.staging import Scope


class Filter(NamedTuple):
    """Weights, and how a layer reads them. The layers that share one have the same dtype."""

    weights: Known
    groups: int
    filter_first: bool
    is_transposed: bool


class Use(NamedTuple):
    filter: Filter
    number: int  # Among the uses of that filter.


@dataclass(frozen=True)
class Site:
    """A layer in the program for one shape."""

    layer: FrozenLayer
    use: Use
    # Names its result, which at another shape may have more or less fused into it.
    result: Hashable

    @property
    def filter(self) -> Filter:
        return self.use.filter


class Sites:
    """For one pass over a program and those inside it."""

    def __init__(self) -> None:
        self._counts: Counter[Filter] = Counter()

    def in_scope(self, scope: Scope) -> dict[Node, Site]:
        layers = filter(None, (FrozenLayer.of(node, scope) for node in scope.nodes))
        return {layer.node: self._site(layer, scope) for layer in layers}

    def _site(self, layer: FrozenLayer, scope: Scope) -> Site:
        geometry, (bias, _) = layer.geometry, layer.terms
        key = Filter(layer.weights, geometry.groups, geometry.filter_first, layer.is_transposed)
        use = Use(key, self._counts[key])
        self._counts[key] += 1
        return Site(layer, use, (use, layer.epilogue, bias and scope.known(bias)))
