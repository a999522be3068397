"""The entries of a ``log_softmax`` that the labels pick, without the others or their gradient."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core import compat
from jax_mkl.core.routing import element_count
from jax_mkl.rewrite.graph import Graph, Kernel, Node, Value
from jax_mkl.rewrite.layouts import Environment, is_sharded

# With fewer classes for each label, picking from the logits saves nothing.
_FEWEST_CLASSES = 128


@dataclass(frozen=True)
class LogSoftmax:
    """``result = x - shift - log_sum``. Those two terms have one entry along ``axis``."""

    x: Value
    axis: int
    terms: tuple[Value, Value]
    result: Value

    @property
    def classes(self) -> int:
        return int(self.x.shape[self.axis])


@dataclass(frozen=True)
class _Picked(Kernel):
    source: LogSoftmax
    labels: Value
    reader: Node

    @property
    def op(self) -> str:
        return "gather"

    @property
    def inputs(self) -> list[Value]:
        return [self.source.x, self.labels, *self.source.terms]

    @property
    def outputs(self) -> list[Value]:
        return self.reader.outputs

    def is_outside(self, labels: jax.Array) -> jax.Array:
        return (labels < 0) | (labels > min(self.source.classes - 1, np.iinfo(labels.dtype).max))


class Gathered(_Picked):
    """The reader is a gather of single classes."""

    def run(self, environment: Environment) -> None:
        x, indices, *terms = map(environment.take, self.inputs)
        eqn, params = self.reader.eqn, self.reader.params
        is_class = np.equal(params["dimension_numbers"].start_index_map, self.source.axis)
        is_class = is_class.reshape(*[1] * (indices.ndim - 1), -1)
        # The terms have a single class. An index that is out of range must stay so.
        rows = jnp.where(is_class, self.is_outside(indices).astype(indices.dtype), indices)
        unordered = {**params, "unique_indices": False, "indices_are_sorted": False}
        (picked,) = compat.bind(eqn, [x, indices], params)
        for term in terms:
            picked -= compat.bind(eqn, [term, rows], unordered)[0]
        environment.put(self.reader.output, picked)


class OneHotSum(_Picked):
    """The reader sums the product with the labels' ``one_hot``, over the classes at least."""

    def run(self, environment: Environment) -> None:
        x, labels, shift, log_sum = map(environment.take, self.inputs)
        picked = jnp.take_along_axis(x, labels, self.source.axis, mode="clip") - shift - log_sum
        # A label that is out of range picks nothing, and a NaN in its row still shows.
        picked = jnp.where(self.is_outside(labels), 0 * log_sum, picked)
        (total,) = compat.bind(self.reader.eqn, [picked], self.reader.params)
        environment.put(self.reader.output, total)


def replace(graph: Graph, x: Value, axis: int, shift: Value, total: Value) -> None:
    """``total`` is the sum of ``exp(x - shift)`` over ``axis``."""
    source = _log_softmax(x, axis, shift, total)
    reader = source.result.sole_user if source else None
    if source is None or reader is None or reader.is_settled:
        return
    if (
        is_sharded(x)
        or jax.export.is_symbolic_dim(x.shape[axis])
        or source.classes < _FEWEST_CLASSES
    ):
        return
    if kernel := _gathered(source, reader) or _one_hot_sum(source, reader):
        graph.install(kernel.reader, kernel)


def _log_softmax(x: Value, axis: int, shift: Value, total: Value) -> LogSoftmax | None:
    log_sum = total
    for name in ("broadcast_in_dim", "log"):
        if not (node := log_sum.sole_user) or node.name != name:
            return None
        log_sum = node.output
    outer = log_sum.sole_user
    if not (outer and outer.name == "sub" and log_sum.shape == shift.shape):
        return None
    inner = outer.inputs[0].producer
    if not (inner and inner.name == "sub" and inner.inputs == [x, shift]):
        return None
    return LogSoftmax(x, axis, (shift, log_sum), outer.output)


def _gathered(source: LogSoftmax, gather: Node) -> _Picked | None:
    if gather.name != "gather":
        return None
    if element_count(gather.output.aval) * _FEWEST_CLASSES > element_count(source.x.aval):
        return None  # Each term costs a gather of its own, and a scatter in the gradient.
    params, axis = gather.params, source.axis
    fills_nan = params["fill_value"] is None or math.isnan(params["fill_value"])
    is_indexed = axis in params["dimension_numbers"].start_index_map
    is_single = is_indexed and params["slice_sizes"][axis] == 1
    return Gathered(source, gather.inputs[1], gather) if fills_nan and is_single else None


def _one_hot_sum(source: LogSoftmax, product: Node) -> _Picked | None:
    total = product.output.sole_user if product.name == "mul" else None
    if not (total and total.name == "reduce_sum" and source.axis in total.params["axes"]):
        return None
    cast = product.other_input(source.result).producer
    equality = cast.inputs[0].producer if cast and cast.name == "convert_element_type" else None
    if not (equality and equality.name == "eq" and product.output.aval == source.result.aval):
        return None
    for labels, numbers in (equality.inputs, equality.inputs[::-1]):
        iota = numbers.producer
        counts = iota and iota.name == "iota" and iota.params["dimension"] == source.axis
        is_integer = jnp.issubdtype(labels.dtype, np.integer)
        if counts and is_integer and labels.shape == source.terms[0].shape:
            covers = numbers.shape[source.axis] == source.classes <= np.iinfo(labels.dtype).max
            return OneHotSum(source, labels, total) if covers else None
    return None
