"""The ops between layers that can work on bytes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core import compat
from jax_mkl.core.activation import Activation
from jax_mkl.core.window import Window
from jax_mkl.ops.int8 import between
from jax_mkl.ops.int8.between import Coding
from jax_mkl.ops.int8.layers import MOST_PRODUCTS
from jax_mkl.ops.pool.geometry import Reduction
from jax_mkl.ops.pool.primitives import avg_pool_op, max_pool_op
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.serving.int8.coded import Coded
from jax_mkl.serving.int8.statistics import Range
from jax_mkl.serving.staging import Scope


@dataclass(frozen=True, eq=False)
class Link:
    """One op, or a sum and its division."""

    nodes: tuple[Node, ...]
    inputs: Sequence[Value]
    untouched: int  # How many of the first axes it leaves as they are.
    # (the operands, the results' coding) -> the results.
    run: Callable[[Sequence[Coded], Coding], Sequence[jax.Array]]
    # The op's name if it computes. Otherwise it only picks bytes, which keep their coding.
    computes: str | None = None
    # From the operands' ranges to one that holds the results.
    reach: Callable[[Iterable[Range]], Range] = Range.union

    @property
    def outputs(self) -> Sequence[Value]:
        return self.nodes[-1].outputs


def link_of(node: Node, scope: Scope) -> Link | None:
    is_float = node.outputs and all(value.is_float for value in node.outputs)
    read = _READERS.get(node.name) if is_float else None
    return read(node, scope) if read else None


def _count(flags: Iterable[bool]) -> int:
    return len(list(takewhile(bool, flags)))


def _scalar(value: Value, scope: Scope) -> float | None:
    if value.constant is not None:
        return value.constant
    known = scope.known(value)
    is_scalar = known is not None and known.aval.size == 1
    return (
        float(np.asarray(scope.staging.store.array(known)).item()) if known and is_scalar else None
    )


def _code(number: float, coding: Coding) -> np.uint8:
    return np.uint8(np.clip(np.rint(number / coding.scale) + coding.zero_point, 0, 255))


def _as_it_is(node: Node, untouched: int, **changes: Any) -> Link:
    def run(operands: Sequence[Coded], _: Coding) -> list[jax.Array]:
        return compat.bind(node.eqn, [each.array for each in operands], node.params | changes)

    return Link((node,), node.inputs, untouched, run)


def _rearrangement(node: Node, _: Scope) -> Link | None:
    """One whose first axes are untouched if they keep their sizes and their places."""
    params = node.params
    if node.name == "reshape" and params["dimensions"] is not None:
        return None
    shapes = [value.shape for value in (*node.inputs, *node.outputs)]
    untouched = _count(all(n == sizes[0] for n in sizes) for sizes in zip(*shapes, strict=False))
    if (places := params.get("permutation", params.get("broadcast_dimensions"))) is not None:
        untouched = min(untouched, _count(place == axis for axis, place in enumerate(places)))
    if node.name == "rev":
        untouched = min((untouched, *params["dimensions"]))
    return _as_it_is(node, untouched)


def _conversion(node: Node, _: Scope) -> Link | None:
    (x,) = node.inputs
    return Link((node,), [x], len(x.shape), lambda xs, _: [xs[0].array]) if x.is_float else None


def _pad(node: Node, scope: Scope) -> Link | None:
    if _scalar(node.inputs[1], scope) != 0:
        return None
    config = node.params["padding_config"]

    def run(operands: Sequence[Coded], coding: Coding) -> list[jax.Array]:
        return [jax.lax.pad(operands[0].array, _code(0, coding), config)]

    return Link((node,), node.inputs[:1], _count(tuple(each) == (0, 0, 0) for each in config), run)


def _clamped(array: jax.Array, clamp: Activation, coding: Coding) -> jax.Array:
    """A ReLU is usually nothing to do, since the least byte stands for 0."""
    low, high = _code(clamp.low, coding), _code(clamp.high, coding)
    return array if low == 0 and high == 255 else jnp.clip(array, low, high)


def _reach_of_clamp(clamp: Activation, ranges: Iterable[Range]) -> Range:
    return Range.of(np.clip(Range.union(ranges), clamp.low, clamp.high))


def _bound(node: Node, scope: Scope) -> Link | None:
    """The larger or the smaller of an array and a number."""
    for x, other in node.inputs, node.inputs[::-1]:
        number = _scalar(other, scope)
        if number is not None and math.isfinite(number) and x.shape == node.output.shape:
            break
    else:
        return None
    clamp = Activation(low=number) if node.name == "max" else Activation(high=number)

    def run(operands: Sequence[Coded], coding: Coding) -> list[jax.Array]:
        return [_clamped(operands[0].array, clamp, coding)]

    return Link((node,), [x], len(x.shape), run, reach=partial(_reach_of_clamp, clamp))


def _max_pool(node: Node, _: Scope) -> Link | None:
    if node.params["workspace"]:
        return None
    clamp, untouched = (
        node.params["clamp"],
        node.params["at"].layout.batch_rank(node.output.aval.ndim),
    )
    pool = _as_it_is(node, untouched, clamp=Activation()).run

    def run(operands: Sequence[Coded], coding: Coding) -> list[jax.Array]:
        return [_clamped(pool(operands, coding)[0], clamp, coding)]

    return Link((node,), node.inputs, untouched, run, reach=partial(_reach_of_clamp, clamp))


def _stock_window(node: Node) -> tuple[int, Window] | None:
    """How many axes come before the window, and the window over all others."""
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    axes = list(zip(*(node.params[name] for name in names), strict=True))
    first = _count(axis == (1, 1, 1, (0, 0)) for axis in axes)
    if first == len(axes) or any(step != 1 for step in node.params["base_dilation"]):
        return None
    return first, Window(*zip(*axes[first:], strict=True))


def _stock_max_pool(node: Node, _: Scope) -> Link | None:
    found = _stock_window(node)
    return found and _as_it_is(node, found[0])


def _summing(nodes: tuple[Node, ...], window: Window, divisor: float, op: str) -> Link | None:
    """For a window over the axes that come just before the last."""
    (x,), rank, shape = nodes[0].inputs, len(window.shape), nodes[-1].output.shape
    if not 0 < rank <= 3 or any(map(jax.export.is_symbolic_dim, x.shape[-rank - 1 :])):
        return None
    if not 0 < window.size <= MOST_PRODUCTS or np.min(window.padding) < 0:
        return None

    def run(operands: Sequence[Coded], out: Coding) -> list[jax.Array]:
        array, coding, _ = operands[0]
        return [between.mean_pool(array, coding, window, out, divisor).reshape(shape)]

    def reach(ranges: Iterable[Range]) -> Range:
        return Range(*(end * window.size / divisor for end in Range.union(ranges)))

    return Link(nodes, [x], len(x.shape) - rank - 1, run, op, reach)


def _with_division(node: Node, scope: Scope) -> tuple[tuple[Node, ...], float]:
    user = node.output.sole_user
    if user and user.name in ("div", "mul") and user.inputs[0] is node.output:
        number = _scalar(user.inputs[1], scope)
        if number and 2.0**-30 < number < 2.0**30 and user.output.shape == node.output.shape:
            return (node, user), number if user.name == "div" else 1 / number
    return (node,), 1


def _stock_sum_pool(node: Node, scope: Scope) -> Link | None:
    if (found := _stock_window(node)) is None:
        return None
    *spatial, channels = zip(*vars(found[1]).values(), strict=True)
    if not spatial or channels != (1, 1, 1, (0, 0)):
        return None
    nodes, divisor = _with_division(node, scope)
    return _summing(nodes, Window(*zip(*spatial, strict=True)), divisor, "avg_pool")


def _global_sum(node: Node, scope: Scope) -> Link | None:
    shape, rank = node.inputs[0].shape, len(node.params["axes"])
    if sorted(node.params["axes"]) != list(range(len(shape)))[-rank - 1 : -1]:
        return None
    window = Window(shape[-rank - 1 : -1], (1,) * rank, (1,) * rank, ((0, 0),) * rank)
    nodes, divisor = _with_division(node, scope)
    return _summing(nodes, window, divisor, "avg_pool")


def _avg_pool(node: Node, _: Scope) -> Link | None:
    at, reduction = node.params["at"], node.params["reduction"]
    if node.params["clamp"] or at.ceil_mode or not at.layout.channels_last:
        return None
    if reduction == Reduction.MEAN and np.any(at.window.padding):  # Its divisors differ.
        untouched = at.layout.batch_rank(node.output.aval.ndim)
        pool = _as_it_is(node, untouched).run

        def run(operands: Sequence[Coded], out: Coding) -> list[jax.Array]:
            return [between.recode(pool(operands, out)[0], operands[0].coding, out)]

        return Link((node,), node.inputs, untouched, run, "avg_pool")
    if reduction == Reduction.ROOT_MEAN_SQUARE:
        return None
    divisor = 1 if reduction == Reduction.SUM else at.window.size
    return _summing((node,), at.window, divisor, "avg_pool")


def _add(node: Node, _: Scope) -> Link | None:
    shape = node.output.shape
    if not shape or jax.export.is_symbolic_dim(shape[-1]):
        return None
    if any(value.shape != shape for value in node.inputs):
        return None

    def run(operands: Sequence[Coded], out: Coding) -> list[jax.Array]:
        return [between.add(*operands[0][:2], *operands[1][:2], out)]

    def reach(ranges: Iterable[Range]) -> Range:
        return Range(*map(sum, zip(*ranges, strict=True)))

    return Link((node,), node.inputs, len(shape), run, "add", reach)


_READERS: dict[str, Callable[[Node, Scope], Link | None]] = {
    **dict.fromkeys(
        "broadcast_in_dim concatenate copy reshape rev slice split squeeze transpose".split(),  # noqa: SIM905
        _rearrangement,
    ),
    **dict.fromkeys(("convert_element_type", "stop_gradient", "name"), _conversion),
    "pad": _pad,
    "max": _bound,
    "min": _bound,
    "add": _add,
    "reduce_sum": _global_sum,
    "reduce_window_max": _stock_max_pool,
    "reduce_window_sum": _stock_sum_pool,
    max_pool_op.primitive.name: _max_pool,
    avg_pool_op.primitive.name: _avg_pool,
}
