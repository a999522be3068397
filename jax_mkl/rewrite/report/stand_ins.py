"""Arguments that are traced without their values, and values to run them with."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jax_mkl.rewrite.state import is_numpy_array

# Never runs: `as_inputs` takes its equations out. The traced call cannot be given inputs itself,
# since that would put the user's objects under a trace that they were not made in.
_stand_in_p = Primitive("jax_mkl_stand_in")
_stand_in_p.def_abstract_eval(lambda *, aval: aval)


def with_stand_ins(argument: Any, replaced: list[Any]) -> Any:
    """With a tracer for each ``ShapeDtypeStruct`` or NumPy array, which joins ``replaced``."""

    def needs_one(leaf: Any) -> bool:
        return isinstance(leaf, jax.ShapeDtypeStruct) or is_numpy_array(leaf)

    def stand_in(leaf: Any) -> Any:
        if not needs_one(leaf):
            return leaf
        replaced.append(leaf)
        return _stand_in_p.bind(aval=jax.typeof(leaf))

    is_changed = any(map(needs_one, jax.tree.leaves(argument)))
    return jax.tree.map(stand_in, argument) if is_changed else argument


def as_inputs(jaxpr: Any) -> Any:
    """``jaxpr``, with its stand-ins as its last inputs."""
    inputs = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is _stand_in_p]
    others = [eqn for eqn in jaxpr.eqns if eqn.primitive is not _stand_in_p]
    return jaxpr.replace(invars=[*jaxpr.invars, *inputs], eqns=others)


def to_run_with(arguments: Sequence[Any]) -> list[Any]:
    """Arrays on their devices, which a run can change without harm to the user's."""
    generator = np.random.default_rng(0)

    def usable(argument: Any) -> Any:
        if isinstance(argument, jax.ShapeDtypeStruct):
            return _made_up(argument, generator)
        if isinstance(argument, jax.core.Tracer):
            raise TypeError("profile: it runs the function, so it cannot be used while tracing")
        if isinstance(argument, jax.Ref):
            return jax.new_ref(argument[...])
        if isinstance(argument, jax.Array) and argument.is_deleted():
            raise ValueError(
                f"profile: a {argument.dtype} array of shape {argument.shape} has been donated or "
                "deleted since the call of explain. Call explain again, with live arrays."
            )
        return argument if isinstance(argument, jax.Array) else jnp.asarray(argument)

    return list(map(usable, arguments))


def _made_up(array: jax.ShapeDtypeStruct, generator: np.random.Generator) -> jax.Array:
    shape, dtype = array.shape, array.dtype
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise ValueError(f"profile: every size must be a number, got the shape {shape}")
    values: Any
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        values = jax.random.split(jax.random.key(0, dtype=dtype), shape)
    elif jnp.issubdtype(dtype, jnp.inexact):
        # A NaN sends some kernels down a slower path. So these are positive, as a variance must
        # be, and as weights they keep a layer's result no larger than its input.
        scale = max(shape[0], shape[-1]) / math.prod(shape) if shape and all(shape) else 1
        values = np.asarray(scale * (0.5 + generator.random(shape, np.float32) / 2)).astype(dtype)
    else:
        values = np.ones(shape, dtype) if dtype == np.bool_ else np.zeros(shape, dtype)
    sharding: Any = array.sharding
    is_placed = sharding is not None and not isinstance(
        getattr(sharding, "mesh", None), jax.sharding.AbstractMesh
    )
    placed: jax.Array = jax.device_put(
        values, sharding if is_placed or sharding is None else sharding.spec
    )
    return placed
