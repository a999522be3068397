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
from jax_mkl.rewrite.layouts import permuted
from jax_mkl.rewrite.loops import memory
from jax_mkl.rewrite.loops.body import Loop, Varies, bytes_of, nodes_for
from jax_mkl.rewrite.loops.places import MOVES
from jax_mkl.rewrite.loops.products import gains_from_more_rows
from jax_mkl.rewrite.loops.replay import Replay, in_place_of

_ADDITIONS = frozenset({"add", "add_any"})
# Linear in all of their operands together.
_LINEAR = MOVES | _ADDITIONS | {"concatenate", "stack", "pad", "neg", "sub", "psum_invariant"}


@dataclass(frozen=True)
class _Total:
    """A carry to which each step adds a fixed linear function of some products."""

    carry: Value
    terms: tuple[Value, ...]
    products: frozenset[Node]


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
        for product in self.products:
            with in_place_of(product):
                replay.know(product.output, _summed(product, [stacks[v] for v in product.inputs]))
        for total in self.totals:
            terms = map(replay.fixed, total.terms)
            last[total.carry] = reduce(lax.add, terms, replay.initial[total.carry])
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
    products: set[Node] = set()
    is_linear = all(_is_linear(loop, term, products) for term in terms)
    if not (carry.is_float and value.sole_user and is_linear and products):
        return None
    return _Total(carry, tuple(terms), frozenset(products))


def _is_linear(loop: Loop, value: Value, products: set[Node]) -> bool:
    """In products alone, which are added to ``products``."""
    node = value.producer
    if node is None or loop.varies(value) is Varies.FIXED:
        return value.constant == 0
    if node.name == "dot_general":
        products.add(node)
        return labels.backend_of(node.scope) != "xla" and value.is_float
    operands = node.inputs
    if node.name == "mul":
        operands = [each for each in operands if loop.varies(each) is not Varies.FIXED]
        is_linear = len(operands) == 1
    elif node.name == "convert_element_type":  # A sum of many steps could overflow float16.
        is_linear = operands[0].dtype == jnp.bfloat16 and value.is_float
    else:
        is_linear = node.name in _LINEAR
    return is_linear and all(_is_linear(loop, operand, products) for operand in operands)


def _new_bytes(loop: Loop, products: Sequence[Node]) -> int:
    factors = {value for product in products for value in product.inputs}
    return bytes_of(factors - {*loop.xs, *loop.used_ys})


def _pays(loop: Loop, product: Node) -> bool:
    """A step must write much less to the stacks than it would to the sum."""
    (summed, _), _ = product.params["dimension_numbers"]
    rows = math.prod(permuted(nominal_shape(product.inputs[0].aval), summed))
    is_smaller = 2 * _new_bytes(loop, [product]) <= bytes_of(product.outputs)
    return is_smaller and gains_from_more_rows(rows, product.output)


def _suits_a_kernel(product: Node, first: Any, second: Any) -> bool:
    """A dense layer's gradient reads the stacks as they lie, where XLA would transpose one."""
    summed, batch = product.params["dimension_numbers"]
    rows, mesh = tuple(range(first.ndim - 2)), product.output.aval.sharding.mesh
    return (
        first.ndim == second.ndim > 1
        and tuple(map(tuple, (*summed, *batch))) == (rows, rows, (), ())
        and first.dtype == second.dtype == product.output.dtype
        and first.dtype in KERNEL_FLOATS
        and product.params["precision"] is None
        and not (mesh.auto_axes or mesh.explicit_axes)
        and is_large_product(
            math.prod(nominal_shape(first)[:-1]), element_count(product.output.aval)
        )
    )


def _summed(product: Node, stacks: Sequence[Any]) -> Any:
    summed, batch = product.params["dimension_numbers"]
    if _suits_a_kernel(product, *stacks):
        backend = labels.backend_of(product.scope) or DEFAULT_BACKEND
        return filter_grad(*stacks, geometry=DENSE, bias=False, backend=backend)[0]
    numbers = (
        tuple((0, *(axis + 1 for axis in axes)) for axes in summed),
        tuple(tuple(axis + 1 for axis in axes) for axes in batch),
    )
    with product.eqn.ctx.manager:
        return compat.bind(product.eqn, stacks, {**product.params, "dimension_numbers": numbers})[0]
