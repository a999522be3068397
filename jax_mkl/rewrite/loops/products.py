"""Products of scanned inputs with fixed weights, done for all steps at once.

A step with few rows reads all of the weights for little work. Many steps together read them once.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from jax_mkl.core.routing import element_count
from jax_mkl.rewrite.graph import VIEWS, Node, Value
from jax_mkl.rewrite.loops import memory
from jax_mkl.rewrite.loops.body import Loop, Varies, bytes_of, nodes_for, rows_of
from jax_mkl.rewrite.loops.replay import Replay

# With this many rows, one step's product is as efficient as all steps'.
_MANY_ROWS = 128
# XLA compiles a loop with smaller products into one tight function.
_FEWEST_MULTIPLICATIONS = 2**12


def gains_from_more_rows(rows: int, weights: Value) -> bool:
    return rows < _MANY_ROWS and rows * element_count(weights.aval) >= _FEWEST_MULTIPLICATIONS


@dataclass(frozen=True)
class Hoisted:
    loop: Loop
    values: tuple[Value, ...]
    block_bytes: ClassVar[int] = memory.SMALL_BLOCK

    @property
    def bytes_per_step(self) -> int:
        return memory.peak(_scanned_nodes(self.loop, self.values))

    def run(self, *operands: Any) -> list[Any]:
        replay = Replay(self.loop, operands)
        replay.stacked(self.values)
        return replay.results(*replay.run_the_rest())


def find(loop: Loop) -> Hoisted | None:
    chosen = {_with_bias(loop, node.output) for node in _worthwhile(loop)}
    left = loop.left_without((), chosen)
    read = [*loop.graph.outputs, *(value for node in left for value in node.inputs)]
    values = tuple(dict.fromkeys(value for value in read if value in chosen))
    return Hoisted(loop, values) if values else None


def _worthwhile(loop: Loop) -> list[Node]:
    """A step must read more as weights than it would as stacks, which no cache holds."""
    needed = set(loop.left_without((), ()))
    found = []
    for node in filter(needed.__contains__, loop.layers(Varies.SCANNED)):
        nodes = _scanned_nodes(loop, [node.output])
        layers = [(each, loop.weights_of(each)) for each in nodes if each.name == "dot_general"]
        weights = [each.inputs[index] for each, index in layers if index is not None]
        index = loop.weights_of(node)
        assert index is not None
        stacked = max(memory.peak(nodes), bytes_of([node.inputs[1 - index]]))
        gains = gains_from_more_rows(rows_of(node, index) * loop.pending.copies, node.inputs[index])
        if gains and stacked <= bytes_of(weights):
            found.append(node)
    return found


def _scanned_nodes(loop: Loop, values: Any) -> list[Node]:
    return [node for node in nodes_for(values) if loop.varies(node.outputs[0]) is Varies.SCANNED]


def _with_bias(loop: Loop, value: Value) -> Value:
    """A dense layer's kernel adds the bias, and its gradient then leaves the loop too."""
    while (user := value.sole_user) and (user.name == "add" or user.name in VIEWS):
        is_same_size = element_count(user.output.aval) == element_count(value.aval)
        others = (operand for operand in user.inputs if operand is not value)
        if not is_same_size or any(loop.varies(other) is not Varies.FIXED for other in others):
            break
        value = user.output
    return value
