"""The sum of shifted exponentials in ``logsumexp``, ``log_softmax`` and cross-entropy."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_mkl.core import compat, sharding
from jax_mkl.core.backend import Backend
from jax_mkl.core.compat.custom_rules import is_jaxs_own
from jax_mkl.core.primitive import OPS
from jax_mkl.core.routing import element_count, is_ruled_out
from jax_mkl.ops.norm.exp_sum import exp_sum
from jax_mkl.rewrite.graph import VIEWS, Graph, Kernel, Node, Order, Value
from jax_mkl.rewrite.layouts import ELEMENTWISE, Environment, full_order, long_axes
from jax_mkl.rewrite.patterns import picking
from jax_mkl.rewrite.probe import routes_of

# The kernels gain by storing less, which matters only beyond the caches.
_FEWEST_ELEMENTS = 2**20
_STORED = ("kernel", "dot_general", "conv_general_dilated")
WHAT_IS_TAKEN = (
    "a kernel takes only a float32 argument or result of a layer, with 2^20 elements or more, "
    "along its last axis in memory, which is neither short nor split across devices"
)


def is_anchor(eqn: Any) -> bool:
    """Each spelling starts from the largest entry of each row."""
    is_maximum = eqn.primitive is lax.reduce_max_p and len(eqn.params["axes"]) == 1
    return is_maximum and element_count(eqn.invars[0].aval) >= _FEWEST_ELEMENTS


@jax.custom_jvp
def _or_peak(total: jax.Array, peak: jax.Array) -> jax.Array:
    """A row whose largest entry is infinite gives that, and its derivative is still NaN."""
    return jnp.where(jnp.isfinite(peak), total, peak)


_or_peak.defjvp(lambda primals, tangents: (_or_peak(*primals), tangents[0]))


@dataclass(frozen=True)
class LogSumExp(Kernel):
    """With a ``shift`` it is only the sum of ``exp(x - shift)``."""

    x: Value
    axis: int
    result: Value
    shift: Value | None = None

    @property
    def op(self) -> str:
        return "logsumexp"

    @property
    def inputs(self) -> list[Value]:
        return [self.x, self.shift] if self.shift else [self.x]

    @property
    def outputs(self) -> list[Value]:
        return [self.result]

    @property
    def order(self) -> Order:
        held = full_order(self.x.shape, self.x.order)
        return *(axis for axis in held if axis != self.axis), self.axis

    def run(self, environment: Environment) -> None:
        x, rows = environment.take(self.x, self.order), self.order[:-1]
        if self.shift:
            (y,) = exp_sum(x, environment.take(self.shift, self.order))
        else:
            peak = lax.stop_gradient(x).max(-1, keepdims=True)
            y = _or_peak(jnp.log(exp_sum(x, peak)[0]) + peak, peak)
        if len(self.result.shape) < len(self.x.shape):
            y, rows = y[..., 0], tuple(axis - (axis > self.axis) for axis in rows)
        environment.put_result(self.result, y, long_axes(self.result.shape, rows))


def replace_all(graph: Graph, backend: Backend) -> None:
    for node in graph.named("reduce_sum"):
        if (kernel := _spelled_out(node)) and _is_faster(kernel, backend):
            graph.install(node, kernel)
            assert kernel.shift is not None
            picking.replace(graph, kernel.x, kernel.axis, kernel.shift, kernel.result)
    for node in graph.named("custom_jvp_call"):
        if (kernel := _called(node)) and _is_faster(kernel, backend):
            graph.install(node, kernel)
        elif kernel:
            node.is_settled = True  # From inside, its operand would pass for a stored array.


def _spelled_out(total: Node) -> LogSumExp | None:
    (powers,), axes = total.inputs, total.params["axes"]
    exp = powers.producer
    if len(axes) != 1 or exp is None or exp.name != "exp" or not powers.sole_user:
        return None
    difference = exp.inputs[0].producer
    if difference is None or difference.name != "sub" or exp.params.get("accuracy"):
        return None
    (x, shift), axis = difference.inputs, int(axes[0])
    if x.shape != powers.shape or shift.shape != (*x.shape[:axis], 1, *x.shape[axis + 1 :]):
        return None
    has_maximum = any(user.name == "reduce_max" for user in x.users)
    return LogSumExp(x, axis, total.output, shift) if has_maximum else None


def _called(call: Node) -> LogSumExp | None:
    """Newer JAX gives its ``logsumexp`` a rule, which takes a softmax all over again."""
    if len(call.inputs) != 1 or len(call.outputs) != 1 or "mapped_axes" in call.params:
        return None
    jaxpr, _ = compat.split_program(call.params["call_jaxpr"])
    if not (is_jaxs_own(jaxpr) and jaxpr.debug_info.func_name == "_logsumexp_impl"):
        return None
    body = Graph(jaxpr)
    if not ((last := body.outputs[0].producer) and last.name == "add"):
        return None  # JAX prunes unused results, so the one that is left may be the sign.
    sums = list(filter(None, map(_spelled_out, body.named("reduce_sum"))))
    if len(sums) != 1 or [sums[0].x] != body.inputs or any(body.named("transpose")):
        return None
    return LogSumExp(call.inputs[0], sums[0].axis, call.output)


def _is_faster(kernel: LogSumExp, backend: Backend) -> bool:
    x, axis = kernel.x, kernel.axis
    if element_count(x.aval) < _FEWEST_ELEMENTS or long_axes(x.shape, x.order)[-1] != axis:
        return False
    if sharding.may_be_split_unseen(x.aval) or sharding.spec_of(x.aval)[axis]:
        return False
    if x.producer and not _is_from_layer(x):
        return False  # XLA may well never store it.
    return not any(is_ruled_out(route) for _, route in routes_of(kernel, kernel.inputs, backend))


def _is_from_layer(logits: Value) -> bool:
    """Perhaps by way of a bias, a temperature or a cast."""
    count, found = element_count(logits.aval), [logits]
    for value in found:
        node = value.producer
        if node and (node.name in _STORED or node.eqn.primitive in OPS):
            return True
        if node and (node.name in ELEMENTWISE or node.name in VIEWS):
            found += {v for v in node.inputs if element_count(v.aval) == count} - set(found)
    return False
