"""``explain``: what runs each op of a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax_mkl.core.backend import current_backend
from jax_mkl.rewrite import options
from jax_mkl.rewrite.accelerate import original
from jax_mkl.rewrite.report.profile import Profile, measure
from jax_mkl.rewrite.report.program import Program, final_program
from jax_mkl.rewrite.report.row import Row
from jax_mkl.rewrite.report.table import Table

__all__ = ["Explanation", "Row", "explain"]

_HEADINGS = ("op", "where", "inputs", "output", "backend", "kernel", "fused, or why XLA keeps it")


@dataclass(frozen=True, repr=False)
class Explanation(Table[Row]):
    """A sequence of rows, which prints as a table."""

    rows: tuple[Row, ...]
    advice: tuple[str, ...]
    _program: Program | None = field(default=None, compare=False)

    def profile(self, repeats: int = 5) -> Profile:
        """Compile and run the function, and give each op's share of the time.

        The arguments and the state are left as they were. Arrays are made up for those that were
        given as ``jax.ShapeDtypeStruct``.

        Args:
            repeats: How many runs are timed, after two that warm up. The times are the means over
                the faster half.

        Returns:
            A table for a terminal, with a chart in a notebook. It is also a sequence of rows, the
            slowest first, which have ``kind``, ``calls``, ``seconds`` and ``share`` besides the
            fields of an explanation's. They add up to its ``seconds``, the wall time of one run.
            Its ``by_kind()`` sums the rows, and its ``xla_steps()`` takes XLA's row apart.

        Raises:
            RuntimeError: JAX's profiler is already running.

        Example:
            >>> import jax, jax.numpy as jnp, jax_mkl
            >>> def layer(w, x):
            ...     return jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME"))
            >>> report = jax_mkl.explain(layer, jnp.ones((16, 8, 3, 3)), jnp.ones((4, 8, 32, 32)))
            >>> sorted(row.op for row in report.profile())
            ['XLA', 'conv', 'overhead']
        """
        if isinstance(repeats, bool) or not hasattr(repeats, "__index__"):
            raise TypeError(f"profile: repeats must be an integer, got {repeats!r}")
        if repeats < 1:
            raise ValueError(f"profile: repeats must be at least 1, got {repeats}")
        if self._program is None:
            raise ValueError("profile: this explanation is a copy of the rows; call explain again")
        return measure(self._program, int(repeats))

    def _cells(self) -> list[Sequence[str]]:
        return [_HEADINGS, *map(_with_backend, self.rows)]

    def _footer(self) -> list[str]:
        if not self.rows:
            return ["There is no convolution, pooling, norm or other heavy op in this function."]
        ours = sum(row.kernel is not None for row in self.rows)
        ops_by_remedy: dict[str, dict[str, None]] = {}
        for row in self.rows:
            if row.remedy:
                ops_by_remedy.setdefault(row.remedy, {})[row.op] = None
        return [
            f"Under accelerate, jax_mkl runs {ours} of these {len(self)} ops.",
            *(f"{', '.join(ops)} on XLA: {remedy}" for remedy, ops in ops_by_remedy.items()),
            *self.advice,
        ]


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What runs each heavy op of ``accelerate(fn)(*args, **kwargs)``: our kernel, or XLA and why.

    ``fn`` is traced and not run, and the arrays in its state are left as they were. The kernels are
    those of this machine and of the backend in force, on one device. A primitive that holds a
    program and that ``accelerate`` does not enter, such as ``custom_linear_solve``, has a row too.

    Args:
        fn: A stock function, one that uses our ops, or an accelerated one.
        *args: Its arguments. A ``jax.ShapeDtypeStruct`` can stand for an array.
        **kwargs: Likewise.

    Returns:
        A table for a terminal or a notebook. It is also a sequence of rows with the fields ``op``,
        ``where``, ``inputs``, ``output``, ``kernel``, ``fused``, ``reason``, ``remedy`` and
        ``backend``. The last says whose kernel it is: "onednn", "native" or "xla". Its ``advice``
        says what would gain more, and its ``profile()`` runs the function and times each op.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> def layer(w, x):
        ...     return jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME"))
        >>> (row,) = jax_mkl.explain(layer, jnp.ones((16, 8, 3, 3)), jnp.ones((4, 8, 32, 32)))
        >>> row.op, row.fused, row.output.shape
        ('conv', ('relu',), (4, 16, 32, 32))
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, got {fn!r}")
    fn, winograd = original(fn)
    winograd = winograd or bool(options.process.enabled and options.process.enabled.winograd)
    program = final_program(fn, args, kwargs, current_backend(), winograd)
    entries = program.entries()
    advice = dict.fromkeys(entry.advice for entry in entries if entry.advice)
    return Explanation(tuple(entry.row for entry in entries), tuple(advice), program)


def _with_backend(row: Row) -> tuple[str, ...]:
    """A line of the table. Programs unpack ``Row.cells``, so that has no cell for the backend."""
    *before, kernel, remark = row.cells()
    return *before, row.backend, kernel, remark
