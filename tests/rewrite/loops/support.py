"""Cells written by hand, and what is left in a program's loops."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid

import jax_mkl
from jax_mkl.core import compat
from tests.rewrite.comparing import QUICKLY, assert_close, normal, with_gradients
from tests.support import targets_in

STEPS, BATCH, FEATURES, UNITS = 6, 3, 20, 16


def drawn(tree):
    """Every array different, and none zero, as biases and states are at first."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [normal(*leaf.shape, seed=seed) * 0.3 for seed, leaf in enumerate(leaves)]
    return structure.unflatten(a.astype(b.dtype) for a, b in zip(arrays, leaves, strict=True))


def arrays(*shapes, dtype="float32"):
    return drawn([jax.ShapeDtypeStruct(shape, dtype) for shape in shapes])


def weights(gates, features=FEATURES, units=UNITS):
    return arrays((features, gates * units), (units, gates * units), (gates * units,))


def lstm_step(w, state, x):
    return lstm_update(x @ w[0] + state[0] @ w[1] + w[2], state[1])


def lstm_update(gates, c):
    i, f, g, o = jnp.split(gates, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def lstm(w, xs, **options):
    zeros = jnp.zeros_like(xs[0], shape=(*xs.shape[1:-1], len(w[1])))
    return lax.scan(lambda state, x: lstm_step(w, state, x), (zeros, zeros), xs, **options)


def compiled(function, *args):
    return jax.jit(function).lower(*args).compile(QUICKLY)


def same_as_stock(function, *args, transform=with_gradients, tolerance=2e-4):
    """Gives our program. The stock one is compiled apart, where no pass of ours sees it."""
    ours = compiled(transform(jax_mkl.accelerate(function)), *args)
    assert_close(ours(*args), compiled(transform(function), *args)(*args), tolerance)
    return ours


def same_values(function, *args, **options):
    """A stock loop's gradient takes long to compile, so tests that add no derivative skip it."""
    return same_as_stock(function, *args, transform=lambda function: function, **options)


def layers_in(program):
    """How many recurrences it runs on the kernel, each with its gradient."""
    targets = targets_in(program)
    assert targets.count("recurrence") == targets.count("recurrence_backward")
    return targets.count("recurrence")


def products_in_loops(function, *args):
    """How many a step has in each scan of the program that is compiled."""

    def counts(jaxpr):
        for eqn in jaxpr.eqns:
            for inner in compat.programs_among(eqn.params):
                if eqn.primitive.name == "scan":
                    yield sum(each.primitive.name == "dot_general" for each in inner.eqns)
                yield from counts(inner)

    return list(counts(jax_mkl.explain(function, *args)._program.jaxpr))
