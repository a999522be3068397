"""Convolutions and dense layers whose weights are known, on kernels that take them packed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_mkl.core.backend import using
from jax_mkl.core.packing import AS_GIVEN, BLOCK_OUTPUTS, FLOAT_DEPTH, Packing
from jax_mkl.core.routing import KERNEL_FLOATS
from jax_mkl.ops.conv import primitives, routes
from jax_mkl.ops.conv.formulas import Epilogue
from jax_mkl.ops.conv.geometry import Geometry
from jax_mkl.ops.conv.layer import Layer
from jax_mkl.ops.conv.weights import apply_packed, best_packing
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.serving.integer_layers import in_integers
from jax_mkl.serving.known import Known, Operation
from jax_mkl.serving.report import LayerNote, noting
from jax_mkl.serving.staging import Scope

_TRANSPOSE = Operation("transpose", lambda w: [w.T], lambda results, _: results[0].T)


@dataclass(frozen=True)
class FrozenLayer:
    """A node of one of our layers. ``weights`` are the same object at every shape."""

    node: Node
    weights: Known
    geometry: Geometry
    is_transposed: bool

    @staticmethod
    def of(node: Node, scope: Scope) -> "FrozenLayer | None":
        is_transposed = node.eqn.primitive is primitives.input_grad.primitive
        if not (is_transposed or node.eqn.primitive is primitives.forward.primitive):
            return None
        weights, geometry = scope.known(node.inputs[1]), node.params["geometry"]
        if weights is None or geometry.instance_axes or not weights.aval.size:
            return None
        if is_transposed and geometry.rank == 0 and geometry.groups == 1:
            (weights,), is_transposed = scope.staging.store.derive(_TRANSPOSE, weights), False
        return FrozenLayer(node, weights, geometry, is_transposed)

    @property
    def epilogue(self) -> Epilogue:
        epilogue: Epilogue = self.node.params["epilogue"]
        return epilogue

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def terms(self) -> tuple[Value | None, Value | None]:
        """The bias and the residual."""
        return self.epilogue.split(tuple(self.node.inputs[2:]))

    @property
    def op(self) -> str:
        return "conv_transpose" if self.is_transposed else "conv" if self.geometry.rank else "dense"

    def note(self, dtype: Any, **remarks: Any) -> LayerNote:
        return LayerNote(self.op, np.dtype(dtype), self.epilogue.bias, **remarks)


def _is_gated(node: Node, scope: Scope) -> bool:
    """Whether it is a layer whose weights are known ones, times something that a call computes."""
    if node.eqn.primitive is not primitives.forward.primitive:
        return False
    weights, first = node.inputs[1], node.params["geometry"].instance_axes
    if scope.known(weights) or not (weights.producer and weights.producer.name == "mul"):
        return False
    factors = filter(scope.known, weights.producer.inputs)
    return any(factor.shape[first:] == weights.shape[first:] for factor in factors)


def packing_as_operation(packing: Packing) -> Operation:
    return Operation(packing, lambda w: [packing.pack(w)], lambda data, _: packing.unpack(data[0]))


def _rounding_to(dtype: Any) -> Operation:
    return Operation(("round", dtype), lambda w: [w.astype(dtype)], lambda w, _: w[0])


@dataclass
class FloatLayers:
    dtype: np.dtype | None = None  # That of the weights, if it is not the model's own.
    notes: list[LayerNote] = field(default_factory=list)
    _why_gated_is_float: ClassVar[str | None] = None

    def for_scope(self, scope: Scope) -> Callable[[Node], Sequence[Any] | None]:
        return partial(self._emit, scope)

    def _emit(self, scope: Scope, node: Node) -> list[jax.Array] | None:
        layer = FrozenLayer.of(node, scope)
        if layer is None:
            is_gated = _is_gated(node, scope)
            return self._gated(scope, node) if is_gated else in_integers(node, scope, self.notes)
        dtype = self.dtype_of(layer)
        with noting(self.notes, layer.note(dtype)):
            return [in_floats(layer, scope, dtype)]

    def _gated(self, scope: Scope, node: Node) -> list[jax.Array]:
        op, dtype = "conv" if node.params["geometry"].rank else "dense", node.inputs[1].dtype
        note = LayerNote(op, dtype, node.params["epilogue"].bias, None, self._why_gated_is_float)
        with noting(self.notes, note):
            return primitives.forward(*map(scope.array, node.inputs), **node.params)

    def dtype_of(self, layer: FrozenLayer) -> np.dtype:
        # Depthwise and other thin layers have few weights, and would widen them at each call.
        is_wide = layer.is_transposed or _packing(layer).depth != AS_GIVEN
        is_narrowed = self.dtype is not None and layer.weights.dtype == np.float32 and is_wide
        return np.dtype(self.dtype if is_narrowed else layer.weights.dtype)


def _packing(layer: FrozenLayer) -> Packing:
    """Half types have the order of float32."""
    weights = layer.weights
    dtype = np.float32 if weights.dtype in KERNEL_FLOATS else weights.dtype
    return best_packing(weights.shape, dtype, layer.geometry)


def _suits_half_units(packing: Packing, dtype: np.dtype) -> bool:
    """Whether the layer is for oneDNN's kernels, which take plain weights and half-type inputs."""
    is_wide = min(packing.inputs, packing.outputs) >= BLOCK_OUTPUTS
    return is_wide and routes.multiplies_natively(dtype)


def in_floats(layer: FrozenLayer, scope: Scope, dtype: np.dtype) -> jax.Array:
    store, weights, geometry = scope.staging.store, layer.weights, layer.geometry
    if dtype != weights.dtype:
        (weights,) = store.derive(_rounding_to(dtype), weights)
    packing = _packing(layer)
    on_half_units = _suits_half_units(packing, dtype)
    computed = dtype if on_half_units else layer.x.dtype
    x, bias, residual = (
        None if value is None else jnp.asarray(scope.array(value), computed)
        for value in (layer.x, *layer.terms)
    )
    assert x is not None
    activation, backend = layer.epilogue.activation, layer.node.params["backend"]
    with using(backend):
        if layer.is_transposed or packing.depth != FLOAT_DEPTH or on_half_units:
            op = primitives.input_grad if layer.is_transposed else primitives.forward
            w = jnp.asarray(scope.staging.array(weights), computed)
            y = primitives.apply_filter(op, x, w, bias, residual, activation, geometry=geometry)
        else:
            data = scope.staging.array(*store.derive(packing_as_operation(packing), weights))
            y = apply_packed(
                Layer("freeze", x, data, bias, residual, activation), packing, geometry, 0
            )
    return y.astype(layer.node.output.dtype)
