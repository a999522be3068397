"""Whose kernels do the multiplications of a step's convolutions and dense layers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from jax_mkl.core import compat
from jax_mkl.core.routing import Route
from jax_mkl.rewrite.probe import route_of

# Where the forward convolution's result and its filter are, among the operands and the results.
_RESULT_AND_FILTER = {
    "jax_mkl_conv": (-1, 1),
    "jax_mkl_conv_input_grad": (0, 1),
    "jax_mkl_conv_filter_grad": (1, 2),
}


def multiplications_by_owner(step: Callable[..., Any], *arguments: Any) -> dict[str, int]:
    """For a step with no loops. Taps that fall on padding count, and Winograd saves none."""
    jaxpr = jax.make_jaxpr(step)(*arguments).jaxpr
    counts = dict.fromkeys(("onednn", "native", "xla"), 0)
    for owner, count in _products(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]):
        counts[owner] += count
    return counts


def _products(jaxpr: Any) -> Iterator[tuple[str, int]]:
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        arrays = [var.aval for var in (*eqn.invars, *eqn.outvars)]
        if name in _RESULT_AND_FILTER:
            y, w = (arrays[index] for index in _RESULT_AND_FILTER[name])
            route = route_of(eqn)
            yield (
                route.owner if isinstance(route, Route) else "xla",
                math.prod(y.shape[:-1]) * w.size,
            )
        elif name == "dot_general":
            x, _, y = arrays
            (summed, _), _ = params["dimension_numbers"]
            yield "xla", y.size * math.prod(x.shape[axis] for axis in summed)
        elif name == "conv_general_dilated":
            _, w, y = arrays
            outputs = w.shape[params["dimension_numbers"].rhs_spec[0]]
            # The zeros that dilate the input are no part of the layer's work.
            yield "xla", y.size * w.size // (outputs * math.prod(params["lhs_dilation"]))
        for inner in compat.programs_among(params):
            yield from _products(inner)
