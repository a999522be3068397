"""The native runtime: oneDNN, the plan cache and scratch memory."""

import ctypes
import mmap
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_mkl
from jax_mkl_native import _extension
from tests.support import needs_onednn, run_python

pytestmark = pytest.mark.usefixtures("onednn")

TRAIN = """
import jax, numpy as np, jax_mkl
x = np.ones((256, 8, 8, 16), np.float32)
for pool in (jax_mkl.max_pool, jax_mkl.avg_pool):
    jax.jit(jax.value_and_grad(lambda x: pool(x, 2, 2).sum()))(x)[1].block_until_ready()
"""


@needs_onednn
def test_onednn_itself_runs_a_pool_that_fits_in_cache():
    log = run_python("-c", TRAIN, ONEDNN_VERBOSE="1")
    ran = [line for line in log.splitlines() if ",exec,cpu,pooling,jit" in line]
    for algorithm in ("pooling_max", "pooling_avg"):
        for direction in ("forward", "backward"):
            assert any(algorithm in line and direction in line for line in ran)


def test_a_second_call_finds_its_plan():
    reorder = jax.jit(lambda x: jax_mkl.reorder(x, "NHWC", "NCHW"))
    x = np.ones((3, 10, 14, 48), np.float32)
    reorder(x).block_until_ready()
    before = jax_mkl.info()["plan_cache"]
    reorder(x).block_until_ready()
    after = jax_mkl.info()["plan_cache"]
    assert (after["hits"], after["misses"]) == (before["hits"] + 1, before["misses"])


def test_the_plan_cache_is_bounded_and_keeps_what_is_in_use():
    def plan(tag):
        ints = {"size": [8], "source_axes": [0], "source_begin": [tag]}
        ints |= {"target_axes": [0], "target_begin": [0]}
        arrays = [("float16", (10_000,))], [("float16", (8,))]
        _extension.describe("jax_mkl_reorder", *arrays, ints, {}, 1)
        return jax_mkl.info()["plan_cache"]

    before = plan(0)
    others = before["capacity"] + 50
    for tag in range(others):
        plan(tag + 1)
        after = plan(0)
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


HUGE = 2 << 20
needs_huge_pages = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists() or mmap.PAGESIZE != 4096,
    reason="there are no huge pages of 2 MiB",
)


def advised(start, size):
    """The parts of some memory that have the advice, in MiB from its start."""
    smaps = Path("/proc/self/smaps").read_text()
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S)
    spans = [(int(a, 16) - start, int(b, 16) - start) for a, b, flags in mappings if " hg" in flags]
    return [(low / 2**20, high / 2**20) for low, high in spans if low < size and high > 0]


@needs_huge_pages
@pytest.mark.parametrize(
    ("in_use", "expected"), [([], (2, 8)), ([2], (3, 8)), ([7.5], (2, 7)), ([2.5, 7], (3, 7))]
)
def test_advice_goes_past_a_buffer_only_into_a_huge_page_that_is_not_in_use(in_use, expected):
    memory = mmap.mmap(-1, 6 * HUGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    skipped = -address % HUGE
    for megabytes in in_use:
        memory[skipped + int(megabytes * 2**20)] = 1
    _extension.advise_huge_pages(address + skipped + (3 << 20), 4 << 20)
    assert advised(address + skipped, 5 * HUGE) == [expected]
    assert np.frombuffer(memory, np.uint8).sum() == len(in_use)


RESULT_HAS_ADVICE = """
import jax, numpy as np, jax_mkl
from tests.test_runtime import advised
with jax_mkl.backend("onednn"):
    y = jax_mkl.add(x := jax.device_put(np.ones(3 << 18, np.float32)), x).block_until_ready()
print(bool(advised(y.unsafe_buffer_pointer(), y.nbytes)))
"""


@needs_huge_pages
@pytest.mark.parametrize(("setting", "printed"), [("", "True\n"), ("0", "False\n")])
def test_a_large_result_gets_huge_pages_unless_they_are_turned_off(setting, printed):
    assert run_python("-c", RESULT_HAS_ADVICE, JAX_MKL_HUGE_PAGES=setting) == printed


@pytest.mark.skipif(jax_mkl.info()["threading_runtime"] != "OpenMP", reason="needs OpenMP's oneDNN")
def test_the_callers_openmp_threads_are_left_as_they_were():
    openmp = ctypes.CDLL("libgomp.so.1")
    openmp.omp_set_num_threads(7)
    x = np.ones((2, 30, 30, 16), np.float32)
    pool = jax.jit(jax.grad(lambda x: jax_mkl.max_pool(x, 2, 2).sum()))
    assert pool(x).sum() == 2 * 15 * 15 * 16
    assert openmp.omp_get_max_threads() == 7
