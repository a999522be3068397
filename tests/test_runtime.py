"""The native runtime: oneDNN, the plan cache and scratch memory."""

import ctypes
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_mkl
from jax_mkl_native import _extension
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("onednn")

TRAIN = """
import jax, numpy as np, jax_mkl
x = np.ones((256, 8, 8, 16), np.float32)
for pool in (jax_mkl.max_pool, jax_mkl.avg_pool):
    jax.jit(jax.value_and_grad(lambda x: pool(x, 2, 2).sum()))(x)[1].block_until_ready()
"""


def test_onednn_itself_runs_a_pool_that_fits_in_cache():
    log = run_python("-c", TRAIN, ONEDNN_VERBOSE="1")
    ran = [line for line in log.splitlines() if ",exec,cpu,pooling,jit" in line]
    for algorithm in ("pooling_max", "pooling_avg"):
        for direction in ("forward", "backward"):
            assert any(algorithm in line and direction in line for line in ran)


def test_a_second_call_finds_its_plan():
    pool = jax.jit(lambda x: jax_mkl.max_pool(x, 2, 2))
    x = np.ones((3, 10, 14, 48), np.float32)
    pool(x).block_until_ready()
    before = jax_mkl.info()["plan_cache"]
    pool(x).block_until_ready()
    after = jax_mkl.info()["plan_cache"]
    assert (after["hits"], after["misses"]) == (before["hits"] + 1, before["misses"])


def test_the_plan_cache_is_bounded_and_keeps_what_is_in_use():
    def plan(tag):
        ints = {"window": [2], "strides": [2], "dilation": [1], "padding_low": [0]}
        ints |= {"padding_high": [0], "channels_last": [1], "reduction": [0]}
        arrays = [("float32", (1, 4, 16))], [("float32", (1, 2, 16))]
        _extension.describe("jax_mkl_max_pool", *arrays, ints, {"clamp": [-1.0, tag]}, 1)
        return jax_mkl.info()["plan_cache"]

    before = plan(0.0)
    others = before["capacity"] + 50
    for tag in range(others):
        plan(tag + 1.0)
        after = plan(0.0)
    assert after["size"] == after["capacity"]
    assert after["misses"] == before["misses"] + others
    assert after["evictions"] >= before["evictions"] + 50


def test_scratch_memory_is_reused():
    pool = jax.jit(lambda x: jax_mkl.max_pool(x, 3, 2))
    x = np.ones((8, 200, 200, 3), np.float32)
    kept = set()
    for _ in range(5):
        pool(x).block_until_ready()
        kept.add(jax_mkl.info()["scratch"]["bytes"])
    assert len(kept) == 1
    assert 0 < kept.pop() <= jax_mkl.info()["scratch"]["capacity"]


ADVISED = """
import pathlib, re, jax, numpy as np, jax_mkl
with jax_mkl.backend("onednn"):
    y = jax_mkl.add(x := jax.device_put(np.ones(3 << 18, np.float32)), x).block_until_ready()
start = y.unsafe_buffer_pointer()
smaps = pathlib.Path("/proc/self/smaps").read_text()
for low, high, flags in re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S):
    low, high = int(low, 16) - start, int(high, 16) - start
    if "hg" in flags.split() and low < y.nbytes and high > 0:
        print(-low, high - y.nbytes)
"""


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages"
)
def test_huge_pages_are_advised_for_the_pages_of_a_result_alone_unless_turned_off():
    before, after = map(int, run_python("-c", ADVISED).split())
    assert 0 <= before < 4096
    assert 0 <= after < 4096
    assert run_python("-c", ADVISED, JAX_MKL_HUGE_PAGES="0") == ""


@pytest.mark.skipif(jax_mkl.info()["threading_runtime"] != "OpenMP", reason="needs OpenMP's oneDNN")
def test_the_callers_openmp_threads_are_left_as_they_were():
    openmp = ctypes.CDLL("libgomp.so.1")
    openmp.omp_set_num_threads(7)
    x = np.ones((2, 30, 30, 16), np.float32)
    pool = jax.jit(jax.grad(lambda x: jax_mkl.max_pool(x, 2, 2).sum()))
    assert pool(x).sum() == 2 * 15 * 15 * 16
    assert openmp.omp_get_max_threads() == 7
