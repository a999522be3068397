"""Products that a loop only adds up, done as one product after it.

These are the gradients of a scan's fixed weights. Each step would read and write a whole matrix to
add a few rows' share. This runs when a program is lowered, so it needs no derivative.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax

from jax_mkl.core import compat
from jax_mkl.core.backend import DEFAULT_BACKEND
from jax_mkl.core.custom_call import nominal_shape
from jax_mkl.core.routing import KERNEL_FLOATS, element_count
from jax_mkl.ops.conv.costs import is_large_product
from jax_mkl.ops.conv.geometry import DENSE
from jax_mkl.ops.conv.primitives import filter_grad
from jax_mkl.rewrite import labels
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.rewrite.loops import memory
from jax_mkl.rewrite.loops.body import Loop, Varies, bytes_of, depth_of, nodes_for
from jax_mkl.rewrite.loops.places import MOVES
from jax_mkl.rewrite.loops.products import gains_from_more_rows
from jax_mkl.rewrite.loops.replay import Arrays, Replay, in_place_of

_HALVES = (jnp.bfloat16, jnp.float16)
_ADDITIONS = frozenset({"add", "add_any"})
# Linear in all of their operands together.
_LINEAR = MOVES | _ADDITIONS | {"concatenate", "stack", "pad", "neg", "sub", "psum_invariant"}


@dataclass(frozen=True)
class _Total:
    """A carry to which each step adds a fixed linear function of some products."""

    carry: Value
    terms: tuple[Value, ...]
    nodes: tuple[Node, ...]  # The products and that function, in an order in which they can run.

    @property
    def products(self) -> set[Node]:
        return {node for node in self.nodes if node.name == "dot_general"}

    def added_up(self, replay: Replay, stacks: Arrays) -> Any:
        """All steps together may pass the range or the precision that suits one step's product."""
        dtype = jnp.float32 if self.carry.dtype == jnp.float16 else self.carry.dtype
        known: Arrays = {}

        def read(value: Value) -> Any:
            return known[value] if value in known else jnp.astype(replay.fixed(value), dtype)

        for node in self.nodes:
            with in_place_of(node), node.eqn.ctx.manager:
                if node.name == "dot_general":
                    results = [_summed(node, [stacks[value] for value in node.inputs], dtype)]
                elif node.name == "convert_element_type":
                    results = [read(node.inputs[0])]
                else:
                    results = compat.bind(node.eqn, list(map(read, node.inputs)), node.params)
            known.update(zip(node.outputs, results, strict=True))
        initial = jnp.astype(replay.initial[self.carry], dtype)
        return reduce(lax.add, map(read, self.terms), initial).astype(self.carry.dtype)


@dataclass(frozen=True)
class Sums:
    loop: Loop
    totals: tuple[_Total, ...]
    block_bytes: ClassVar[int] = memory.SMALL_BLOCK

    @property
    def products(self) -> list[Node]:
        products = {product for total in self.totals for product in total.products}
        return sorted(products, key=lambda node: node.position)

    @property
    def bytes_per_step(self) -> int:
        return _new_bytes(self.loop, self.products)

    def run(self, *operands: Any) -> list[Any]:
        replay = Replay(self.loop, operands)
        factors = [value for product in self.products for value in product.inputs]
        last, stacks = replay.run_the_rest([total.carry for total in self.totals], factors)
        last |= {total.carry: total.added_up(replay, stacks) for total in self.totals}
        return replay.results(last, stacks)


def find(loop: Loop) -> Sums | None:
    totals = [
        total
        for carry in loop.carries
        if (total := _total(loop, carry)) and all(_pays(loop, node) for node in total.products)
    ]
    # A product that the loop needs in any case would be computed twice.
    while totals:
        factors = [value for total in totals for node in total.products for value in node.inputs]
        left = {*loop.left_without([total.carry for total in totals], ()), *nodes_for(factors)}
        if all(total.products.isdisjoint(left) for total in totals):
            return Sums(loop, tuple(totals))
        totals = [total for total in totals if total.products.isdisjoint(left)]
    return None


def _total(loop: Loop, carry: Value) -> _Total | None:
    value, terms = carry, []
    while value is not loop.updates[carry]:
        user = value.sole_user
        if not (user and user.name in _ADDITIONS and user.output.aval == carry.aval):
            return None
        terms.append(user.other_input(value))
        value = user.output
    nodes = _linear_nodes(loop, terms) if carry.is_float and value.sole_user else None
    return _Total(carry, tuple(terms), tuple(nodes)) if nodes else None


def _linear_nodes(loop: Loop, terms: Sequence[Value]) -> list[Node] | None:
    """The products and what leads from them to the terms, if that is linear in them alone."""
    found: set[Node] = set()
    stack = list(terms)
    while stack:
        value = stack.pop()
        if (node := value.producer) is None or loop.varies(value) is Varies.FIXED:
            if value.constant != 0:
                return None
        elif node not in found:
            if (operands := _linear_in(loop, node)) is None:
                return None
            found.add(node)
            stack += operands
    return sorted(found, key=lambda node: node.position)


def _linear_in(loop: Loop, node: Node) -> list[Value] | None:
    """The operands in which it is linear. A product has none."""
    if node.name == "dot_general":
        return None if labels.backend_of(node.scope) == "xla" else []
    if node.name == "mul":
        operands = [each for each in node.inputs if loop.varies(each) is not Varies.FIXED]
        return operands if len(operands) == 1 else None
    if node.name == "convert_element_type":
        widens = node.inputs[0].dtype in _HALVES and node.output.dtype == jnp.float32
        return node.inputs if widens else None
    return node.inputs if node.name in _LINEAR else None


def _new_bytes(loop: Loop, products: Sequence[Node]) -> int:
    factors = {value for product in products for value in product.inputs}
    return bytes_of(factors - {*loop.xs, *loop.used_ys})


def _pays(loop: Loop, product: Node) -> bool:
    """A step must write much less to the stacks than it would to the sum."""
    is_smaller = 2 * _new_bytes(loop, [product]) <= bytes_of(product.outputs)
    return is_smaller and gains_from_more_rows(depth_of(product), product.output)


def _suits_a_kernel(product: Node, first: Any, second: Any, dtype: Any) -> bool:
    """A dense layer's gradient reads the stacks as they lie, where XLA would transpose one."""
    summed, batch = product.params["dimension_numbers"]
    rows, mesh = tuple(range(first.ndim - 2)), product.output.aval.sharding.mesh
    return (
        first.ndim == second.ndim > 1
        and tuple(map(tuple, (*summed, *batch))) == (rows, rows, (), ())
        and first.dtype == second.dtype == dtype
        and first.dtype in KERNEL_FLOATS
        and product.params["precision"] is None
        and not (mesh.auto_axes or mesh.explicit_axes)
        and is_large_product(
            math.prod(nominal_shape(first)[:-1]), element_count(product.output.aval)
        )
    )


def _summed(product: Node, stacks: Sequence[Any], dtype: Any) -> Any:
    params = product.params
    if dtype != product.output.dtype:
        stacks = [stack.astype(dtype) for stack in stacks]
        params = {**params, "preferred_element_type": jnp.dtype(dtype)}
    summed, batch = params["dimension_numbers"]
    if _suits_a_kernel(product, stacks[0], stacks[1], dtype):
        backend = labels.backend_of(product.scope) or DEFAULT_BACKEND
        return filter_grad(*stacks, geometry=DENSE, bias=False, backend=backend)[0]
    numbers = (
        tuple((0, *(axis + 1 for axis in axes)) for axes in summed),
        tuple(tuple(axis + 1 for axis in axes) for axes in batch),
    )
    return compat.bind(product.eqn, stacks, {**params, "dimension_numbers": numbers})[0]
