"""One op of an explanation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_mkl.core.routing import Owner


@dataclass(frozen=True)
class Row:
    """One op. ``kernel`` is None if XLA runs it, and then ``reason`` says why."""

    op: str
    where: str  # The named scopes round it, such as a Flax module's path.
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    output: jax.ShapeDtypeStruct | None  # None if it gives no array.
    kernel: str | None
    fused: tuple[str, ...] = ()
    reason: str | None = None
    backend: Owner = "xla"  # Whose kernel it is.
    remedy: str | None = None  # What the user can do about ``reason``.

    def cells(self) -> tuple[str, ...]:
        inputs = " ".join(map(_type_text, self.inputs))
        remark = self.reason or " + ".join(self.fused)
        output = "" if self.output is None else _type_text(self.output)
        return self.op, self.where, inputs, output, self.kernel or "XLA", remark


def row_of(op: str, inputs: Sequence[Any], outputs: Sequence[Any], **fields: Any) -> Row:
    """With the types of the first two arrays that go in, and of the first that comes out."""
    operands, results = _array_types(inputs), _array_types(outputs)
    return Row(op, "", operands[:2], results[0] if results else None, None, **fields)


def _array_types(values: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    arrays = (value.aval for value in values if hasattr(value.aval, "dtype"))
    return tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in arrays)


def _type_text(array: jax.ShapeDtypeStruct) -> str:
    name = array.dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
    return f"{name}[{','.join(map(str, array.shape))}]"
