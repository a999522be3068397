import jax
import pytest
from hypothesis import HealthCheck, settings

import jax_mkl
from jax_mkl_native import _extension

jax.config.update("jax_num_cpu_devices", 4)
# Four devices give XLA at least four threads. Kernels take four on any number of cores, since the
# choice of some depends on that. The sweep and the planner's tests cover other counts.
_extension.limit_threads(4)

# `pytest --hypothesis-profile=thorough` searches much further, with fresh seeds.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=500, derandomize=False
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "kernel: checks native code, so it is run again on older instruction sets"
    )
    config.addinivalue_line("markers", "wrong_calls: run with `kernel` under the sanitizers")


@pytest.fixture(params=["auto", "onednn", "xla"])
def backend(request):
    """Runs the test under three backends. Where oneDNN has no kernel, "onednn" reaches ours.

    A test of kernels that both have is parametrized with "native" too, or takes `owner`.
    """
    with jax_mkl.backend(request.param):
        yield request.param


@pytest.fixture(params=["onednn", "native"])
def owner(request):
    """Runs the test on oneDNN's kernels, and on ours."""
    with jax_mkl.backend(request.param):
        yield request.param


@pytest.fixture
def native():
    with jax_mkl.backend("native"):
        yield


@pytest.fixture
def onednn():
    with jax_mkl.backend("onednn"):
        yield


@pytest.fixture
def quick_compiles():
    """Skips LLVM's optimisations, which take most of a test's time. XLA's own still run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    # Each program holds memory mappings, of which Linux allows a process about 65,000.
    yield
    jax.clear_caches()
