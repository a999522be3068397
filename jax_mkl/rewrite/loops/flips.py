"""Libraries run a layer backwards by flipping its sequences, where the loop could turn round."""

from collections.abc import Iterator

from jax_mkl.rewrite.graph import Graph, Node, Value
from jax_mkl.rewrite.loops.body import Loop


def cancel(graph: Graph, loop: Loop) -> None:
    """For a loop that is about to be traced again, in the direction that it has after this."""
    scan, carried = loop.node, len(loop.carries)
    before = [list(_before(stack)) for stack in scan.inputs[len(loop.consts) + carried :]]
    after = [list(_after(stack)) for stack in scan.outputs[carried:] if stack.users]
    turns = bool(before) and all(len(flips) % 2 for flips in (*before, *after))
    loop.reverse ^= turns
    for flips in (*before, *after):
        for flip in flips if turns else flips[len(flips) % 2 :]:
            graph.expand(flip, lambda array: [array], flip.inputs)


def _before(value: Value, time: int = 0) -> Iterator[Node]:
    """The flips of the time axis that only this value sees, past transposes."""
    while value.sole_user and (node := value.producer):
        if node.name == "transpose":
            time = node.params["permutation"][time]
        elif _flips(node, time):
            yield node
        else:
            return
        value = node.inputs[0]


def _after(value: Value, time: int = 0) -> Iterator[Node]:
    while node := value.sole_user:
        if node.name == "transpose":
            time = list(node.params["permutation"]).index(time)
        elif _flips(node, time):
            yield node
        else:
            return
        value = node.output


def _flips(node: Node, axis: int) -> bool:
    return node.name == "rev" and tuple(node.params["dimensions"]) == (axis,)
