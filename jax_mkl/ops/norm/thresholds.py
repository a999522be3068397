"""Where XLA is as fast as the normalisation kernels. Each function gives the reason, or None."""

from jax_mkl.core import native
from jax_mkl.core.custom_call import Shaped
from jax_mkl.core.routing import element_count, size_objection
from jax_mkl.ops.norm.rows import Rows

# XLA needs several steps for a norm or a softmax, and wins only by compiling a tiny loop whole.
_FEWEST_IN_ROWS = 256
_FEWEST_IN_CHANNELS = 16384
FEWEST_PER_CHANNEL = 16
_SHORTEST_RUN = 16
_LONG_ROW = 32768
# On several devices each example has its own copy of the parameters.
FEWEST_ROWS_PER_EXAMPLE = 8


def channel_objection(x: Shaped, runs: int, length: int) -> str | None:
    """A channel has ``runs`` runs of ``length`` contiguous elements."""
    if runs * length < FEWEST_PER_CHANNEL:
        return f"{runs * length} elements do not pay for a channel's own statistics"
    if runs < length < _SHORTEST_RUN:
        return f"runs of {length} do not fill a vector, and {runs} are too few to lay side by side"
    return size_objection(x, _FEWEST_IN_CHANNELS)


def row_objection(
    x: Shaped, rows: Rows, shortest: int = 4, fewest: int = _FEWEST_IN_ROWS
) -> str | None:
    if not rows.are_contiguous:
        return "the kernel needs the normalised axes last, which would take two transposes"
    length = rows.nominal_length(x)
    if length < shortest:
        return f"rows of {length} do not fill a vector"
    if length >= _LONG_ROW and element_count(x) < 2 * native.threads_per_call() * length:
        return "the kernel gives each thread whole rows, and there are too few"
    return size_objection(x, fewest)
