"""The user's choice between our custom calls and XLA."""

import os
from contextlib import AbstractContextManager
from typing import Literal, cast, get_args

import jax

Backend = Literal["auto", "onednn", "xla"]


def _validated(name: object, source: str) -> Backend:
    if not isinstance(name, str) or name.lower() not in get_args(Backend):
        raise ValueError(f"{source} must be 'auto', 'onednn' or 'xla', got {name!r}")
    return cast(Backend, name.lower())


DEFAULT_BACKEND = _validated(os.environ.get("JAX_MKL_BACKEND") or "auto", "JAX_MKL_BACKEND")
_choice = jax.make_user_context(DEFAULT_BACKEND)


def backend(name: Backend) -> AbstractContextManager[None]:
    """Choose what runs the ops that are traced inside a ``with`` block, in this thread.

    The choice is part of ``jit``'s cache key. ``JAX_MKL_BACKEND`` sets the default.

    Args:
        name: ``"auto"`` takes the faster of the custom call and XLA, for each op and each
            gradient. ``"onednn"`` takes the custom call at any size, and raises where there is
            none. ``"xla"`` never takes it, so the program runs without ``jax_mkl``.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> pool = jax.jit(lambda x: jax_mkl.max_pool(x, 2))
        >>> with jax_mkl.backend("xla"):
        ...     "custom_call" in pool.lower(jnp.ones((8, 32, 32, 16))).as_text()
        False
    """
    return cast(AbstractContextManager[None], _choice(_validated(name, "backend: name")))


def current_backend() -> Backend:
    """Read this while tracing and carry it as a parameter: while lowering it is stale."""
    return cast(Backend, _choice.value)
