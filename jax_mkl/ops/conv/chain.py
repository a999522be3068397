"""Two or three float32 layers as one op, each of which reads the result of the one before.

    conv_chain(x, *operands of each layer, layers=) -> [y]

Where a depthwise layer is among them, the kernel takes a band of rows through them all, and the
wide arrays between them are never stored. Only the last layer may have a residual.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jax_mkl.core.backend import Backend
from jax_mkl.core.custom_call import CustomCall, Shaped
from jax_mkl.core.derivatives import jvp_of
from jax_mkl.core.primitive import Op, mapped_axis_first
from jax_mkl.core.routing import Declined, Route, Run
from jax_mkl.ops.conv.fused import Stage
from jax_mkl.ops.conv.packed import packed_conv

Layers = tuple[Stage, ...]


def _in_turn(apply: Callable[..., Sequence[Any]], layers: Layers, x: Any, *rest: Any) -> list[Any]:
    """``apply`` takes a layer and its operands, and gives its results."""
    for layer in layers:
        (x,), rest = apply(layer, x, *rest[: layer.arity - 1]), rest[layer.arity - 1 :]
    return [x]


def _results(*operands: Shaped, layers: Layers) -> list[Shaped]:
    return _in_turn(Stage.results, layers, *operands)


def _formula(*operands: jax.Array, layers: Layers) -> list[jax.Array]:
    return _in_turn(Stage.formula, layers, *operands)


def _separate(*operands: jax.Array, layers: Layers, backend: Backend) -> list[jax.Array]:
    return _in_turn(partial(Stage.bind, backend=backend), layers, *operands)


def _route(*operands: Shaped, layers: Layers) -> Route | Declined:
    attributes: dict[str, Any] = {
        "packed": [layer.op is packed_conv for layer in layers],
        "operands": [layer.arity - 1 for layer in layers],
    }
    routes: list[Route | Declined] = []

    def note(layer: Stage, *own: Shaped) -> Sequence[Shaped]:
        routes.append(layer.op.route(*own, **dict(layer.params)))
        return layer.results(*own)

    results = _in_turn(note, layers, *operands)
    for index, (layer, route) in enumerate(zip(layers, routes, strict=True)):
        if isinstance(route, Declined):
            return route
        assert isinstance(route.run, CustomCall)
        result = route.run.results[0].shape[-1 - layer["geometry"].rank :]
        own = {**route.run.attributes, "result": result}
        attributes |= {f"layer{index}_{name}": value for name, value in own.items()}
    call = CustomCall("jax_mkl_conv_chain", results, attributes)
    return Route(call, call.kernel(*operands))


def _with_batch(count: int, layers: Layers) -> list[int]:
    """The positions of the source and of any residual, among so many operands."""
    return [0, count - 1][: 1 + layers[-1]["epilogue"].residual]


def _batch_axes(*operands: Shaped, layers: Layers) -> list[int]:
    leading = len(layers[0]["geometry"].leading(operands[0].shape))
    own = _with_batch(len(operands), layers)
    return [*(leading * (index in own) for index in range(len(operands))), leading]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    own = _with_batch(len(operands), params["layers"])
    if any(axis is not None for index, axis in enumerate(axes) if index not in own):
        return jax.vmap(partial(_separate, **params), tuple(axes))(*operands), [0]
    mapped = mapped_axis_first([operands[i] for i in own], [axes[i] for i in own])
    moved = dict(enumerate(operands)) | dict(zip(own, mapped, strict=True))
    return conv_chain(*moved.values(), **params), [0]


def _split(_: Op, __: int, ___: Shaped, **params: Any) -> Run:
    """Each layer knows how to keep the batch split."""
    return partial(_separate, **params)


conv_chain: Op = Op(
    name="conv_chain",
    results=_results,
    formula=_formula,
    route=_route,
    batch_axes=_batch_axes,
    jvp=lambda primals, tangents, **params: jvp_of(partial(_separate, **params), primals, tangents),
    batch=_batch,
    split=_split,
)
