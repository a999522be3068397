"""Which kernel computes each direction, or why XLA keeps it."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax_mkl.core.arguments import LARGEST
from jax_mkl.core.custom_call import CustomCall, Shaped, nominal_shape
from jax_mkl.core.routing import KERNEL_FLOATS, Declined, Route
from jax_mkl.ops.conv import formulas
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.geometry import Geometry


class Method(enum.IntEnum):
    """The kernel that a call asks for. Exported programs store these numbers.

    Where the machine that runs the call has no fast kernel of that kind, it takes one of the loops.
    """

    ONEDNN = 0
    MATMUL = 1  # Loops that gather windows into cache-sized tiles and multiply those.
    CHANNELWISE = 2  # Loops with whole groups in each vector: depthwise, and other thin groups.


@dataclass(frozen=True)
class Work:
    """The sizes that routing goes by."""

    direction: str
    geometry: Geometry
    instances: int
    batch: int
    inputs: int  # Channels of one group.
    outputs: int

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.geometry.output_spatial)

    @property
    def multiplications(self) -> int:
        weights = self.geometry.window.size * self.geometry.groups * self.inputs * self.outputs
        return self.instances * self.pixels * weights


def choose_method(work: Work) -> Method:
    if work.geometry.groups > 1 and max(work.inputs, work.outputs) <= 8:
        return Method.CHANNELWISE
    if work.direction == "conv_filter_grad" or (work.direction == "conv_input_grad" and work.inputs < 24):
        return Method.MATMUL
    return Method.ONEDNN


def objection(work: Work) -> str | None:
    if work.geometry.rank == 0:
        return "XLA's matmul is as fast"
    if work.multiplications < 4096:
        return "too small to repay a custom call"
    return None


def forward(*operands: Shaped, geometry: Geometry, epilogue: Epilogue) -> Route | Declined:
    results = formulas.forward_results(*operands, geometry=geometry)
    work = _work("conv", operands[0], results[0], geometry)
    return _route(work, operands, results, _epilogue_attributes(epilogue))


def input_grad(*operands: Shaped, geometry: Geometry, epilogue: Epilogue) -> Route | Declined:
    results = formulas.input_grad_results(*operands, geometry=geometry)
    work = _work("conv_input_grad", results[0], operands[0], geometry)
    return _route(work, operands, results, _epilogue_attributes(epilogue))


def filter_grad(x: Shaped, dy: Shaped, *, geometry: Geometry, bias: bool) -> Route | Declined:
    results = formulas.filter_grad_results(x, dy, geometry=geometry, bias=bias)
    return _route(_work("conv_filter_grad", x, dy, geometry), (x, dy), results, {"bias": bias})


def _epilogue_attributes(epilogue: Epilogue) -> dict[str, Any]:
    terms = {"bias": epilogue.bias, "residual": epilogue.residual}
    return terms | epilogue.activation.attributes()


def _work(direction: str, x: Shaped, y: Shaped, geometry: Geometry) -> Work:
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
    if operands[0].dtype not in KERNEL_FLOATS:
        return Declined(f"there is no kernel for {operands[0].dtype}")
    if any(abs(side) > LARGEST for pair in geometry.window.padding for side in pair):
        return Declined(f"the padding is beyond {LARGEST}")
    attributes = {
        **geometry.window.attributes(),
        "groups": geometry.groups,
        "filter_first": geometry.filter_first,
        "method": int(choose_method(work)),
        **extra,
    }
    call = CustomCall(f"jax_mkl_{work.direction}", results, attributes, geometry.instance_axes)
    return Route(call, call.kernel(*operands), objection(work))
