"""`keep_freed_memory` changes a whole process, so each case has one of its own."""

import pytest

import jax_mkl
from tests.support import run_python

RELEASED_MEGABYTES = """
import pathlib, sys, jax, jax.numpy as jnp, jax_mkl
def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096 >> 20
if sys.argv[1] == "kept":
    assert jax_mkl.keep_freed_memory()
jax.config.update("jax_cpu_enable_async_dispatch", False)  # So that `delete` frees at once.
x = jnp.ones(50 << 20).block_until_ready()
before = resident()
x.delete()
print(before - resident())
"""


@pytest.mark.parametrize(("setting", "released"), [("default", 200), ("kept", 0)])
def test_a_freed_array_stays_with_the_process_only_if_asked(setting, released):
    printed = run_python("-c", RELEASED_MEGABYTES, setting)
    assert int(printed) == pytest.approx(released, abs=20)


def test_another_c_library_is_left_alone(monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))
    monkeypatch.delattr("ctypes.CDLL")
    assert jax_mkl.keep_freed_memory() is False
