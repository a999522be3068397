"""The process of one peer. It answers the harness's requests, one line of JSON each."""

import importlib
import importlib.util
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process import memory_bytes, private_output, reset_peak_memory
from benchmarks.suite import Peer, Task, load_suite

_WARM_UP_SECONDS = 0.1
_LONG_CALL_SECONDS = 0.5  # one such call is warm-up enough
_SETTLING_SECONDS = 0.05  # for the threads of one spelling to stop spinning before another's trial


def time_calls(task: Task, seconds: float) -> list[float]:
    """Call `task` for about `seconds`, at least once. Freeing its result is part of a call."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        if task.elapsed:
            samples.append(task.elapsed(task.run()))
            end = time.perf_counter()
        else:
            task.run()
            end = time.perf_counter()
            samples.append(end - start)
        if end >= deadline:
            return samples


def _fastest(tasks: Sequence[Task], unaffected_seconds: float) -> Task:
    def trial(task: Task) -> tuple[float, Task]:
        time.sleep(_SETTLING_SECONDS)
        return min(time_calls(task, _WARM_UP_SECONDS / 2)), task

    for task in tasks:
        task.run()
    trials = [trial(task) for task in tasks]
    # A second round, so that one disturbed call does not cost a peer its best spelling.
    if any(seconds < unaffected_seconds for seconds, _ in trials):
        trials += [trial(task) for task in tasks]
    return min(trials, key=lambda each: each[0])[1]


def installation() -> list[str]:
    """The folders that this process would import jax_mkl and its extension from."""
    specs = map(importlib.util.find_spec, ("jax_mkl", "jax_mkl_native"))
    return [str(Path(spec.origin).resolve().parent) for spec in specs if spec and spec.origin]


class Worker:
    """Each public method is a request."""

    task: Task
    samples: list[float]  # of the task's timed calls

    def __init__(self, suite_module: str, peer_json: str) -> None:
        self.suite = load_suite(suite_module)
        self.peer = Peer(**json.loads(peer_json))

    def installation(self) -> list[str]:
        return installation()

    def version(self) -> str | None:
        if self.peer.optional and importlib.util.find_spec(self.peer.module) is None:
            return None
        module = importlib.import_module(self.peer.module)
        return f"{self.peer.module} {module.__version__}"

    def prepare(self, row_name: str, results_path: str) -> dict[str, Any] | None:
        """Keep the row's fastest spelling, warmed up, and save its results for checking."""
        row = next(row for row in self.suite.rows if row.name == row_name)
        tasks = getattr(row, self.peer.builder)()
        if not tasks:
            return None
        if len(tasks) > 1:
            tasks = [_fastest(tasks, self.suite.unaffected_seconds)]
        self.task = task = tasks[0]
        self.samples = []

        resident = reset_peak_memory()
        start = time.perf_counter()
        result = task.run()
        first_call_seconds = time.perf_counter() - start
        peak_bytes = None if resident is None else memory_bytes("VmHWM") - resident
        np.savez(results_path, *task.export(result))
        del result
        if first_call_seconds < _LONG_CALL_SECONDS:
            time_calls(task, _WARM_UP_SECONDS)
        return {
            "detail": task.detail,
            "compile_seconds": task.compile_seconds,
            "peak_bytes": peak_bytes,
            "multiplications": task.multiplications() if self.peer.counted else None,
            "figures": task.figures,
        }

    def turn(self, seconds: float) -> float:
        samples = time_calls(self.task, seconds)
        # The first call finds the caches full of another peer's data, and a virtual machine may
        # have taken its freed pages back. Only a very long call is hardly slowed by that.
        if len(samples) == 1 and samples[0] < self.suite.unaffected_seconds:
            samples += time_calls(self.task, 0)
        kept = [sample / self.task.calls for sample in samples[1:] or samples]
        self.samples += kept
        return statistics.median(kept)

    def tail(self) -> tuple[float, int]:
        """The time that 99% of the timed calls kept within, and their number."""
        return float(np.percentile(self.samples, 99, method="inverted_cdf")), len(self.samples)

    def profile(self) -> Mapping[str, float] | None:
        return self.task.time_shares() if self.task.time_shares else None


def main() -> None:
    replies = os.fdopen(private_output(), "w")
    # A rewrite that fails only warns, and then stock JAX would be timed under our name.
    warnings.filterwarnings("error", "jax_mkl", RuntimeWarning)
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, request)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
