"""What an attention computes, and on which arrays."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jax_mkl.core.custom_call import Shaped


@dataclass(frozen=True)
class Attention:
    """``where(keep, softmax(where(visible, q.k * scale + bias, fill)) * keep_scale, 0) @ v``."""

    scale: float
    fill: float
    # For the query, key, value and result: whether it is (..., heads, length, size), and not
    # (..., length, heads, size).
    heads_first: tuple[bool, bool, bool, bool] = (False, False, False, False)
    # Query i sees the keys from i - left to i + right. None is no limit.
    window: tuple[int | None, int | None] = (None, None)
    keep_scale: float = 1.0
    # Whether the bias, which must be given, is added after the `where`, and so to the fill too.
    bias_last: bool = False
    precision: Any = None  # For lax. It has no effect on a CPU.


class Operands(NamedTuple):
    """Arrays, or their shapes and dtypes. Query head n reads key head ``n // group``."""

    query: Any
    key: Any
    value: Any
    # These three are (*batch, heads, queries, keys), and any axis may have one entry for all.
    bias: Any = None
    mask: Any = None  # True is visible.
    keep: Any = None  # True survives dropout.
    # int32, with the batch's shape. They hide the scores past them.
    query_lengths: Any = None
    key_lengths: Any = None

    def given(self) -> dict[str, Any]:
        return {name: array for name, array in self._asdict().items() if array is not None}


# The operands with an entry for each score.
PER_SCORE = ("bias", "mask", "keep")


def heads_and_length(array: Shaped, heads_first: bool) -> tuple[Any, Any]:
    outer, inner = array.shape[-3:-1]
    return (outer, inner) if heads_first else (inner, outer)


def forward_results(operands: Operands, attention: Attention) -> list[Shaped]:
    """The result, and the workspace: each row's largest score and the inverse of its sum.

    One log-sum would not do, since a row of hidden scores is so low that it absorbs the logarithm.
    """
    query = operands.query
    heads, length = heads_and_length(query, attention.heads_first[0])
    rows = (heads, length) if attention.heads_first[3] else (length, heads)
    batch = query.shape[:-3]
    return [
        jax.ShapeDtypeStruct((*batch, *rows, operands.value.shape[-1]), query.dtype),
        jax.ShapeDtypeStruct((*batch, heads, length, 2), "float32"),
    ]
