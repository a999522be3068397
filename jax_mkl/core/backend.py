"""The user's choice among oneDNN's kernels, our own and XLA."""

import os
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias, cast, get_args

import jax

BackendName = Literal["auto", "onednn", "native", "xla"]
# One of those names, or a key of PREFERENCES.
Backend: TypeAlias = str

# The backends that take the custom call at any size, each with the attribute "prefer" that its
# calls carry (csrc/runtime/call.h). "any" leaves the kernel to the target, and "native:3" asks for
# the kernel of ours that the target gives that number. Those are for autotuning and for tests.
PREFERENCES = {"any": 0, "onednn": 1, "native": 2} | {f"native:{n}": n for n in range(3, 8)}


def _validated(name: object, source: str) -> Backend:
    if not isinstance(name, str) or name.lower() not in get_args(BackendName):
        raise ValueError(f"{source} must be 'auto', 'onednn', 'native' or 'xla', got {name!r}")
    return name.lower()


DEFAULT_BACKEND = _validated(os.environ.get("JAX_MKL_BACKEND") or "auto", "JAX_MKL_BACKEND")
_choice = jax.make_user_context(DEFAULT_BACKEND)


def backend(name: BackendName) -> AbstractContextManager[None]:
    """Choose what runs the ops that are traced inside a ``with`` block, in this thread.

    The choice is part of ``jit``'s cache key. ``JAX_MKL_BACKEND`` sets the default.

    Args:
        name: ``"auto"`` takes the fastest of oneDNN's kernel, ours and XLA, for each op and each
            gradient. ``"onednn"`` and ``"native"`` take the custom call at any size, and raise
            where there is none. Inside the call, ``"onednn"`` runs oneDNN's kernel wherever that
            is right, and ``"native"`` runs ours wherever we have one. ``"xla"`` takes no custom
            call, so the program runs without ``jax_mkl``.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> pool = jax.jit(lambda x: jax_mkl.max_pool(x, 2))
        >>> with jax_mkl.backend("xla"):
        ...     "custom_call" in pool.lower(jnp.ones((8, 32, 32, 16))).as_text()
        False
    """
    return using(_validated(name, "backend: name"))


def using(name: Backend) -> AbstractContextManager[None]:
    """As ``backend``, and also for the keys of ``PREFERENCES`` that are not public."""
    assert name in get_args(BackendName) or is_forced(name), name
    return cast(AbstractContextManager[None], _choice(name))


def is_forced(name: Backend) -> bool:
    """Whether it takes the custom call at any size."""
    return name in PREFERENCES


def current_backend() -> Backend:
    """Read this while tracing and carry it as a parameter: while lowering it is stale."""
    return cast(Backend, _choice.value)
