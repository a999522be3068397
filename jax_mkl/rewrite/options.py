"""Whether stock programs are being rewritten, and how: in the process, and in this thread."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

import jax


@dataclass(frozen=True)
class Options:
    winograd: bool = False


@dataclass
class _Process:
    """What ``enable`` has set. Whoever changes it clears JAX's caches."""

    enabled: Options | None = None  # Only if whole programs are rewritten.
    replaces_single_ops: bool = False


process = _Process()
# Set while a program is lowered. What is traced then, such as the formula of an op that has chosen
# XLA, is final.
is_lowering = ContextVar("is_lowering", default=False)
# A part of the key of JAX's trace caches, so a jitted function has one trace for each value.
_accelerated = jax.make_user_context(None)


def accelerating(options: Options) -> AbstractContextManager[None]:
    """Rewrite what this thread differentiates inside a ``with`` block."""
    return cast(AbstractContextManager[None], _accelerated(options))


def of_accelerate() -> Options | None:
    return cast(Options | None, _accelerated.value)
