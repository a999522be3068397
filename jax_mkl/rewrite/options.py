"""Whether stock programs are being rewritten, and how: in the process, and in this thread."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

import jax
from jax.extend import source_info_util

from jax_mkl.core.compat import hooks
from jax_mkl.rewrite import labels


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


def of_this_thread() -> Options | None:
    return cast(Options | None, _accelerated.value)


def return_to(options: Options | None) -> None:
    """An interrupt on the way into or out of ``accelerating`` leaves the thread inside it."""
    _accelerated(options).__enter__()


def in_force() -> Options | None:
    """For what is traced at this moment, before its platform is known. None leaves it alone."""
    # A derivative rule may itself differentiate, on behalf of an equation that is settled.
    if is_lowering.get() or labels.is_settled(source_info_util.current_name_stack()):
        return None
    if accelerated := of_this_thread():
        return accelerated
    return process.enabled if process.enabled and hooks.may_default_to_cpu() else None
