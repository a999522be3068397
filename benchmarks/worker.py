"""The process of one peer. It answers the harness's requests, one line of JSON each."""

import ctypes
import gc
import importlib
import importlib.util
import json
import os
import statistics
import sys
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.suite import Peer, Task, load_suite

_WARM_UP_SECONDS = 0.1
_LONG_CALL_SECONDS = 0.5  # one such call is warm-up enough
_UNAFFECTED_SECONDS = 5.0


def time_calls(task: Task, seconds: float) -> list[float]:
    """Call `task` for about `seconds`, at least once. Freeing its result is part of a call."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        task.run()
        end = time.perf_counter()
        samples.append(end - start)
        if end >= deadline:
            return samples


def _memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _reset_peak_memory() -> int | None:
    """Give free memory back and return what stays resident; None without Linux and glibc."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    return _memory_bytes("VmRSS")


def installation() -> list[str]:
    """The folders that this process would import jax_mkl and its extension from."""
    specs = map(importlib.util.find_spec, ("jax_mkl", "jax_mkl_native"))
    return [str(Path(spec.origin).resolve().parent) for spec in specs if spec and spec.origin]


class Worker:
    """Each public method is a request."""

    task: Task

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
            for task in tasks:
                task.run()
            # In two rounds, so that one disturbed call does not cost a peer its best spelling.
            trials = [(min(time_calls(task, _WARM_UP_SECONDS / 2)), task) for task in tasks * 2]
            tasks = [min(trials, key=lambda trial: trial[0])[1]]
        self.task = task = tasks[0]

        resident = _reset_peak_memory()
        start = time.perf_counter()
        result = task.run()
        first_call_seconds = time.perf_counter() - start
        peak_bytes = None if resident is None else _memory_bytes("VmHWM") - resident
        np.savez(results_path, *task.export(result))
        del result
        if first_call_seconds < _LONG_CALL_SECONDS:
            time_calls(task, _WARM_UP_SECONDS)
        return {
            "detail": task.detail,
            "compile_seconds": task.compile_seconds,
            "peak_bytes": peak_bytes,
            "multiplications": task.multiplications() if self.peer.counted else None,
        }

    def turn(self, seconds: float) -> float:
        samples = time_calls(self.task, seconds)
        # The first call finds the caches full of another peer's data, and a virtual machine may
        # have taken its freed pages back. Only a very long call is hardly slowed by that.
        if len(samples) == 1 and samples[0] < _UNAFFECTED_SECONDS:
            samples += time_calls(self.task, 0)
        return statistics.median(samples[1:] or samples) / self.task.calls

    def profile(self) -> Mapping[str, float] | None:
        return self.task.time_shares() if self.task.time_shares else None


def main() -> None:
    # Libraries print to standard output, so the replies get a private copy of it.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # A rewrite that fails only warns, and then stock JAX would be timed under our name.
    warnings.filterwarnings("error", "jax_mkl", RuntimeWarning)
    worker = Worker(*sys.argv[1:])
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, request)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
