"""``lax.pmean`` for use inside a custom derivative.

For ``grad(jit(vmap(f)))``, JAX traces a custom derivative after ``vmap`` has returned, and refuses
its own collectives since their axis is out of scope. It still batches what it traced, so a
primitive that does not ask for its axis works there.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


@dataclass(frozen=True)
class NamedAxes:
    mesh: tuple[Hashable, ...] = ()  # Of `shard_map` and `pmap`.
    mapped: tuple[Hashable, ...] = ()  # Of `vmap`.

    @staticmethod
    def in_scope(names: Sequence[Hashable]) -> "NamedAxes":
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return NamedAxes(
            tuple(name for name in names if name in manual),
            tuple(name for name in names if name not in manual),
        )

    def __bool__(self) -> bool:
        return bool(self.mesh or self.mapped)

    def mean(self, values: jax.Array) -> jax.Array:
        for name in self.mapped:
            values = _mapped_mean_p.bind(values, name=name)
        return jax.lax.pmean(values, self.mesh) if self.mesh else values


def _batch(axis_data: Any, operands: Any, axes: Any, *, name: Hashable) -> tuple[Any, int | None]:
    (values,), (axis,) = operands, axes
    if axis_data.name != name:
        return _mapped_mean_p.bind(values, name=name), axis
    return values if axis is None else values.mean(axis), None


def _unbound(*_: Any, name: Hashable) -> NoReturn:
    raise ValueError(f"batch_norm: axis_name={name!r} is needed outside the vmap that names it")


_mapped_mean_p = Primitive("jax_mkl_mapped_mean")
_mapped_mean_p.def_impl(_unbound)
_mapped_mean_p.def_abstract_eval(lambda values, name: values)
mlir.register_lowering(_mapped_mean_p, _unbound)
ad.deflinear2(_mapped_mean_p, lambda dy, _, name: [_mapped_mean_p.bind(dy, name=name)])
batching.fancy_primitive_batchers[_mapped_mean_p] = _batch
