"""Imports the libraries that are built on JAX, which can lag behind its newest release.

    nnx = library("flax.nnx")

Under `make test JAX=newest`, one that cannot be imported skips each test that uses it. Anywhere
else the failure is an error. Use the module inside tests only: pytest refuses to skip a whole file.
"""

import importlib
import importlib.util
import os
import types

import jax
import pytest

NEWEST_JAX_VARIABLE = "JAX_MKL_TEST_NEWEST_JAX"

os.environ["KERAS_BACKEND"] = "jax"


def library(name):
    try:
        return importlib.import_module(name)
    except Exception as error:  # What a change in JAX causes is not always an ImportError.
        installed = importlib.util.find_spec(name.partition(".")[0])
        if not (installed and os.environ.get(NEWEST_JAX_VARIABLE)):
            raise
        reason = f"{name} cannot be imported with JAX {jax.__version__}: {error!r}"

    def skip(attribute):
        __tracebackhide__ = True  # So that the report names the test.
        if attribute.startswith("_"):  # pytest and doctest probe every global of a test file.
            raise AttributeError(attribute)
        pytest.skip(reason)

    stand_in = types.ModuleType(name)
    stand_in.__getattr__ = skip
    return stand_in


def require(*modules):
    """For a test that imports these libraries by other means, such as the code of a recipe."""
    __tracebackhide__ = True
    for module in modules:
        getattr(module, "anything", None)
