"""Ops on explicit meshes, where an array's sharding is part of its type.

Batch axes keep their sharding. All other axes are made whole before an op sees them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def spec_of(aval: Any) -> tuple[Any, ...]:
    """The explicit mesh axes, or None, that each axis is split over."""
    return tuple(aval.sharding.spec.partitions)


def may_be_split_unseen(aval: Any) -> bool:
    """On an automatic mesh, XLA may split any axis, and the type does not say so."""
    mesh = aval.sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def device_count(axis_context: Any) -> int:
    """How many devices XLA will split what is being lowered across, beyond ``shard_map``'s."""
    if hasattr(axis_context, "manual_axes"):
        sizes = axis_context.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in axis_context.manual_axes)
    return getattr(axis_context, "num_devices", 1)


def _is_eager(*operands: Any) -> bool:
    """Outside ``jit`` and ``set_mesh``, only the arrays know the devices of their mesh."""
    traced = any(isinstance(operand, jax.core.Tracer) for operand in operands)
    return not traced and jax.sharding.get_abstract_mesh().empty


def like_batch(x: jax.Array, batch_axes: int) -> NamedSharding | None:
    """The sharding of an array with the batch axes of ``x``, if any of those is split."""
    aval = jax.typeof(x)
    batch = spec_of(aval)[:batch_axes]
    if not any(batch) or _is_eager(x):
        return None
    return NamedSharding(aval.sharding.mesh, PartitionSpec(*batch))


def align(operands: Sequence[Any], batch_counts: Sequence[int]) -> Sequence[Any]:
    """Shard the operands' batch axes alike, and nothing else."""
    avals = [jax.typeof(operand) for operand in operands]
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return operands
    # The first operand with a split batch decides, so that no mesh axis is used twice.
    batches = [spec_of(aval)[:count] for aval, count in zip(avals, batch_counts, strict=False)]
    batch = next((spec for spec in batches if any(spec)), ())
    aligned: list[Any] = []
    for operand, aval, count in zip(operands, avals, batch_counts, strict=False):
        spec = (*batch[:count], *[None] * aval.ndim)[: aval.ndim]
        if aval.sharding.mesh.empty and _is_eager(*operands):
            placed = next(o for o in operands if jax.typeof(o).sharding.mesh.explicit_axes)
            operand = jax.device_put(
                operand, NamedSharding(placed.sharding.mesh, PartitionSpec(*spec))
            )
        # Results take the first operand's mesh. To put another on it for no other reason would
        # fail under vmap, which splits that operand's cotangent over a mesh that it lacks.
        elif spec != spec_of(aval) or (aval.sharding.mesh.empty and not aligned):
            with jax.sharding.use_abstract_mesh(mesh):
                operand = jax.sharding.reshard(operand, NamedSharding(mesh, PartitionSpec(*spec)))
        aligned.append(operand)
    return aligned


def left_to_compiler(
    function: Callable[..., Sequence[jax.Array]], results: Sequence[Any]
) -> Callable[..., Sequence[jax.Array]]:
    """Let ``function`` reshape and gather freely, which typed shardings do not allow."""
    mesh = results[0].sharding.mesh
    if not mesh.explicit_axes:
        return function

    def run(*operands: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            outputs: Sequence[jax.Array] = jax.sharding.auto_axes(
                lambda *args: list(function(*args)),
                axes=mesh.explicit_axes,
                out_sharding=[result.sharding.spec for result in results],
            )(*operands)
        return outputs

    return run


def without_gathering(
    function: Callable[[jax.Array], jax.Array], x: jax.Array, batch_axes: int, spec: Sequence[Any]
) -> jax.Array:
    """``function(x)``, split as ``spec``, for an op that XLA can do shard by shard on any axis."""
    aval = jax.typeof(x)
    if not any(spec_of(aval)[batch_axes:]):
        return function(x)
    mesh = aval.sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=PartitionSpec(*spec)
        )
        result: jax.Array = jax.jit(automatic)(x)
    return result
