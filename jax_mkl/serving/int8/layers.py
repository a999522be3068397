"""The program for one shape, with the layers in int8 that the workflow has chosen."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.int8.between import FLOATS, Coding
from jax_mkl.ops.int8.primitive import Terms, quantized_conv
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.serving import report
from jax_mkl.serving.int8.coded import Coded, example_axes, spoiled_among, with_nans
from jax_mkl.serving.int8.links import Link
from jax_mkl.serving.int8.regions import Regions, find_regions
from jax_mkl.serving.int8.sites import Filter, Site, Sites, Use
from jax_mkl.serving.int8.statistics import Statistics
from jax_mkl.serving.int8.weights import Quantised
from jax_mkl.serving.known import LARGE
from jax_mkl.serving.layers import FloatLayers, in_floats
from jax_mkl.serving.staging import Scope

_NOT_REACHED = "the example arguments do not reach it"


@dataclass(frozen=True)
class Quantisation:
    """All that has been decided about a model. It holds no trace and no float weights."""

    filters: Mapping[Filter, Quantised]
    reasons: Mapping[Filter, str]  # Why the others are in floating point.
    statistics: Statistics
    ranging: Container[Filter]  # Those that find their inputs' ranges at each call.
    errors: Mapping[Use, float] = field(default_factory=dict)

    def apply(
        self,
        site: Site,
        operands: tuple[Any, Any, Any],
        out: Coding,
        array: Callable[[Any], Any],
    ) -> jax.Array:
        """The layer, for its input, bias and residual.

        ``array`` makes an operand of a ``Known`` or of a NumPy array.
        """
        layer, weights, (x, bias, residual) = site.layer, self.filters[site.filter], operands
        coding = x.coding if isinstance(x, Coded) else self._fixed_coding(site)
        correction = weights.corrections.get(site.use, np.zeros_like(weights.scales))
        if isinstance(bias, jax.Array):
            bias = bias + array(correction)
        else:
            bias = array(correction if bias is None else bias + correction)
        codings = coding or FLOATS, out, residual.coding if isinstance(residual, Coded) else FLOATS
        rest = [*Terms(bias, array(weights.scales), *(n for c in codings for n in c.terms()))]
        if not isinstance(x, Coded):
            ones = np.ones(x.shape[-1], np.float32)
            rest.append(array(ones if weights.factors is None else weights.factors))
        has_tap_sums = weights.tap_sums is not None and (coding is None or coding.zero_point != 0)
        rest += [array(weights.tap_sums)] if has_tap_sums else []
        rest += [] if residual is None else [_data(residual)]
        return quantized_conv(
            _data(x),
            array(weights.data),
            *rest,
            geometry=replace(layer.geometry, filter_first=False, groups=weights.groups),
            epilogue=Epilogue(True, residual is not None, layer.epilogue.activation),
            dtype=np.dtype(out.dtype),
            finds_ranges=coding is None,
            bounded_pairs=weights.tap_sums is not None,
            has_tap_sums=has_tap_sums,
            backend=layer.node.params["backend"],
        )[0]

    def _fixed_coding(self, site: Site) -> Coding | None:
        """For an input in floats."""
        if site.filter in self.ranging:
            return None
        seen = self.statistics.range_of_input(site.use)
        return seen and seen.coding()


def _data(operand: Coded | jax.Array) -> jax.Array:
    return operand.array if isinstance(operand, Coded) else operand


class Int8Layers(FloatLayers):
    _why_gated_is_float = "its weights are multiplied by a gate at each call"

    def __init__(self, quantisation: Quantisation) -> None:
        super().__init__()
        self._quantisation, self._sites = quantisation, Sites()

    def for_scope(self, scope: Scope) -> Callable[[Node], Sequence[Any] | None]:
        sites, found = self._sites.in_scope(scope), self._quantisation
        in_int8 = {node: site for node, site in sites.items() if site.filter in found.filters}
        regions = find_regions(scope, in_int8, found.statistics, found.ranging)
        emit_other = super().for_scope(scope)

        def emit(node: Node) -> Sequence[Any] | None:
            if node in in_int8:
                return [self._in_int8(sites[node], scope, regions)]
            if node in sites:
                return [self._in_floats(sites[node], scope)]
            if link := regions.links.get(node):
                return _run_link(link, scope, regions) if node is link.nodes[-1] else [None]
            return emit_other(node)

        return emit

    def _in_floats(self, site: Site, scope: Scope) -> jax.Array:
        layer, reason = site.layer, self._quantisation.reasons.get(site.filter, _NOT_REACHED)
        dtype = self.dtype_of(layer)
        with report.noting(self.notes, layer.note(dtype, why_float=reason)):
            return in_floats(layer, scope, dtype)

    def _in_int8(self, site: Site, scope: Scope, regions: Regions) -> Coded | jax.Array:
        layer, store = site.layer, scope.staging.store
        x, residual = _operand(layer.x, scope), _operand(layer.terms[1], scope)
        known = layer.terms[0] and scope.known(layer.terms[0])
        bias = (
            np.asarray(store.array(known), np.float32) if known else _operand(layer.terms[0], scope)
        )

        def array(operand: Any) -> Any:
            is_shared = isinstance(operand, np.ndarray) and operand.size >= LARGE
            return scope.staging.array(store.constant(operand) if is_shared else operand)

        out = regions.codings.get(layer.node.output, FLOATS)
        error = self._quantisation.errors.get(site.use)
        with report.noting(self.notes, layer.note(np.int8, error=error)):
            y = self._quantisation.apply(site, (x, bias, residual), out, array)
        sources = [each for each in (x, residual) if each is not None]
        axes = example_axes(layer.geometry.leading(y.shape))
        if out is not FLOATS and isinstance(bias, jax.Array):
            sources.append(Coded(bias, FLOATS, spoiled_among([bias], 0)))
        return _result(y, out, sources, axes, layer.node.output)


def _operand(value: Value | None, scope: Scope) -> Any:
    if value is None:
        return None
    found = scope.array(value)
    return found if isinstance(found, Coded) else jnp.asarray(found, np.float32)


def _result(
    y: jax.Array, out: Coding, sources: Sequence[Any], axes: int, value: Value
) -> Coded | jax.Array:
    if out is not FLOATS:
        return Coded(y, out, spoiled_among(sources, axes))
    # A kernel passes the NaNs of its float operands on to a float result by itself.
    if coded := [each for each in sources if isinstance(each, Coded)]:
        y = with_nans(y, spoiled_among(coded, axes))
    return y.astype(value.dtype)


def _run_link(link: Link, scope: Scope, regions: Regions) -> list[Coded | jax.Array]:
    operands = [scope.values[value] for value in link.inputs]
    out = regions.codings.get(link.outputs[0], FLOATS)
    with report.naming(link.computes):
        results = link.run(operands, out)
    return [
        _result(y, out, operands, link.untouched, value)
        for y, value in zip(results, link.outputs, strict=True)
    ]
