"""Window reductions, in the order in which their input is held, with what belongs to them."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_mkl.core.activation import Activation, parse_activation
from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import Declined
from jax_mkl.core.window import Window
from jax_mkl.ops.pool.geometry import Reduction
from jax_mkl.ops.pool.primitives import avg_pool_op, max_pool_backward_op, max_pool_op
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Order, Value
from jax_mkl.rewrite.layouts import (
    Environment,
    full_order,
    permuted,
    permuted_type,
    relabelled,
)
from jax_mkl.rewrite.patterns import single
from jax_mkl.rewrite.patterns.activations import CLAMPS
from jax_mkl.rewrite.patterns.epilogue import Aligned, arithmetic_on
from jax_mkl.rewrite.rules.window import Pooling, as_pooling

REDUCTIONS = {
    "reduce_window_max": Reduction.MAX,
    "reduce_window_min": Reduction.MIN,
    "reduce_window_sum": Reduction.SUM,
}
_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
_SELECTORS = {Reduction.MAX: lax.ge_p, Reduction.MIN: lax.le_p}


def replace_all(graph: Graph, backend: Backend, fuses: bool) -> None:
    for node in graph.named(*REDUCTIONS):
        # A sum of ones counts an average's elements, and goes if the average is recognised.
        if node.inputs[0].constant is None:
            _replace_reduction(graph, node, backend, fuses)
    for node in graph.named("select_and_scatter_add"):
        if rule := single.ask(node, backend):
            single.replace(graph, node, rule)


@dataclass
class _Pool:
    source: Aligned
    result: Aligned
    reduction: Reduction
    clamp: Activation
    pooling: Pooling
    order: Order


def _replace_reduction(graph: Graph, node: Node, backend: Backend, fuses: bool) -> None:
    (x,) = node.inputs
    order = full_order(x.shape, x.order)
    window = {name: permuted(node.params[name], order) for name in _WINDOW}
    aval = permuted_type(x.aval, order)
    # A gradient may yet be taken. If none is, the op chooses again when it is lowered.
    if not single.ask(node, backend, aval, differentiated=True, **window):
        return
    pooling = as_pooling(aval, **window)
    assert not isinstance(pooling, Declined)
    ends = Aligned.itself(x), Aligned.itself(node.output)
    pool = _Pool(*ends, REDUCTIONS[node.name], Activation(), pooling, order)
    gradients = [user for user in x.users if _is_gradient(user, node)]
    if fuses and not gradients:
        if pool.reduction == Reduction.SUM:
            _take_division(pool, node)
        else:
            _take_clamp(pool)
    shape = pooling.shape(pooling.at.output_shape)
    workspace = Value(jax.core.ShapedArray(shape, pooling.at.workspace_dtype))

    def run(environment: Environment) -> None:
        operand = pooling.prepare(pool.source.take(environment, order, aval.shape))
        params = {"at": pooling.at, "reduction": pool.reduction, "clamp": pool.clamp}
        if pool.reduction in _SELECTORS:
            y, *offsets = max_pool_op(operand, workspace=bool(gradients), backend=backend, **params)
            environment.put(workspace, offsets[0] if offsets else None)
        else:
            (y,) = avg_pool_op(operand, backend=backend, **params)
        pool.result.put(environment, pooling.restore(y), order)

    names = {Reduction.MAX: "max_pool", Reduction.MIN: "min_pool", Reduction.SUM: "sum_pool"}
    fused = [str(pool.clamp)] * bool(pool.clamp)
    kernel = Kernel(names.get(pool.reduction, "avg_pool"), run, fused)
    graph.replace(node, kernel, [pool.source.value], [pool.result.value, workspace])
    for gradient in gradients:
        _replace_gradient(graph, gradient, pool, workspace, backend)


def _is_gradient(user: Node, node: Node) -> bool:
    return (
        user.name == "select_and_scatter_add"
        and node.output.is_float
        and user.inputs[1] is node.inputs[0]
        and user.params["select_prim"] is _SELECTORS.get(REDUCTIONS[node.name])
        and all(user.params[name] == node.params[name] for name in _WINDOW[:3])
        and all(step == 1 for name in _WINDOW[3:] for step in node.params[name])
    )


def _replace_gradient(
    graph: Graph, node: Node, pool: _Pool, workspace: Value, backend: Backend
) -> None:
    dy, pooling = node.inputs[0], pool.pooling

    def run(environment: Environment) -> None:
        operands = pooling.prepare(environment.take(dy, pool.order)), environment.take(workspace)
        (dx,) = max_pool_backward_op(*operands, at=pooling.at, backend=backend)
        environment.put_result(node.output, pooling.restore(dx), pool.order)

    graph.replace(node, Kernel("max_pool_backward", run), [dy, workspace], node.outputs)


def _take_clamp(pool: _Pool) -> None:
    """A ReLU commutes with taking the largest element, and so do their derivatives."""
    after = pool.result.past_views()
    user = after.value.sole_user
    if user and user.name in CLAMPS:
        pool.clamp = parse_activation("accelerate", user.name, user.output.dtype)
        pool.result = after.beside(user.output)
        return
    before = pool.source
    while (node := before.value.producer) and before.value.sole_user:
        if node.name in CLAMPS and _every_window_has_input(pool.pooling.at.window):
            pool.clamp = parse_activation("accelerate", node.name, node.output.dtype)
            pool.source = before.beside(node.inputs[0])
        if (new := relabelled(node)) is None:
            return
        before = Aligned(node.inputs[0], {old: before.axes[axis] for old, axis in new.items()})


def _every_window_has_input(window: Window) -> bool:
    """A window of padding alone gives an infinity, which a later clamp would change."""
    sides = zip(window.padding, window.shape, strict=True)
    return max(window.dilation) == 1 and all(0 <= min(pair) <= max(pair) < n for pair, n in sides)


def _take_division(pool: _Pool, node: Node) -> None:
    found = arithmetic_on(pool.result, ["div", "mul"])
    if found is None or np.min(pool.pooling.at.window.padding) < 0:
        return
    user, other, result = found
    size = pool.pooling.at.window.size
    divisor = size if user.name == "div" else 1 / size
    if other.value.constant is not None:
        if math.isclose(other.value.constant, divisor, rel_tol=2e-7):
            pool.reduction, pool.result = Reduction.MEAN_WITH_PADDING, result
    elif user.name == "div" and _counts_elements(other.before_views(), node):
        pool.reduction, pool.result = Reduction.MEAN, result


def _counts_elements(divisor: Aligned, total: Node) -> bool:
    """Whether it is the same window's sum over ones."""
    count = divisor.value.producer
    if count is None or count.name != "reduce_window_sum" or count.inputs[0].constant != 1:
        return False
    ours, theirs = _moving_axes(total), _moving_axes(count)
    if list(ours.values()) != list(theirs.values()):
        return False
    # An axis that has shrunk to one element needs no lining up.
    return all(divisor.axes.get(b, a) == a for a, b in zip(ours, theirs, strict=True))


def _moving_axes(node: Node) -> dict[int, tuple[Any, ...]]:
    """For each axis that the window moves along, its length and the window's parameters."""
    windows = zip(*(node.params[name] for name in _WINDOW), strict=True)
    return {
        axis: (node.inputs[0].shape[axis], *window)
        for axis, window in enumerate(windows)
        if window != (1, 1, (0, 0), 1, 1)
    }
