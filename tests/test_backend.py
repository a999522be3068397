"""backend(), info() and loading the extension."""

import threading

import jax
import numpy as np
import pytest

import jax_mkl
from tests.support import custom_calls, run_python

X = np.ones((4, 16, 16, 16), np.float32)


def pool(x):
    return jax_mkl.max_pool(x, 2, 2)


def test_the_choice_is_part_of_jits_cache_key_and_blocks_nest():
    jitted = jax.jit(pool)
    with jax_mkl.backend("xla"):
        assert custom_calls(jitted, X) == []
        with jax_mkl.backend("onednn"):
            assert custom_calls(jitted, X) == ["max_pool"]
        assert custom_calls(jitted, X) == []
    assert jax_mkl.info()["backend"] == "auto"


def test_auto_leaves_tiny_problems_to_xla():
    assert custom_calls(pool, X) == ["max_pool"]
    assert custom_calls(pool, X[:1, :2, :2]) == []


def test_the_choice_belongs_to_one_thread():
    seen = []
    with jax_mkl.backend("xla"):
        thread = threading.Thread(target=lambda: seen.append(jax_mkl.info()["backend"]))
        thread.start()
        thread.join()
    assert seen == ["auto"]


@pytest.mark.parametrize("name", ["mkl", "", None, 1])
def test_an_unknown_backend(name):
    with pytest.raises(ValueError, match=f"backend.*'auto', 'onednn' or 'xla', got {name!r}"):
        jax_mkl.backend(name)


def test_the_environment_sets_the_default_and_the_module_prints_it():
    lines = run_python("-m", "jax_mkl", JAX_MKL_BACKEND="xla").splitlines()
    facts = dict(line.split(maxsplit=1) for line in lines)
    assert facts["backend"] == "xla"
    assert facts["jax"] == jax.__version__
    assert facts["onednn"].startswith("3.")
    assert list(facts) == list(jax_mkl.info())


IMPORT_WITH = """
import os, sys, types
def attempt():
    for name in [name for name in sys.modules if name.split(".")[0] == "jax_mkl"]:
        del sys.modules[name]
    try:
        import jax_mkl
        return jax_mkl
    except (ImportError, ValueError) as error:
        print(type(error).__name__, error)

sys.modules["jax_mkl_native"] = None
attempt()
package = sys.modules["jax_mkl_native"] = types.ModuleType("jax_mkl_native")
package.__version__, package.ONEDNN_SOURCE = "0.0.0", None
attempt()
package.__version__ = "{version}"
os.environ["JAX_MKL_BACKEND"] = "fast"
attempt()
del os.environ["JAX_MKL_BACKEND"]
import numpy as np
print(attempt().max_pool(np.arange(4096.0).reshape(1, -1, 1), 2, 2)[0, -1, 0])
"""


def test_a_missing_or_stale_extension_is_an_error_unless_it_was_left_out():
    script = IMPORT_WITH.replace("{version}", jax_mkl.__version__)
    missing, stale, misspelt, without = run_python("-c", script).splitlines()
    assert missing.startswith("ImportError jax_mkl's extension is not installed")
    assert stale.startswith("ImportError")
    assert "0.0.0" in stale
    assert misspelt.startswith("ValueError JAX_MKL_BACKEND")
    assert without == "4095.0"
