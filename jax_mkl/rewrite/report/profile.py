"""Each op's share of the time that the whole compiled program takes."""

import math
import re
import statistics
import timeit
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jax_mkl.core import compat
from jax_mkl.rewrite.report import stand_ins
from jax_mkl.rewrite.report.chart import Bar, bar_chart
from jax_mkl.rewrite.report.program import ABSORBED, Entry, Program
from jax_mkl.rewrite.report.row import Row
from jax_mkl.rewrite.report.steps import Step, steps_in
from jax_mkl.rewrite.report.table import Table
from jax_mkl.rewrite.report.timeline import Run, timed_runs

_XLA, _OVERHEAD, _OTHER = "XLA", "overhead", "other"
_HEADINGS = ("share", "ms", "calls", "op", "where", "inputs", "output", "kernel", "remark")
_REST = Row(_XLA, "", (), None, None, reason="all of XLA's work that has no row of its own")
_WAITING = Row(_OVERHEAD, "", (), None, None, reason="the call, memory, and waking threads")
# The first that is part of an op's name.
_KINDS = (
    *("conv_input_grad", "conv_filter_grad", "conv"),
    *("dense_input_grad", "dense_filter_grad", "dense"),
    *("attention", "norm", "pool", "softmax", "activation", "resize", "lstm", "gru"),
)
_COLOURS = {_XLA: "#e69f00", _OVERHEAD: "#999999"}
_OUR_COLOUR = "#0072b2"
_NOTABLY_SLOWER = 1.25


@dataclass(frozen=True, kw_only=True)
class TimedRow(Row):
    """An op with its time in one run of the program."""

    kind: str
    calls: int
    seconds: float
    share: float  # Of the wall time, from 0 to 1.


@dataclass(frozen=True, repr=False)
class Profile(Table[TimedRow]):
    """A sequence of rows, the slowest first, which prints as a table."""

    rows: tuple[TimedRow, ...]
    seconds: float  # The wall time of one run.
    _xla_steps: tuple[TimedRow, ...] = field(default=(), compare=False)
    _unprofiled_seconds: float = field(default=math.inf, compare=False)

    def by_kind(self) -> "Profile":
        """With one row for each kind of op. All that XLA runs is one kind."""
        kinds = defaultdict(list)
        for row in self.rows:
            kinds[row.kind].append(row)
        return replace(self, rows=_slowest_first(map(_total, kinds.values())))

    def xla_steps(self) -> "Profile":
        """The row ``XLA`` taken apart, with one row for each step of the compiled program."""
        return replace(self, rows=self._xla_steps)

    def _cells(self) -> list[Sequence[str]]:
        return [_HEADINGS, *map(_timed_cells, self.rows)]

    def _footer(self) -> list[str]:
        xla = sum(row.share for row in self.rows if row.kind == _XLA)
        ours = sum(row.share for row in self.rows if row.kind not in (_XLA, _OVERHEAD))
        summary = (
            f"One run takes {self.seconds * 1e3:.2f} ms. In these rows, jax_mkl has {ours:.1%} of "
            f"that time and XLA has {xla:.1%}."
        )
        if self.seconds > _NOTABLY_SLOWER * self._unprofiled_seconds:
            summary += f" A run without the profiler took {self._unprofiled_seconds * 1e3:.2f} ms."
        return [summary]

    def _repr_html_(self) -> str:
        bars = [
            Bar(row.op, row.share, value, _COLOURS.get(row.kind, _OUR_COLOUR))
            for row in self.by_kind()
            for value in [f"{row.share:.1%}, {row.seconds * 1e3:.2f} ms"]
        ]
        return bar_chart(bars, "The share of the time for each kind of op") + super()._repr_html_()


def measure(program: Program, repeats: int) -> Profile:
    arguments = stand_ins.to_run_with(program.arguments)

    def jax_mkl_profile(*arrays: Any) -> Any:
        return compat.evaluate(program.jaxpr, arrays)

    # Or the persistent cache could answer with the same code under other marks.
    with compat.caching_by_metadata_too():
        compiled = jax.jit(jax_mkl_profile).lower(*arguments).compile()

    def run() -> None:
        jax.block_until_ready((compiled(*arguments), [ref[...] for ref in refs]))
        jax.effects_barrier()

    refs = [argument for argument in arguments if isinstance(argument, jax.Ref)]
    run()  # It makes the kernels' plans.
    unprofiled = timeit.timeit(run, number=1)
    steps = steps_in(compiled.as_text() or "")
    ours = {name for name, step in steps.items() if step.target}
    runs = timed_runs(run, f"jit_{jax_mkl_profile.__name__}", repeats, ours)
    # Whatever else the machine does can only make a run slower.
    quietest = sorted(runs, key=lambda run: run.seconds)[: (len(runs) + 1) // 2]
    # Compiling may have autotuned, so the kernels are asked for again.
    profile = _profile(program.entries(), steps, quietest)
    return replace(profile, _unprofiled_seconds=unprofiled)


def _profile(entries: Sequence[Entry], steps: dict[str, Step], runs: Sequence[Run]) -> Profile:
    wall = statistics.fmean(run.seconds for run in runs)

    def timed(row: Row, kind: str, names: Sequence[str]) -> TimedRow:
        seconds = statistics.fmean(sum(run.shares[name] for name in names) for run in runs)
        calls = sum(runs[0].starts[name] for name in names)
        return TimedRow(**vars(row), kind=kind, calls=calls, seconds=seconds, share=seconds / wall)

    by_mark = {entry.mark: entry.row for entry in entries if entry.mark is not None}
    owned: dict[int | None, list[str]] = defaultdict(list)
    rows, rest = [], []
    for name in runs[0].starts:
        step = steps.get(name) or Step(name, "", None, None, None)
        owner = by_mark.get(step.mark) if step.mark is not None else None
        if owner and bool(step.target) == (owner.backend != "xla"):
            owned[step.mark].append(name)
        elif step.target:  # It is inside a primitive that `accelerate` does not enter.
            row = Row(
                step.target,
                step.where.rpartition("/")[0],
                (),
                step.output,
                f"jax_mkl_{step.target}",
            )
            rows.append(timed(replace(row, backend="native"), _kind(step.target), [name]))
        else:
            row = Row(re.sub(r"(\.\w+)+$", "", name), step.where, (), step.output, None)
            rest.append(timed(row, _XLA, [name]))
    for entry in entries:
        names, row = owned.pop(entry.mark, []), entry.row
        if names or (row.backend != "xla" and row.kernel != ABSORBED):
            rows.append(timed(row, _XLA if row.backend == "xla" else _kind(row.op), names))
    rows.append(replace(_total([timed(_REST, _XLA, []), *rest]), reason=_REST.reason))
    idle = max(wall - sum(row.seconds for row in rows), 0)
    rows.append(replace(timed(_WAITING, _OVERHEAD, []), seconds=idle, share=idle / wall))
    return Profile(_slowest_first(rows), wall, _slowest_first(rest))


def _kind(op: str) -> str:
    if "logsumexp" in op or "exp_sum" in op:
        return "softmax"
    return next((kind for kind in _KINDS if kind in op), _OTHER)


def _total(rows: Sequence[TimedRow]) -> TimedRow:
    kind, backends = rows[0].kind, {row.backend for row in rows}
    return TimedRow(
        *(kind, "", (), None, None),
        backend="onednn" if "onednn" in backends else rows[0].backend,
        kind=kind,
        calls=sum(row.calls for row in rows),
        seconds=sum(row.seconds for row in rows),
        share=sum(row.share for row in rows),
    )


def _slowest_first(rows: Iterable[TimedRow]) -> tuple[TimedRow, ...]:
    return tuple(sorted(rows, key=lambda row: -row.seconds))


def _timed_cells(row: TimedRow) -> tuple[str, ...]:
    *described, kernel, remark = row.cells()
    figures = f"{row.share:6.1%}", f"{row.seconds * 1e3:8.3f}", f"{row.calls or '':5}"
    return *figures, *described, kernel if row.inputs or row.kernel else "", remark
