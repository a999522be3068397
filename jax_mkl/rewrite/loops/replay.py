"""Tracing a loop again, with some of its work done for all steps at once."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util

from jax_mkl.core import compat
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.rewrite.loops import memory
from jax_mkl.rewrite.loops.body import Loop, Varies, bytes_of, is_mappable, nodes_for

Arrays = dict[Value, Any]


class Replay:
    """The arrays behind a loop's values. A stack has an entry for each step, on its first axis."""

    def __init__(self, loop: Loop, operands: Sequence[Any]) -> None:
        arrays = dict(zip(loop.graph.inputs, operands, strict=True))
        self.loop = loop
        self.initial = {value: arrays[value] for value in loop.carries}
        self.stacks = {value: arrays[value] for value in loop.xs}
        self._fixed = {value: arrays[value] for value in loop.consts}

    def fixed(self, value: Value) -> Any:
        return evaluate([value], self._fixed)[0]

    def stacked(self, values: Sequence[Value]) -> list[Any]:
        """For values that can be computed from the fixed ones and the stacks."""
        if missing := [value for value in values if value not in self.stacks]:
            sources = self._prepare(missing)

            def step(*entries: Any) -> list[Any]:
                return evaluate(missing, self._fixed | dict(zip(sources, entries, strict=True)))

            stacks = jax.vmap(step, axis_size=self.loop.steps)
            self.stacks.update(zip(missing, stacks(*map(self.stacks.get, sources)), strict=True))
        return [self.stacks[value] for value in values]

    def run_the_rest(
        self, without: Sequence[Value] = (), extra: Sequence[Value] = ()
    ) -> tuple[Arrays, Arrays]:
        """The last value of each other carry, and the stacks of the used results and ``extra``."""
        loop = self.loop
        updates = {carry: new for carry, new in loop.updates.items() if carry not in without}
        wanted = [*loop.used_ys, *extra]
        ys = list(dict.fromkeys(y for y in wanted if y not in self.stacks))
        if not updates and self._is_light(ys):
            return {}, dict(zip(wanted, self.stacked(wanted), strict=True))
        sources = self._prepare([*updates.values(), *ys])

        def step(state: list[Any], entries: list[Any]) -> tuple[list[Any], list[Any]]:
            known = dict(zip([*updates, *sources], [*state, *entries], strict=True))
            results = evaluate([*updates.values(), *ys], self._fixed | known)
            return results[: len(updates)], results[len(updates) :]

        last, stacks = lax.scan(
            step,
            [self.initial[carry] for carry in updates],
            [self.stacks[source] for source in sources],
            length=None if sources else loop.steps,  # It checks only a number.
            reverse=loop.reverse,
            unroll=loop.node.params["unroll"],
        )
        return dict(zip(updates, last, strict=True)), self.stacks | dict(
            zip(ys, stacks, strict=True)
        )

    def results(self, last: Mapping[Value, Any], stacks: Mapping[Value, Any]) -> list[Any]:
        """Those of the scan. Nothing reads the ones that are missing."""
        loop = self.loop
        arrays = [*map(last.get, loop.carries), *map(stacks.get, loop.ys)]
        return [
            typed_as(array, value.aval) if value.users else jnp.zeros(())
            for array, value in zip(arrays, loop.node.outputs, strict=True)
        ]

    def _prepare(self, values: Sequence[Value]) -> list[Value]:
        """Gives the stacks that they read. Their products' fixed factors are computed now."""
        nodes = nodes_for(values, self.stacks)
        products = (node for node in nodes if node.name == "dot_general")
        factors = dict.fromkeys(
            value
            for product in products
            for value in (*product.inputs, product.output)
            if value.producer and self.loop.varies(value) is Varies.FIXED
        )
        # Weights that are kept compressed must not all be expanded at once.
        if bytes_of(factors) <= max(memory.SMALL_BLOCK, bytes_of(self.loop.consts)):
            evaluate(list(factors), self._fixed)
        read = [*values, *(value for node in nodes for value in node.inputs)]
        return list(dict.fromkeys(value for value in read if value in self.stacks))

    def _is_light(self, values: Sequence[Value]) -> bool:
        """Whether all steps can be done at once, in little memory."""
        nodes = nodes_for(values, self.stacks)
        nodes = [node for node in nodes if self.loop.varies(node.output) is not Varies.FIXED]
        return all(map(is_mappable, nodes)) and memory.fits(self.loop, memory.peak(nodes))


def evaluate(values: Sequence[Value], known: Arrays) -> list[Any]:
    """What is computed on the way is added to ``known``."""

    def read(value: Value) -> Any:
        return known[value] if value.literal is None else value.literal

    for node in nodes_for(values, known):
        with in_place_of(node), node.eqn.ctx.manager:
            results = compat.bind(node.eqn, list(map(read, node.inputs)), node.params)
        for value, result in zip(node.outputs, results, strict=True):
            known.setdefault(value, result)
    return list(map(read, values))


def in_place_of(node: Node) -> AbstractContextManager[Any]:
    """What is traced inside has the node's source line, scopes and labels."""
    scope = source_info_util.current_name_stack() + node.scope
    return source_info_util.user_context(node.eqn.source_info.traceback, name_stack=scope)


def typed_as(array: Any, aval: Any) -> Any:
    if aval.sharding.mesh.explicit_axes and jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    return compat.varying_and_weak_like(array, aval)
