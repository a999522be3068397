"""Where XLA is as fast as the normalisation kernels. Each function gives the reason, or None."""

from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import element_count
from jax_mkl.ops.norm.rows import Rows

_FEWEST_ELEMENTS = 4096
_FEWEST_PER_CHANNEL = 16
_SHORTEST_ROW = 8
_FEWEST_ROWS_PER_EXAMPLE = 8


def _size_objection(elements: int) -> str | None:
    return f"{elements} elements do not pay for a call" if elements < _FEWEST_ELEMENTS else None


def channel_objection(elements: int, rows: int, inner: int) -> str | None:
    """A channel has ``rows`` runs of ``inner`` contiguous elements."""
    if rows * inner < _FEWEST_PER_CHANNEL:
        return f"{rows * inner} elements do not pay for a channel's own statistics"
    return _size_objection(elements)


def row_objection(x: Shaped, rows: Rows) -> str | None:
    if not rows.are_contiguous:
        return (
            "the kernel needs the normalised axes last, and two transposes cost more than it saves"
        )
    if (length := rows.nominal_length(x)) < _SHORTEST_ROW:
        return f"rows of {length} do not fill a vector"
    return _size_objection(element_count(x))


def example_objection(rows: int) -> str | None:
    if rows < _FEWEST_ROWS_PER_EXAMPLE:
        return f"in a sharded program, {rows} rows do not pay for an example's own parameters"
    return None
