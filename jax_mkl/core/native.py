"""Loads the extension and registers its targets with XLA."""

import importlib
from types import ModuleType

import jax
import jaxlib

from jax_mkl._version import __version__
from jax_mkl.core import compat, machine


def _import_package() -> ModuleType:
    try:
        package = importlib.import_module("jax_mkl_native")
    except ImportError as error:
        raise ImportError(
            "jax_mkl's extension is not installed. Run `pip install .` in the repository's root."
        ) from error
    if package.__version__ != __version__:
        raise ImportError(
            f"jax_mkl {__version__} found the extension of version {package.__version__}. "
            "Run `pip install .` in the repository's root to rebuild it."
        )
    return package


def _load_extension() -> ModuleType:
    module = importlib.import_module("jax_mkl_native._extension")
    targets = module.targets()
    # One build made them all, so one stands for the rest.
    if reason := compat.handler_refusal(*next(iter(targets.items()))):
        raise ImportError(
            f"jax_mkl's extension was built for jaxlib {_import_package().HEADERS_JAXLIB}, and "
            f"jaxlib {jaxlib.__version__} refuses it. Install the JAX that it was built for, or "
            f"rebuild it in the repository's root with `JAX_MKL_JAXLIB={jaxlib.__version__} "
            f"pip install .`. XLA's reason: {reason}"
        )
    for name, handler in targets.items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    module.limit_threads(machine.thread_cap())
    module.set_usable_cores(machine.whole_cores())
    return module


def threads_per_call() -> int:
    """The most threads that a call gets: those of XLA's pool, up to the cap."""
    return min(machine.pool_size(), extension.thread_limit() if extension else machine.thread_cap())


ONEDNN_SOURCE: str | None = _import_package().ONEDNN_SOURCE

# None only in the build that was asked to leave the extension out.
extension: ModuleType | None = _load_extension() if ONEDNN_SOURCE else None
