"""The rows of ``explain`` as JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from jax_mkl.serving.file import array_types
from jax_mkl.serving.report import FrozenExplanation, FrozenRow


@dataclasses.dataclass(frozen=True, repr=False)
class SavedExplanation(FrozenExplanation):
    def profile(self, repeats: int = 5) -> NoReturn:
        raise ValueError("profile: a loaded model has only its rows; profile it before saving it")

    def _footer(self) -> list[str]:
        return [*super()._footer(), "The kernels are those of the machine that saved the model."]


def encoded(explanation: FrozenExplanation) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, jax.ShapeDtypeStruct):
            return array_types.encoded(value)
        return value.name if isinstance(value, np.dtype) else value

    rows = [jax.tree.map(plain, vars(row)) for row in explanation]
    return {"rows": rows, "advice": explanation.advice}


def decoded(saved: Mapping[str, Any], array_type: array_types.Decoder) -> SavedExplanation:
    """Fields that a later release has added are left out."""
    names = {field.name for field in dataclasses.fields(FrozenRow)}

    def row(fields: Mapping[str, Any]) -> FrozenRow:
        known = {name: value for name, value in fields.items() if name in names}
        return dataclasses.replace(
            FrozenRow(**known),
            inputs=tuple(map(array_type, fields["inputs"])),
            output=fields["output"] and array_type(fields["output"]),
            fused=tuple(fields["fused"]),
            dtype=fields["dtype"] and array_types.dtype_named(fields["dtype"]),
        )

    explanation = SavedExplanation(tuple(map(row, saved["rows"])), tuple(saved["advice"]))
    repr(explanation)  # Raises here, and not later, if a field has the wrong type.
    return explanation
