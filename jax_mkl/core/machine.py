"""The processor, and how much of it this process may use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import jax

_MOST_THREADS = 2**31 - 1


@cache
def processor() -> str:
    listing = _text(Path("/proc/cpuinfo"))
    fields = re.findall(r"^(model name|cpu family|model)\s*: (.*)", listing, re.MULTILINE)
    return ", ".join(f"{name} {value}" for name, value in dict(fields).items())


def usable_cores() -> int:
    """How many cores XLA takes this process to have: as asked for, or those of its affinity."""
    for variable in ("PJRT_NPROC", "NPROC"):
        if os.environ.get(variable, "").isdecimal():
            return max(int(os.environ[variable]), 1)
    return _cores_in_affinity_mask()


def pool_size() -> int:
    """The size of XLA's thread pool, found without starting XLA."""
    devices = jax.config.values["jax_num_cpu_devices"]
    if devices < 0:
        flags = os.environ.get("XLA_FLAGS", "")
        counts = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
        devices = int(counts[-1]) if counts else 1
    return max(usable_cores(), devices)


def thread_cap(root: Path = Path("/")) -> int:
    """The most threads that one call should use. ``root`` is where ``proc`` and ``sys`` are."""
    if asked := os.environ.get("JAX_MKL_MAX_THREADS"):
        if not re.fullmatch(r"\s*0*[1-9][0-9]{0,99}\s*", asked):
            raise ValueError(f"JAX_MKL_MAX_THREADS must be a positive integer, got {asked!r}")
        return min(int(asked), _MOST_THREADS)
    return math.ceil(_cores_at_once(root))


def whole_cores(root: Path = Path("/")) -> int:
    """How many threads can run all the time, without using up the process's quota."""
    return math.floor(_cores_at_once(root))


def _cores_at_once(root: Path) -> float:
    return min([_cores_in_affinity_mask(), *map(_quota, _cgroups(root))])


def _cores_in_affinity_mask() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _quota(cgroup: Path) -> float:
    """In cores. Version 2 has one file for it, and version 1 has two."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    with suppress(ValueError):  # There are no such files, or the quota is "max".
        quota, period = map(int, " ".join(_text(cgroup / name) for name in names).split())
        if quota > 0 and period > 0:
            return quota / period
    return _MOST_THREADS


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU cgroups and of their ancestors, whose limits also hold."""
    listed = re.findall(r"^\d+:(.*?):(.*)", _text(root / "proc/self/cgroup"), re.MULTILINE)
    paths = {name: PurePosixPath(path) for names, path in listed for name in names.split(",")}
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)"
    for *places, kind, options in re.findall(
        pattern, _text(root / "proc/self/mountinfo"), re.MULTILINE
    ):
        # Version 2 has one hierarchy, which names no controller.
        path = paths.get("" if kind == "cgroup2" else "cpu")
        if path is None or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        top, mount_point = map(_unescaped, places)
        # A container mounts only its own part of the hierarchy.
        inside = path.relative_to(top) if path.is_relative_to(top) else PurePosixPath()
        if ".." not in inside.parts:
            yield from (root / mount_point.lstrip("/") / part for part in (inside, *inside.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
