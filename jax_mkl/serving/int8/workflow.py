"""From a model in floating point to its layers in int8."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jax_mkl.core.routing import KERNEL_FLOATS
from jax_mkl.ops.int8.between import FLOATS
from jax_mkl.ops.int8.layers import MOST_PRODUCTS
from jax_mkl.serving.int8 import costs
from jax_mkl.serving.int8.calibration import Sample, calibrate, is_concrete
from jax_mkl.serving.int8.keeping import kept_numbers
from jax_mkl.serving.int8.layers import Quantisation
from jax_mkl.serving.int8.regions import find_regions
from jax_mkl.serving.int8.sites import Filter, Use
from jax_mkl.serving.int8.statistics import Channels, Statistics
from jax_mkl.serving.int8.survey import Seen, Survey
from jax_mkl.serving.int8.weights import quantise
from jax_mkl.serving.known import Known, Store
from jax_mkl.serving.layers import FrozenLayer
from jax_mkl.serving.model import Model
from jax_mkl.serving.signature import Signature

# Where one scale would give an input a larger relative error, its channels are evened out and its
# scales found at each call. A convolution pays more for that, and its window averages the error.
_MOST_NOISE = {"dense": 0.015, "conv": 0.15}
# Later data would often leave a range that was taken from fewer examples of one row each.
_FEWEST_ROWS = 128


def quantised(
    model: Model,
    example: Signature,
    arrays: Sequence[Any],
    calibration: Any,
    keep_float: Sequence[int | str],
) -> Quantisation:
    """``arrays`` are those of the example."""
    survey = Survey(model, example)
    reasons = _ruled_out(survey, model.store, kept_numbers(keep_float, survey))
    layers = {
        site.filter: site.layer for site in survey.layers.values() if site.filter not in reasons
    }
    statistics, sample = Statistics(), None
    if calibration is not None:
        statistics, sample = calibrate(
            calibration, example, lambda s: survey if s == example else Survey(model, s), layers
        )
    elif all(map(is_concrete, arrays)) and not survey.has_effects:
        sample = Sample(survey, arrays)
    seen: dict[Filter, dict[Use, Channels]] = defaultdict(dict)
    for use, channels in statistics.inputs.items():
        seen[use.filter][use] = channels
    uneven = {
        key
        for key, layer in layers.items()
        if any(_MOST_NOISE[layer.op] < each.noise < math.inf for each in seen[key].values())
    }
    ranging = uneven | {
        key for key, layer in layers.items() if _is_better_ranging(layer, seen[key])
    }
    while slower := _slower(survey, reasons, statistics, ranging):
        reasons |= slower
    filters = {
        key: quantise(model.store, key.weights, layer.geometry, seen[key], key in uneven)
        for key, layer in layers.items()
        if key not in reasons
    }
    found = Quantisation(filters, reasons, statistics, ranging)
    errors: dict[Use, float] = {}
    if sample and filters:
        sample.survey.run(sample.arrays, partial(_measure, found, model.store, errors))
    return replace(found, errors=errors)


def _ruled_out(survey: Survey, store: Store, kept: Container[int]) -> dict[Filter, str]:
    sites = survey.layers.items()
    reasons = {site.filter: "keep_float" for number, site in sites if number in kept}
    for number, site in sites:
        if site.filter in reasons:
            continue
        if reason := _why_no_kernel(site.layer):
            reasons[site.filter] = reason
        elif not np.isfinite(np.asarray(store.array(site.layer.weights), np.float32)).all():
            raise ValueError(
                f"freeze: the weights of layer {number}, with any norm that is folded into them, "
                "hold NaN or an infinity. If they should, name that layer in keep_float"
            )
    return reasons


def _why_no_kernel(layer: FrozenLayer) -> str | None:
    weights = layer.weights
    if layer.is_transposed:
        return "there is no int8 kernel for a transposed convolution"
    if weights.dtype not in KERNEL_FLOATS:
        return f"the layer is in {weights.dtype}"
    if weights.aval.size > MOST_PRODUCTS * layer.geometry.channels(weights.shape)[1]:
        return f"an output sums more than {MOST_PRODUCTS} products"
    return None


def _is_better_ranging(layer: FrozenLayer, seen: Mapping[Use, Channels]) -> bool:
    """A dense layer finds a row's range while it rounds it, which costs less than NaN flags do."""
    is_one_row = all(size == 1 for size in layer.geometry.input_spatial)
    has_few_rows = is_one_row and any(each.count < _FEWEST_ROWS for each in seen.values())
    return layer.geometry.rank == 0 or has_few_rows


def _slower(
    survey: Survey, reasons: Container[Filter], statistics: Statistics, ranging: Container[Filter]
) -> dict[Filter, str]:
    """Of the layers that are left. Their neighbours must then be judged again."""
    found = {}
    for scope, sites in survey.scopes:
        in_int8 = {node: site for node, site in sites.items() if site.filter not in reasons}
        codings = find_regions(scope, in_int8, statistics, ranging).codings
        in_floats = [site.layer for node, site in sites.items() if node not in in_int8]
        for site in in_int8.values():
            if why := costs.why_slower(site.layer, codings, in_floats):
                found[site.filter] = why
    return found


def _measure(found: Quantisation, store: Store, errors: dict[Use, float], seen: Seen) -> None:
    """The layer's own error: it is given what it would get in the float model."""
    if seen.site.filter not in found.filters:
        return
    x, bias, residual = (
        None if array is None else np.asarray(array, np.float32)
        for array in (seen.x, seen.bias, seen.residual)
    )

    def array(operand: Any) -> Any:
        return store.array(operand) if isinstance(operand, Known) else operand

    y = np.asarray(found.apply(seen.site, (x, bias, residual), FLOATS, array), np.float64)
    exact = np.asarray(seen.y, np.float64)
    with np.errstate(all="ignore"):
        error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
    if np.isfinite(error):
        errors[seen.site.use] = float(error)
