"""The tests marked `kernel`, again, as processors with fewer instructions run them."""

import platform

import pytest

import jax_mkl
from tests.support import run_python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="caps are x86-64's")

# Each build of our loops, with a cap that selects it. The machine's own has run already.
BUILDS = {"baseline": "SSE41", "avx2": "AVX2", "avx512": "AVX512_CORE"}
OLDER = list(BUILDS)[: list(BUILDS).index(jax_mkl.info()["instruction_set"])]


@pytest.mark.parametrize("build", OLDER)
def test_the_cap_reaches_our_loops(build):
    assert build in run_python("-m", "jax_mkl", ONEDNN_MAX_CPU_ISA=BUILDS[build]).split()


@pytest.mark.parametrize("build", OLDER)
def test_kernels(build):
    pytest_arguments = ("-m", "pytest", "-qx", "-m", "kernel", "tests")
    run_python(*pytest_arguments, timeout=1200, ONEDNN_MAX_CPU_ISA=BUILDS[build])
