"""What a suite is made of, and how suites are found."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from benchmarks import suites


@dataclass(frozen=True)
class Peer:
    """One contestant, with the process that it runs in."""

    name: str  # on the command line and in the JSON
    label: str  # in tables and charts
    builder: str  # the method of a row that gives this peer's tasks
    module: str  # imported at start-up, for its version
    environment: Mapping[str, str] = field(default_factory=dict)
    optional: bool = False  # runs under --peer-python, and is skipped where not installed
    narrow: bool = False  # in a narrower type: only its first result is checked, loosely
    narrow_tolerance: float = 2e-2
    counted: bool = False  # is asked for its task's `multiplications`
    profiled: bool = False  # is asked for its task's `time_shares`

    @property
    def uses_jax_mkl(self) -> bool:
        return self.module == "jax_mkl"


ANOTHER_BUILD = "against"  # the name of the peer that --against adds
# Names a folder that the harness deletes. A peer's process is killed, so it cannot tidy up itself.
SCRATCH_VARIABLE = "BENCHMARKS_SCRATCH"
_ONEDNN_FLAGS = "--xla_cpu_use_onednn=true --xla_cpu_experimental_onednn_custom_call=true"

JAX_MKL = Peer("jax_mkl", "jax_mkl", "jax_mkl", "jax_mkl")
XLA = Peer("xla", "XLA", "xla", "jax")
XLA_ONEDNN = Peer("xla_onednn", "XLA, oneDNN flags", "xla", "jax", {"XLA_FLAGS": _ONEDNN_FLAGS})
PYTORCH = Peer("pytorch", "PyTorch", "pytorch", "torch", optional=True)
TENSORFLOW = Peer(
    "tensorflow", "TensorFlow", "tensorflow", "tensorflow", {"TF_ENABLE_ONEDNN_OPTS": "1"}, True
)


@dataclass(frozen=True)
class Task:
    """One peer's way to do one row, with its inputs in place."""

    run: Callable[[], Any]  # does the work and waits for it; this alone is timed
    export: Callable[[Any], Sequence[np.ndarray]]  # run's result, in the layout common to all peers
    detail: str = ""  # which spelling or route this is
    compile_seconds: float | None = None
    calls: int = 1  # a run that repeats the work is reported per repetition
    multiplications: Callable[[], Mapping[str, int]] | None = None  # by whose kernel does them
    time_shares: Callable[[], Mapping[str, float]] | None = None  # by kind of op, from 0 to 1
    elapsed: Callable[[Any], float] | None = None  # from its result, for a run that times itself
    figures: Mapping[str, float] | None = None  # whatever else the suite's notes report


class Row(Protocol):
    """A problem. It also has a method `() -> list[Task]` for each peer's `builder`."""

    @property
    def name(self) -> str: ...

    @property
    def tolerance(self) -> float:
        """The error allowed, as a fraction of the largest finite magnitude in each result."""


@dataclass
class Measurement:
    """What one peer did on one row."""

    turn_seconds: list[float]  # the median call of each turn
    detail: str = ""
    compile_seconds: float | None = None
    peak_bytes: int | None = None  # resident memory above the inputs and the compiled program
    checked_against: str | None = None
    multiplications: Mapping[str, int] | None = None
    time_shares: Mapping[str, float] | None = None
    figures: Mapping[str, float] | None = None
    p99_seconds: float | None = None  # over the calls of all turns
    calls: int = 0  # how many those are

    @property
    def seconds(self) -> float:
        return float(np.median(self.turn_seconds))


Results = dict[str, dict[str, Measurement]]  # by row name, then by peer name


@dataclass(frozen=True)
class Suite:
    """One table."""

    title: str
    rows: Sequence[Row]
    peers: Sequence[Peer] = (JAX_MKL, XLA, XLA_ONEDNN, PYTORCH, TENSORFLOW)
    unit: str = "ms"  # or "us"
    # Report compile time and peak memory. Every row then gets new processes, since a framework's
    # pool of memory left by one row would hide what the next one needs.
    footprint: bool = False
    tail: bool = False  # report the 99th percentile
    # A call this long is hardly slowed by being the first of its turn, so it is not made again.
    # Work that touches much fresh memory, as a training step does, needs the most.
    unaffected_seconds: float = 5.0
    notes: Callable[[Results], Sequence[str]] | None = None  # lines to print under the table
    ours: Peer = JAX_MKL  # whose time the others' are divided by
    charted: Sequence[Peer] | None = None  # where all of them would crowd the chart

    @property
    def another_build(self) -> Peer:
        """Runs our tasks with another jax_mkl."""
        return in_another_build(self.ours, "another build")


def in_another_build(peer: Peer, label: str) -> Peer:
    """It is neither counted nor profiled, which need parts of jax_mkl that it may lack."""
    return replace(peer, name=ANOTHER_BUILD, label=label, counted=False, profiled=False)


def suite_modules() -> dict[str, str]:
    """The module of each suite, by the suite's name."""
    names = (module.name for module in pkgutil.iter_modules(suites.__path__))
    return {name: f"{suites.__name__}.{name}" for name in names if not name.startswith("_")}


def load_suite(module: str) -> Suite:
    suite: Suite = importlib.import_module(module).SUITE
    return suite
