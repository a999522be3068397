import jax
import pytest


@pytest.fixture
def quick_compiles():
    """Skips LLVM's optimisations, which take most of a test's time. XLA's own still run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
