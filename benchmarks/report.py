"""Ratios, and the table, JSON and chart that show them."""

import importlib.util
import json
import os
import platform
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

from benchmarks.harness import ALLOCATORS, ISAS, Settings
from benchmarks.process import cpuinfo, processor_name, usable_cores
from benchmarks.suite import ANOTHER_BUILD, JAX_MKL, Measurement, Peer, Results, Suite

_UNITS_PER_SECOND = {"ms": 1e3, "us": 1e6}
_SETTING_PREFIXES = ("XLA_", "JAX_MKL_", "ONEDNN_", "OMP_", "MALLOC_", "GLIBC_TUNABLES")
_NOT_HELD = (
    "The limit on the instruction set does not reach ONNX Runtime, nor the products that XLA hands "
    "to YNNPACK, in our programs as in stock ones."
)


@dataclass(frozen=True)
class Speedup:
    """A peer's time over jax_mkl's: above 1, jax_mkl is faster."""

    by_row: dict[str, float]
    geometric_mean: float
    worst: float
    worst_row: str


def speedups(results: Results, base: Peer = JAX_MKL) -> dict[str, Speedup]:
    """By peer, over the rows that both it and `base` ran."""
    ratios: dict[str, dict[str, float]] = {}
    for row, measurements in results.items():
        ours = measurements.get(base.name)
        for peer, theirs in measurements.items():
            if ours and peer != base.name:
                ratios.setdefault(peer, {})[row] = theirs.seconds / ours.seconds
    return {
        peer: Speedup(
            by_row,
            statistics.geometric_mean(by_row.values()),
            min(by_row.values()),
            min(by_row, key=by_row.__getitem__),
        )
        for peer, by_row in ratios.items()
    }


def hardware() -> str:
    flags = cpuinfo("flags").split()
    extensions = [f for f in ("avx2", "avx512f", "avx512_bf16", "amx_tile") if f in flags]
    return ", ".join([processor_name(), f"{usable_cores()} logical cores", *extensions])


def file_stem(suite: str, isa: str) -> str:
    return suite if isa == "best" else f"{suite}-{isa}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


@dataclass(frozen=True)
class Report:
    suite: Suite
    peers: Sequence[Peer]
    versions: Mapping[str, str]
    settings: Settings
    runs: Mapping[str, Results]  # by allocator

    @property
    def _machine(self) -> str:
        isa = self.settings.isa
        held = "best instruction set" if isa == "best" else f"held to {isa.upper()}"
        return f"{hardware()}; {held}"

    def markdown(self) -> str:
        versions = ", ".join(dict.fromkeys(self.versions.values()))
        parts = [f"# {self.suite.title}", f"{self._machine}; {versions}."]
        for allocator, results in self.runs.items():
            parts += [
                f"## {allocator.capitalize()} allocator",
                f"Median time in {self.suite.unit}; in brackets, that time over ours "
                f"({self.suite.ours.label}).",
                self._time_table(results),
            ]
            if self.suite.tail:
                parts += [
                    f"Median and 99th percentile in {self.suite.unit}; in brackets, the number of "
                    "calls. Of fewer than 100 calls, that percentile is the slowest.",
                    self._cells(results, self._tail),
                ]
            if self.suite.footprint:
                parts += [
                    "Peak memory of a call in MB, above its inputs:",
                    self._table(results, lambda m: m.peak_bytes and m.peak_bytes / 1e6),
                    "Compile time in seconds:",
                    self._table(results, lambda m: m.compile_seconds),
                ]
            notes = list(self.suite.notes(results)) if self.suite.notes else []
            if any(len(by_peer) == 1 for by_peer in results.values()):
                notes.append("Results are not checked in rows that only one peer ran.")
            elif all(peer.uses_jax_mkl for peer in self.peers):
                notes.append("Every peer uses jax_mkl, so no independent one checks the results.")
            if self.settings.isa != "best":
                notes.append(_NOT_HELD)
            if notes:
                parts.append("\n".join(f"- {note}" for note in notes))
        return "\n\n".join(parts) + "\n"

    def _table(self, results: Results, figure: Callable[[Measurement], float | None]) -> str:
        return self._cells(results, lambda m: "-" if (v := figure(m)) is None else format_number(v))

    def _cells(self, results: Results, cell: Callable[[Measurement], str]) -> str:
        lines = [["Row", *(peer.label for peer in self.peers)]]
        for row, by_peer in results.items():
            cells = (cell(by_peer[p.name]) if p.name in by_peer else "-" for p in self.peers)
            lines.append([row, *cells])
        return markdown_table(lines)

    def _tail(self, measurement: Measurement) -> str:
        scale = _UNITS_PER_SECOND[self.suite.unit]
        median, tail = (
            format_number(s * scale) for s in (measurement.seconds, measurement.p99_seconds)
        )
        return f"{median}, {tail} ({measurement.calls})"

    def _time_table(self, results: Results) -> str:
        ours = self.suite.ours
        ratios = speedups(results, ours)

        def cell(row: str, peer: str) -> str:
            if peer not in results[row]:
                return "-"
            time = format_number(results[row][peer].seconds * _UNITS_PER_SECOND[self.suite.unit])
            ratio = ratios[peer].by_row.get(row) if peer in ratios else None
            return time if ratio is None else f"{time} ({format_number(ratio)}x)"

        lines = [["Row", *(peer.label for peer in self.peers), "jax_mkl's route"]]
        for row, by_peer in results.items():
            route = by_peer[ours.name].detail if ours.name in by_peer else "-"
            lines.append([row, *(cell(row, peer.name) for peer in self.peers), route])
        if ratios:
            columns = [ratios.get(peer.name) for peer in self.peers]
            means = [f"**{format_number(c.geometric_mean)}x**" if c else "" for c in columns]
            worst = [f"{format_number(c.worst)}x" if c else "" for c in columns]
            lines += [["**Geometric mean**", *means, ""], ["Worst row", *worst, ""]]
        return markdown_table(lines)

    def as_json(self) -> dict[str, Any]:
        def run(allocator: str, results: Results) -> dict[str, Any]:
            return {
                "environment": ALLOCATORS[allocator] | ISAS[self.settings.isa],
                "rows": {
                    row: {peer: {"seconds": m.seconds, **asdict(m)} for peer, m in by_peer.items()}
                    for row, by_peer in results.items()
                },
                "speedups": {
                    peer: asdict(speedup)
                    for peer, speedup in speedups(results, self.suite.ours).items()
                },
            }

        return {
            "title": self.suite.title,
            "date": date.today().isoformat(),
            "hardware": hardware(),
            "isa": self.settings.isa,
            "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]),
            "python": platform.python_version(),
            "versions": self.versions,
            "environment": {k: v for k, v in os.environ.items() if k.startswith(_SETTING_PREFIXES)},
            "seconds": self.settings.seconds,
            "turns": self.settings.turns,
            "allocators": {name: run(name, results) for name, results in self.runs.items()},
        }

    def draw(self, path: Path) -> None:
        """One dot for each peer and row. Times span decades, and bars mislead on a log axis."""
        from matplotlib.figure import Figure

        rows = list(next(iter(self.runs.values())))
        scale = _UNITS_PER_SECOND[self.suite.unit]
        usual, ours = self.suite.charted or self.suite.peers, self.suite.ours
        added = [peer for peer in self.peers if peer.name == ANOTHER_BUILD]
        charted = [*usual, *added] if ours in usual else [*usual, *added, ours]
        figure = Figure((3.5 + 4 * len(self.runs), 1.9 + 0.36 * len(rows)), layout="constrained")
        panels = figure.subplots(1, len(self.runs), sharex=True, sharey=True, squeeze=False)[0]
        for panel, (allocator, results) in zip(panels, self.runs.items(), strict=True):
            for style, peer in enumerate(charted):
                if peer not in self.peers:
                    continue
                ran = [row for row in rows if peer.name in results[row]]
                panel.plot(
                    [results[row][peer.name].seconds * scale for row in ran],
                    [rows.index(row) for row in ran],
                    "osD^vP*X"[style % 8],
                    color=f"C{style}",
                    fillstyle="full" if peer == self.suite.ours else "none",
                    markersize=8,
                    markeredgewidth=1.5,
                    label=peer.label,
                )
            panel.set(xscale="log", xlabel=f"{self.suite.unit}, lower is better")
            panel.set_title(f"{allocator} allocator", fontsize="medium")
            panel.xaxis.set_major_formatter("{x:g}")
            panel.grid(alpha=0.3)
        panels[0].set_yticks(range(len(rows)), rows)
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
        figure.suptitle(f"{self.suite.title}\n{self._machine}", fontsize="medium")
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
        figure.savefig(path, dpi=110)

    def write(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.md").write_text(self.markdown())
        (folder / f"{name}.json").write_text(json.dumps(self.as_json(), indent=1) + "\n")
        if importlib.util.find_spec("matplotlib"):
            self.draw(folder / f"{name}.png")
        else:
            print("Skipping the chart: matplotlib is not installed.", file=sys.stderr)
