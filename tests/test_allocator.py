"""`keep_freed_memory` changes a whole process, so each case has one of its own."""

import pytest

import jax_mkl
from tests.support import needs_linux, run_python

RELEASED_MEGABYTES = """
import mmap, pathlib, sys, jax, jax.numpy as jnp, jax_mkl
def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20
if sys.argv[1] == "kept":
    assert jax_mkl.keep_freed_memory()
jax.config.update("jax_cpu_enable_async_dispatch", False)  # So that `delete` frees at once.
x = jnp.ones(50 << 20).block_until_ready()
before = resident()
x.delete()
print(before - resident())
"""


@pytest.mark.parametrize(("setting", "released"), [("default", 200), ("kept", 0)])
@needs_linux
def test_a_freed_array_stays_with_the_process_only_if_asked(setting, released):
    printed = run_python("-c", RELEASED_MEGABYTES, setting)
    assert int(printed) == pytest.approx(released, abs=20)


LATE_CALL = """
import concurrent.futures, mmap, pathlib, sys, warnings, jax.numpy as jnp, jax_mkl
def released_megabytes():
    def resident():
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20
    block = b"x" * (100 << 20)
    before = resident()
    del block
    return before - resident()
worker = concurrent.futures.ThreadPoolExecutor(1)
if sys.argv[1] == "jax":
    jnp.ones(3).block_until_ready()
else:
    worker.submit(bytes, 10_000).result()
with warnings.catch_warnings(record=True) as caught:
    answer = jax_mkl.keep_freed_memory()
print(answer, worker.submit(released_megabytes).result() < 20, *(item.message for item in caught))
"""


@pytest.mark.parametrize("earlier", ["jax", "thread"])
@needs_linux
def test_a_late_call_says_so(earlier):
    answer, _, warning = run_python("-c", LATE_CALL, earlier).split(maxsplit=2)
    assert answer == "False"
    assert "too late" in warning
    assert "MALLOC_ARENA_MAX=1" in warning


@needs_linux
def test_a_late_call_works_if_its_advice_is_followed():
    assert run_python("-c", LATE_CALL, "jax", MALLOC_ARENA_MAX="1").split() == ["True", "True"]


def test_another_c_library_is_left_alone(monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))
    monkeypatch.delattr("ctypes.CDLL")
    assert jax_mkl.keep_freed_memory() is False
