"""How much memory the steps of a loop may take when they are done at once.

A loop is often there to save memory. So a long one is cut into blocks of steps, and only the steps
of one block are done at once.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import jax.numpy as jnp
from jax import lax

from jax_mkl.core import compat
from jax_mkl.rewrite.graph import Graph, Node
from jax_mkl.rewrite.loops.body import Loop, bytes_of

# What a block may take, in bytes. XLA may hold two copies, and from 32 MiB on the C library gives a
# program's memory back after each call, which can cost more than all of its arithmetic.
SMALL_BLOCK = 12 * 2**20
# For a cell with a gradient, which copies each block's gates.
LARGE_BLOCK = 64 * 2**20
# Fewer steps do not repay what is done once for all of them.
FEWEST_STEPS = 4


class Plan(Protocol):
    """Another way to compute a loop's results from its operands."""

    @property
    def loop(self) -> Loop: ...

    @property
    def block_bytes(self) -> int: ...

    @property
    def bytes_per_step(self) -> int:
        """What it takes beyond the loop's own memory."""

    def run(self, *operands: Any) -> list[Any]: ...


def peak(nodes: Sequence[Node]) -> int:
    """An estimate for one step. XLA fuses or frees the small values between the large ones."""
    products = [node.output for node in nodes if node.name == "dot_general"]
    others = (bytes_of(node.outputs) for node in nodes if node.name != "dot_general")
    return max(bytes_of(products), *others, 0)


def fits(loop: Loop, bytes_per_step: int, block_bytes: int = SMALL_BLOCK) -> bool:
    most = max(block_bytes // loop.pending.copies, 2 * loop.stacked_bytes)
    return loop.length * bytes_per_step <= most


def is_possible(plan: Plan) -> bool:
    """Whether the whole loop fits, or at least a few of its steps do."""
    few = FEWEST_STEPS * plan.bytes_per_step * plan.loop.pending.copies
    can_be_cut = few <= plan.block_bytes and not plan.loop.has_free_length
    return can_be_cut or fits(plan.loop, plan.bytes_per_step, plan.block_bytes)


def carry_out(graph: Graph, plan: Plan) -> list[Node]:
    """Gives the nodes that stand in the loop's place.

    Blocks are scans like the loop, for which the plan has to be made again.
    """
    loop = plan.loop
    if fits(loop, plan.bytes_per_step, plan.block_bytes):
        return graph.expand(loop.node, plan.run, loop.node.inputs)
    most = plan.block_bytes // (plan.bytes_per_step * loop.pending.copies)
    # A length that divides the loop's saves compiling one more block.
    lengths = range(most, max(FEWEST_STEPS, most // 4) - 1, -1)
    length = next((length for length in lengths if loop.length % length == 0), most)
    return graph.expand(loop.node, partial(_in_blocks, loop, length), loop.node.inputs)


def _in_blocks(loop: Loop, length: int, *operands: Any) -> list[Any]:
    """The scan as a loop over shorter scans, and one more for the steps that are left over."""
    fixed, carried = len(loop.consts), len(loop.carries)
    consts, xs = operands[:fixed], operands[fixed + carried :]
    state = list(operands[fixed : fixed + carried])
    count, left = divmod(loop.length, length)

    def block(state: Sequence[Any], xs: Sequence[Any], steps: int = length) -> tuple[Any, Any]:
        params = {**loop.node.params, "length": steps, "reverse": loop.reverse}
        results = compat.bind(loop.node.eqn, [*consts, *state, *xs], params)
        return results[:carried], results[carried:]

    # The steps that are left over run last.
    order = -1 if loop.reverse else 1
    parts = [lax.split(x, [count * length, left][::order])[::order] for x in xs]
    blocks = [whole.reshape(count, length, *whole.shape[1:]) for whole, _ in parts]
    state, ys = lax.scan(block, state, blocks, length=count, reverse=loop.reverse)
    ys = [y.reshape(count * length, *y.shape[2:]) for y in ys]
    if left:
        state, more = block(state, [rest for _, rest in parts], left)
        ys = [jnp.concatenate(pair[::order]) for pair in zip(ys, more, strict=True)]
    return [*state, *ys]
