"""The custom call that computes each direction."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from jax_mkl.core import native
from jax_mkl.core.arguments import LARGEST
from jax_mkl.core.custom_call import CustomCall, Shaped, nominal_shape, preferring
from jax_mkl.core.routing import Declined, Route, dtype_refusal
from jax_mkl.ops.conv import costs, formulas
from jax_mkl.ops.conv.costs import Direction, Work
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.geometry import DENSE, Geometry


def forward(*operands: Shaped, geometry: Geometry, epilogue: Epilogue) -> Route | Declined:
    (y,) = formulas.forward_results(*operands, geometry=geometry)
    work = _work(Direction.FORWARD, operands[0], y, geometry)
    return _route(work, operands, [y], _epilogue_attributes(epilogue))


def input_grad(*operands: Shaped, geometry: Geometry, epilogue: Epilogue) -> Route | Declined:
    (dx,) = formulas.input_grad_results(*operands, geometry=geometry)
    work = _work(Direction.INPUT_GRAD, dx, operands[0], geometry)
    return _route(work, operands, [dx], _epilogue_attributes(epilogue))


def filter_grad(x: Shaped, dy: Shaped, *, geometry: Geometry, bias: bool) -> Route | Declined:
    work = _work(Direction.FILTER_GRAD, x, dy, geometry)
    results = formulas.filter_grad_results(x, dy, geometry=geometry, bias=bias)
    return _route(work, (x, dy), results, {"bias": bias})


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
    geometry = work.geometry
    if refusal := dtype_refusal(operands[0]):
        return refusal
    if any(abs(side) > LARGEST for pair in geometry.window.padding for side in pair):
        return Declined(f"the padding is beyond {LARGEST}")
    attributes = {
        **geometry.window.attributes(),
        "groups": geometry.groups,
        "filter_first": geometry.filter_first,
        "method": geometry.winograd.value,
        **extra,
    }
    call = CustomCall(f"jax_mkl_{work.direction}", results, attributes, geometry.instance_axes)
    route = Route(call, call.kernel(*operands), costs.objection(work))
    # XLA widens half types, which oneDNN multiplies as they are on some processors.
    if _is_on_half_units(route, operands[0].dtype):
        return Route(call, route.kernel)
    return route


def _is_on_half_units(route: Route, dtype: np.dtype) -> bool:
    is_half = dtype.itemsize == 2
    return is_half and route.owner == "onednn" and not route.kernel.endswith("in float32")


@cache
def multiplies_natively(dtype: np.dtype) -> bool:
    """Whether large layers of this type run on the processor's own instructions for half types."""
    if dtype.itemsize != 2 or not native.extension:
        return False
    square = jax.ShapeDtypeStruct((256, 256), dtype)
    with preferring("auto"):
        route = forward(square, square, geometry=DENSE, epilogue=Epilogue())
    return isinstance(route, Route) and _is_on_half_units(route, dtype)
