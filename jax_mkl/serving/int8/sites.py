"""Names for a model's layers that are the same at every shape."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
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
    """Where another shape uses a filter more or less often, nothing says which use is which."""

    filter: Filter
    program: int  # 0 for the outermost.
    number: int  # Among that program's uses of the filter.
    among: int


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
        self._programs = count()

    def in_scope(self, scope: Scope) -> dict[Node, Site]:
        program, sites = next(self._programs), {}
        readers: dict[Filter, list[FrozenLayer]] = defaultdict(list)
        for layer in filter(None, (FrozenLayer.of(node, scope) for node in scope.nodes)):
            geometry = layer.geometry
            key = Filter(layer.weights, geometry.groups, geometry.filter_first, layer.is_transposed)
            readers[key].append(layer)
        for key, layers in readers.items():
            for number, layer in enumerate(layers):
                use, (bias, _) = Use(key, program, number, len(layers)), layer.terms
                result = use, layer.epilogue, bias and scope.known(bias)
                sites[layer.node] = Site(layer, use, result)
        return sites
