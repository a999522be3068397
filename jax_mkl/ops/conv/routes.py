"""The custom call that computes each direction."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_mkl.core.arguments import LARGEST
from jax_mkl.core.custom_call import CustomCall, Shaped, nominal_shape
from jax_mkl.core.routing import Declined, Route, dtype_refusal
from jax_mkl.ops.conv import costs, formulas, winograd
from jax_mkl.ops.conv.costs import Direction, Method, Work
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.geometry import Geometry, Winograd


def forward(*operands: Shaped, geometry: Geometry, epilogue: Epilogue) -> Route | Declined:
    (y,) = formulas.forward_results(*operands, geometry=geometry)
    work = _work(Direction.FORWARD, operands[0], y, geometry)
    if _takes_adjoint(work):
        return _with_adjoint_filter(operands, y, geometry, epilogue)
    return _route(work, operands, [y], _epilogue_attributes(epilogue))


def input_grad(*operands: Shaped, geometry: Geometry, epilogue: Epilogue) -> Route | Declined:
    (dx,) = formulas.input_grad_results(*operands, geometry=geometry)
    work = _work(Direction.INPUT_GRAD, dx, operands[0], geometry)
    return _route(work, operands, [dx], _epilogue_attributes(epilogue))


def filter_grad(x: Shaped, dy: Shaped, *, geometry: Geometry, bias: bool) -> Route | Declined:
    work = _work(Direction.FILTER_GRAD, x, dy, geometry)
    if not _takes_adjoint(work):
        results = formulas.filter_grad_results(x, dy, geometry=geometry, bias=bias)
        return _route(work, (x, dy), results, {"bias": bias})
    route = filter_grad(dy, x, geometry=geometry.adjoint(), bias=False)
    if isinstance(route, Declined):
        return route

    def run(x: jax.Array, dy: jax.Array) -> list[jax.Array]:
        dw = geometry.adjoint_filter(route.run(dy, x)[0])
        return [dw, formulas.bias_grad(dy, geometry)] if bias else [dw]

    return replace(route, run=run)


def _takes_adjoint(work: Work) -> bool:
    return costs.prefers_adjoint(work) and not winograd.is_chosen(work)


def _with_adjoint_filter(
    operands: Sequence[Shaped], y: Shaped, geometry: Geometry, epilogue: Epilogue
) -> Route | Declined:
    """Without strides, a convolution is the input gradient of its adjoint."""
    x, w, *terms = operands
    adjoint_w = jax.ShapeDtypeStruct(geometry.filter_shape(y.shape, x.shape), w.dtype)
    route = input_grad(x, adjoint_w, *terms, geometry=geometry.adjoint(), epilogue=epilogue)
    if isinstance(route, Declined):
        return route
    return replace(route, run=lambda x, w, *rest: route.run(x, geometry.adjoint_filter(w), *rest))


def _epilogue_attributes(epilogue: Epilogue) -> dict[str, Any]:
    terms = {"bias": epilogue.bias, "residual": epilogue.residual}
    return terms | epilogue.activation.attributes()


def _work(direction: Direction, x: Shaped, y: Shaped, geometry: Geometry) -> Work:
    leading = geometry.leading(nominal_shape(x))
    return Work(
        direction,
        geometry,
        instances=math.prod(leading[: geometry.instance_axes]),
        batch=math.prod(leading[geometry.instance_axes :]),
        inputs=nominal_shape(x)[-1] // geometry.groups,
        outputs=nominal_shape(y)[-1] // geometry.groups,
    )


def _route(
    work: Work, operands: Sequence[Shaped], results: Sequence[Shaped], extra: dict[str, Any]
) -> Route | Declined:
    geometry, dtype = work.geometry, operands[0].dtype
    if refusal := dtype_refusal(operands[0]):
        return refusal
    if any(abs(side) > LARGEST for pair in geometry.window.padding for side in pair):
        return Declined(f"the padding is beyond {LARGEST}")
    attributes = {
        **geometry.window.attributes(),
        "groups": geometry.groups,
        "filter_first": geometry.filter_first,
        **extra,
    }

    def route_by(method: Method) -> Route:
        call = CustomCall(
            f"jax_mkl_{work.direction}",
            results,
            {**attributes, "method": int(method)},
            batch_axes=geometry.instance_axes,
        )
        return Route(call, call.kernel(*operands), costs.objection(work))

    if geometry.winograd is Winograd.WHERE_IT_FITS and winograd.is_chosen(work):
        return route_by(Method.WINOGRAD)
    if dtype != np.float32 and costs.suits_half_precision_units(work):
        # Only oneDNN has kernels that multiply half types without widening them.
        route = route_by(Method.ONEDNN)
        if "loops" not in route.kernel and not route.kernel.endswith("in float32"):
            return replace(route, objection=None)
    return route_by(Method.WINOGRAD if winograd.is_chosen(work) else costs.choose_method(work))
