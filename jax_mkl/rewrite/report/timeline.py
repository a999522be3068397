"""Running a program under JAX's profiler, and sharing out its wall time among its steps.

The profiler has an event for each step, on the thread that starts it. That is not the step's time:
a parallel step goes on in tasks on the pool's threads, and the event for its end comes only after
the steps that were waiting for it. But the profiler also links each task to the moment at which it
was queued. So we work out which step each thread is on at each moment, and divide the moment
equally among the threads that are at work. The shares then add up to the wall time, also where
steps overlap.

Our own calls are the exception: they end with their events. Their tasks stay on to help the next
calls, and that time is not theirs.
"""

import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

_RUN = "jax_mkl_profiled_run"
_QUEUED, _STARTED, _STOPPED = (
    f"ThreadpoolListener::{name}" for name in ("Record", "StartRegion", "StopRegion")
)
_NANOSECOND = 1e-9
_MOST_STEPS = 100_000


@dataclass
class Run:
    seconds: float
    # By step. What is missing from the wall time went by with no thread on any step.
    shares: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    starts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Event:
    thread: int
    name: str
    start: float  # In nanoseconds.
    end: float
    step: str | None = None  # If a step of the program starts here.
    task: int | None = None  # If a task is queued or started here.


def timed_runs(
    run: Callable[[], None], module: str, repeats: int, ours: Container[str]
) -> list[Run]:
    """``run`` runs the compiled module of that name, and waits for it. ``ours`` are our calls.

    A program of very many steps is run fewer times, since its trace is slow to read.
    """
    runs = _traced_runs(run, module, 1, ours)
    more = min(repeats, _MOST_STEPS // max(runs[0].starts.total(), 1)) - 1
    return runs + _traced_runs(run, module, more, ours) if more > 0 else runs


def _traced_runs(
    run: Callable[[], None], module: str, repeats: int, ours: Container[str]
) -> list[Run]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise RuntimeError(
                "profile: JAX's profiler is already running, and takes one trace at a time. "
                "Call profile outside jax.profiler.trace."
            ) from error
        try:
            for _ in range(repeats):
                with jax.profiler.TraceAnnotation(_RUN):
                    run()
        finally:
            jax.profiler.stop_trace()
        (file,) = Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(file))
    with warnings.catch_warnings():
        # jaxlib makes the type of an event's statistics on first use, in a deprecated way.
        warnings.filterwarnings("ignore", "builtin type", DeprecationWarning)
        events = list(_events(data, module))
    windows = [(event.start, event.end) for event in events if event.name == _RUN]
    if len(windows) != repeats:
        raise RuntimeError(
            f"profile: JAX's profiler recorded {len(windows)} of {repeats} runs. Another profiler "
            "may be attached to the process, or the program may have too many steps."
        )
    return share_out(events, windows, ours)


def _events(data: Any, module: str) -> Iterator[Event]:
    lines = (line for plane in data.planes for line in plane.lines)
    for thread, line in enumerate(lines):
        for event in line.events:
            name, start = event.name, event.start_ns
            if name.startswith(("end: ", "ThunkExecutor")):
                continue
            stats = dict(event.stats)
            step = stats.get("hlo_op") if stats.get("hlo_module") == module else None
            task = stats.get("_p") if name == _QUEUED else stats.get("_c")
            if step or name in (_RUN, _QUEUED, _STARTED, _STOPPED):
                yield Event(thread, name, start, start + event.duration_ns, step, task)


def _switches(
    events: Sequence[Event], ours: Container[str]
) -> Iterator[tuple[float, int, str | None]]:
    """In order of time: when a thread turns to a step, or to none."""
    moments = [(event.start, True, event) for event in events]
    moments += [(event.end, False, event) for event in events if event.step]
    # A thread may be inside several steps: a loop, and a step of its body.
    inside: dict[int, list[str]] = defaultdict(list)
    working_for: dict[int, str | None] = {}  # By thread, the step that its task belongs to.
    queued_by: dict[int | None, str | None] = {}

    def step_of(thread: int) -> str | None:
        return inside[thread][-1] if inside[thread] else working_for.get(thread)

    def is_running(step: str) -> bool:
        return any(step in steps for steps in inside.values())

    # The sort is stable, so a step that takes no time still starts before it ends.
    for time, is_start, event in sorted(moments, key=lambda moment: moment[0]):
        thread = event.thread
        if event.step and is_start:
            inside[thread].append(event.step)
            working_for[thread] = None  # Its task is done, and it carries on with the program.
        elif event.step:
            inside[thread].remove(event.step)
            for helper, step in working_for.items() if event.step in ours else ():
                if step == event.step and not is_running(step):
                    working_for[helper] = None
                    yield time, helper, step_of(helper)
        elif event.name == _QUEUED:
            queued_by[event.task] = step_of(thread)
        else:
            step = queued_by.get(event.task) if event.name == _STARTED else None
            working_for[thread] = None if step and step in ours and not is_running(step) else step
        yield time, thread, step_of(thread)


def share_out(
    events: Sequence[Event], windows: Sequence[tuple[float, float]], ours: Container[str] = ()
) -> list[Run]:
    """A run for each window of time."""
    runs = [Run((end - start) * _NANOSECOND) for start, end in windows]
    busy: dict[int, str] = {}
    before = 0.0
    for time, thread, step in _switches(events, ours):
        for run, (start, end) in zip(runs, windows, strict=True) if busy else ():
            if (span := min(time, end) - max(before, start)) > 0:
                for current in busy.values():
                    run.shares[current] += span * _NANOSECOND / len(busy)
        before = time
        if step:
            busy[thread] = step
        else:
            busy.pop(thread, None)
    for run, (start, end) in zip(runs, windows, strict=True):
        run.starts.update(e.step for e in events if e.step and start <= e.start < end)
    return runs
