"""The allow list, the trial on first use, and the guards that the sweep runs under."""

import json
import re
import subprocess
import sys

import pytest

import jax_mkl
from jax_mkl_native import _extension
from tests.support import ROOT, needs_onednn, run_python

as_swept = pytest.mark.skipif(
    jax_mkl.info()["instruction_set"] == "baseline"
    or jax_mkl.info()["onednn_source"] != "conda-forge",
    reason="needs the default oneDNN, and AVX2",
)

SWEEP = """
import json, numpy as np, jax_mkl
from jax_mkl.sweep.conv import Convolution, EveryMethod
from jax_mkl.sweep.draws import Sliding
from jax_mkl.sweep.pool import Pool
from jax_mkl.sweep.reorder import Reorder
from jax_mkl.sweep.worker import faults_of
from jax_mkl_native import _extension
for case in [{}]:
    faults = list(faults_of(case, np.random.default_rng(0), [2]))
    found = dict(faults=faults, failed=_extension.failed_trials(), runs=_extension.take_runs())
    print(json.dumps(found | dict(passed=jax_mkl.info()["onednn_trials"]["passed"])))
"""
# oneDNN's filter gradient overruns its scratch memory on both, and the second is wrong too.
FAULTY = [
    "EveryMethod(Convolution(16, (48, 48), (1, 1), 3, 8, strides=2))",
    "EveryMethod(Convolution(64, (56, 56), (1, 1), 6, 8, strides=2))",
]
LAYER = "EveryMethod(Convolution({}, (40, 40), (3, 3), 32, 32, padding=1), bias=True)"
ORDINARY = {
    "conv": LAYER.format(4),
    "max_pool": """Pool("max_pool", "float32", 4, 32, Sliding((8, 8), (2, 2), (2, 2), (1, 1),
        ((0, 0), (0, 0))), dict(data_format="channels_last"), dict())""",
    "reorder": 'Reorder("float32", (2, 32, 8, 8), "NHWC", "NCHW", 16, (0, 0, 1, 1), (2, 16, 6, 6))',
}


def swept(*cases, **environment):
    settings = {"JAX_MKL_GUARD": "1", "PJRT_NPROC": "2", "JAX_MKL_MAX_THREADS": "2", **environment}
    printed = run_python("-c", SWEEP.format(", ".join(cases)), **settings)
    return [json.loads(line) for line in printed.splitlines()]


def ran_on_onednn(report, operation):
    return [
        name
        for (op, _, name, _), _ in report["runs"]
        if op == operation and not _extension.is_own_kernel(name)
    ]


@as_swept
def test_a_known_fault_gets_no_trial_and_never_runs():
    for report in swept(*FAULTY, ONEDNN_MAX_CPU_ISA="AVX2"):
        assert (report["faults"], report["failed"]) == ([], [])
        assert ran_on_onednn(report, "conv_filter_grad") == []
        assert ran_on_onednn(report, "conv")


@as_swept
def test_a_trial_catches_the_fault_by_itself_and_the_process_survives():
    reports = swept(*FAULTY, ONEDNN_MAX_CPU_ISA="AVX2", JAX_MKL_ONEDNN_TRUST="trial")
    assert [report["faults"] for report in reports] == [[], []]
    failed = reports[-1]["failed"]
    assert len(failed) >= 2
    assert all(trial.startswith("conv_filter_grad float32 jit_1x1:avx2") for trial in failed)


@as_swept
def test_the_guards_catch_the_fault_when_nothing_else_does():
    settings = ["JAX_MKL_GUARD=1", "ONEDNN_MAX_CPU_ISA=AVX2", "JAX_MKL_ONEDNN_TRUST=all"]
    command = ["env", *settings, sys.executable, "-c", SWEEP.format(FAULTY[0])]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == -11 or "wrote outside its memory" in done.stdout


@needs_onednn
def test_ordinary_problems_pass_their_trials_and_run_on_onednn():
    reports, passed = swept(*ORDINARY.values(), JAX_MKL_ONEDNN_TRUST="trial"), 0
    for operation, report in zip(ORDINARY, reports, strict=True):
        assert (report["faults"], report["failed"]) == ([], [])
        assert report["passed"] > passed
        passed = report["passed"]
        assert ran_on_onednn(report, operation)


@needs_onednn
def test_a_larger_batch_needs_no_second_trial():
    first, second = swept(LAYER.format(16), LAYER.format(32), JAX_MKL_ONEDNN_TRUST="trial")
    assert second["passed"] == first["passed"] > 0


EXPLAINED = """
import resource, numpy as np, jax_mkl
from jax import ShapeDtypeStruct as Array
def kernels(function, *shapes):
    with jax_mkl.backend("onednn"):
        rows = jax_mkl.explain(function, *(Array(shape, np.float32) for shape in shapes))
    print(rows[0].kernel, *jax_mkl.info()["onednn_trials"].values())
"""
LARGE = """
kernels(lambda x: jax_mkl.reorder(x, "NCHW", "NHWC"), (2, 64, 1024, 1024))
kernels(lambda x: jax_mkl.slice(x, (0, 1, 1, 0), (2, 4, 4, 16)), (2, 1024, 1024, 64))
kernels(jax_mkl.conv, (64, 512, 512, 256), (3, 3, 256, 256))
"""
SHORT_OF_MEMORY = """
kernels(lambda x: jax_mkl.min_pool(x, 2), (2, 8, 8, 2))
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (100 << 20), -1))
kernels(jax_mkl.conv, (4, 40, 40, 32), (3, 3, 32, 32))
"""


@needs_onednn
def test_large_problems_are_cut_down_for_their_trials():
    printed = run_python("-c", EXPLAINED + LARGE, JAX_MKL_ONEDNN_TRUST="trial")
    kernels, passed, failed = zip(*map(str.split, printed.splitlines()), strict=True)
    assert [kernel for kernel in kernels if "loops" in kernel] == []
    assert (passed, failed) == (("1", "2", "3"), ("0", "0", "0"))


@needs_onednn
def test_with_no_memory_for_a_trial_our_own_kernel_runs():
    printed = run_python("-c", EXPLAINED + SHORT_OF_MEMORY, JAX_MKL_ONEDNN_TRUST="trial")
    assert re.fullmatch(r"indirect_loops:\w+ 0 0", printed.splitlines()[-1])


@as_swept
def test_what_is_on_the_allow_list_needs_no_trial():
    reports = swept(*ORDINARY.values(), ONEDNN_MAX_CPU_ISA="AVX2")
    assert [report["passed"] for report in reports] == [0, 0, 0]
    assert ran_on_onednn(reports[0], "conv_filter_grad")


@needs_onednn
def test_the_allow_list_names_only_generated_kernels():
    names = {name for _, _, name, _ in _extension.allow_list()}
    assert names
    assert [name for name in names if not name.startswith(("jit", "brg", "brd"))] == []


@pytest.mark.parametrize(
    "variable",
    [
        "JAX_MKL_GUARD",
        "JAX_MKL_HUGE_PAGES",
        pytest.param("JAX_MKL_ONEDNN_TRUST", marks=needs_onednn),
    ],
)
def test_a_bad_setting_is_named(variable):
    program = """
import numpy as np, jax_mkl
try:
    jax_mkl.max_pool(np.ones((4, 16, 16, 16), np.float32), 2, 2).block_until_ready()
except Exception as error:
    print(error)
"""
    assert f"{variable} must be" in run_python("-c", program, **{variable: "perhaps"})
