"""What `enable()` costs where programs are compiled and hardly run.

Every timed call has a shape that its process has not seen, so no cache of JAX's or of ours answers
for it. All peers draw the same sequence of shapes, and the first call's results are checked.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.suite import XLA, Suite, Task
from benchmarks.suites._one_line import ENABLE, UNFUSED, StockRow
from benchmarks.suites.spellings import convolution
from benchmarks.tasks import jax_export, jax_route, random_array

Size = TypeVar("Size")


def unseen(sizes: Sequence[Size]) -> Iterator[Size]:
    """In a seeded order, so that a peer that gets further does not get larger ones."""
    while True:
        jax.clear_caches()  # An earlier row or round may have had the same sizes.
        yield from (sizes[index] for index in np.random.default_rng(0).permutation(len(sizes)))


def one_op(x):
    return x + 1


def adam_update(x):
    """Of 16 arrays, which all start from `x`."""
    updated = []
    for index in range(16):
        weight, gradient, first, second = (x[index:] * scale for scale in (1, 2, 3, 4))
        first, second = 0.9 * first + 0.1 * gradient, 0.99 * second**2 + 0.01 * gradient**2
        updated.append((weight - 1e-3 * first / (jnp.sqrt(second) + 1e-8), first, second))
    return updated


def pendulums(angles):
    def step(state, _):
        angle, speed = state
        speed -= 0.01 * jnp.sin(angle)
        return (angle + 0.01 * speed, speed), None

    (angles, _), _ = lax.scan(step, (angles, jnp.zeros_like(angles)), length=50)
    return jnp.sum(angles**2)


def mixture_likelihood(x):
    def log_density(point):
        return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(point, jnp.sort(x)[::50], 0.3))

    return jax.vmap(log_density)(x).sum()


@dataclass(frozen=True)
class NothingToMatch(StockRow):
    """The time to trace and compile a function of one vector."""

    title: str
    function: Callable[[Any], Any]
    tolerance: float = 0  # The compiled programs are the same.

    @property
    def name(self) -> str:
        return f"Nothing to match: {self.title}"

    def xla(self) -> list[Task]:
        lengths = unseen(range(1000, 2000))

        def compile_next() -> Any:
            x = jax.ShapeDtypeStruct((next(lengths),), np.float32)
            return x.shape, jax.jit(self.function).lower(x).compile()

        def export(result: Any) -> list[np.ndarray]:
            shape, compiled = result
            return jax_export(compiled(random_array(shape)))

        return [Task(compile_next, export, jax_route(compile_next()[1]))]


def _max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def one_convolution(weights, x):
    return convolution(x, weights[0])


def network(weights, x):
    for w in weights:
        x = convolution(x, w)
        x = (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5)
        x = _max_pool(jax.nn.relu(x))
    return jnp.mean(x**2)


@dataclass(frozen=True)
class Stream(StockRow):
    """The time to compile for an image of a new size and to run on it once."""

    title: str
    function: Callable[[Any, Any], Any]
    tolerance: float = 2e-4

    @property
    def name(self) -> str:
        return f"New shapes: {self.title}"

    def xla(self) -> list[Task]:
        sizes = unseen(list(itertools.product(range(48, 80), repeat=2)))
        weights = [jnp.array(random_array((3, 3, 32, 32), seed)) for seed in (1, 2, 3)]
        largest = random_array((1, 80, 80, 32))

        def run_next() -> Any:
            height, width = next(sizes)
            x = jax.device_put(largest[:, :height, :width])
            return jax.block_until_ready(self.function(weights, x))

        route = jax_route(jax.jit(self.function).lower(weights, largest).compile())
        return [Task(run_next, jax_export, route)]


SUITE = Suite(
    "Tracing and compiling, for a new shape each time",
    [
        NothingToMatch("one op", one_op),
        NothingToMatch("an Adam update", adam_update),
        NothingToMatch("the gradient of a scan", jax.grad(pendulums)),
        NothingToMatch("the gradient of a likelihood", jax.value_and_grad(mixture_likelihood)),
        Stream("an eager convolution", one_convolution),
        Stream("a network", jax.jit(network)),
        # Rounding can flip a ReLU or a pool's winner.
        Stream("a network's gradient", jax.jit(jax.grad(network)), 1e-2),
    ],
    peers=(ENABLE, UNFUSED, XLA),
    ours=ENABLE,
)
