"""Large draws from JAX's default generator."""

from dataclasses import dataclass
from typing import Any

import jax

from jax_mkl.core.backend import Backend
from jax_mkl.core.routing import element_count, is_ruled_out
from jax_mkl.ops.random_bits import random_bits
from jax_mkl.rewrite.graph import Graph, Kernel, Value
from jax_mkl.rewrite.layouts import Environment, is_sharded
from jax_mkl.rewrite.probe import routes_of

_FEWEST_ELEMENTS = 2**15


def is_anchor(eqn: Any) -> bool:
    if eqn.primitive.name != "random_bits" or len(eqn.outvars) != 1:
        return False
    keys, bits = eqn.invars[0].aval, eqn.outvars[0].aval
    # Without this flag, which is on by default, the generator numbers its elements otherwise.
    with eqn.ctx.manager:
        is_default = str(keys.dtype) == "key<fry>" and jax.threefry_partitionable.value
    is_static = not any(map(jax.export.is_symbolic_dim, eqn.params["shape"]))
    is_large = element_count(bits) >= _FEWEST_ELEMENTS
    return bool(is_default and is_static and is_large and bits.dtype.itemsize <= 4)


@dataclass(frozen=True)
class RandomBits(Kernel):
    keys: Value
    bits: Value

    @property
    def op(self) -> str:
        return "random_bits"

    @property
    def inputs(self) -> list[Value]:
        return [self.keys]

    @property
    def outputs(self) -> list[Value]:
        return [self.bits]

    def run(self, environment: Environment) -> None:
        keys = jax.random.key_data(environment.take(self.keys))
        (words,) = random_bits(keys, shape=self.bits.shape[len(self.keys.shape) :])
        # Narrower draws are the low bits of the same words.
        environment.put(self.bits, words.astype(self.bits.dtype))


def replace_all(graph: Graph, backend: Backend) -> None:
    # JAX's check for a key that is used twice has to see what uses it.
    for node in () if jax.config.values["jax_debug_key_reuse"] else graph.named("random_bits"):
        if is_anchor(node.eqn) and not is_sharded(node.output):
            kernel = RandomBits(node.inputs[0], node.output)
            if not any(is_ruled_out(way) for _, way in routes_of(kernel, kernel.inputs, backend)):
                graph.install(node, kernel)
