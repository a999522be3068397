"""The native runtime: oneDNN, threads, the plan cache and scratch memory."""

from concurrent.futures import ThreadPoolExecutor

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


def test_more_callers_than_pool_threads_neither_hang_nor_change_a_bit():
    @jax.jit
    def step(x):
        # Independent calls, which XLA runs on its pool's own threads.
        pools = (jax_mkl.max_pool, jax_mkl.min_pool, jax_mkl.avg_pool, jax_mkl.l2_pool)
        return [jax.grad(lambda x, pool=pool: (pool(x, 3, 2) ** 2).sum())(x) for pool in pools]

    x = np.random.default_rng(0).normal(size=(8, 33, 33, 32)).astype(np.float32)
    with jax_mkl.backend("onednn"):
        programs = [
            (step.lower(y).compile(), y) for y in map(jax.device_put, [x] * 2, jax.devices())
        ]

    def call(index):
        program, operand = programs[index % len(programs)]
        return b"".join(np.asarray(result).tobytes() for result in program(operand))

    serial = call(0)
    with ThreadPoolExecutor(8) as threads:
        assert all(result == serial for result in threads.map(call, range(64), timeout=300))
