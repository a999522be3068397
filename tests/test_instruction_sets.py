"""The tests marked `kernel`, again, as a processor without AVX-512 runs them."""

import platform

import pytest

from tests.support import run_python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="caps are x86-64's")


@pytest.mark.parametrize(("cap", "name"), [("AVX2", "avx2"), ("SSE41", "baseline")])
def test_the_cap_reaches_our_loops(cap, name):
    assert name in run_python("-m", "jax_mkl", ONEDNN_MAX_CPU_ISA=cap).split()


def test_kernels_with_avx2():
    run_python("-m", "pytest", "-qx", "-m", "kernel", "tests", ONEDNN_MAX_CPU_ISA="AVX2")
