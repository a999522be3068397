"""Call a function in a new process, and find the processor, cores and memory of this one."""

import ctypes
import gc
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def in_new_process(
    function: Callable[..., Any], *arguments: Any, python: str = sys.executable
) -> Any:
    """`function(*arguments)`. All are pickled, so the function cannot be one of `__main__`."""
    search_path = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent.parent)]
    finished = subprocess.run(
        [python, "-m", "benchmarks.process"],
        input=pickle.dumps((function, arguments)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))},
    )
    if finished.returncode:
        log = finished.stderr.decode(errors="replace")[-4000:]
        raise RuntimeError(f"{python} exited with status {finished.returncode}:\n{log}")
    return pickle.loads(finished.stdout)


def private_output() -> int:
    """A copy of standard output. What libraries print goes to standard error instead."""
    copy = os.dup(1)
    os.dup2(2, 1)
    return copy


def cpuinfo(field: str) -> str:
    """A field of the first processor that Linux lists, or "" if there is none."""
    path = Path("/proc/cpuinfo")
    line = path.exists() and re.search(rf"^{field}\s*: (.*)", path.read_text(), re.MULTILINE)
    return line[1] if line else ""


def processor_name() -> str:
    if name := cpuinfo("model name"):
        return name
    from jax_mkl.core.system import processor  # Here, since the peers' environment lacks it.

    return processor()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def memory_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def reset_peak_memory() -> int | None:
    """Give free memory back and return what stays resident; None without Linux and glibc."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return None
    return memory_bytes("VmRSS")


if __name__ == "__main__":
    with os.fdopen(private_output(), "wb") as reply:
        called, given = pickle.load(sys.stdin.buffer)
        pickle.dump(called(*given), reply)
