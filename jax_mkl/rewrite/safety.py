"""A rewrite that fails must cost speed and nothing else."""

import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_is_guarded = ContextVar("is_guarded", default=False)


def rewritten_or_stock(name: str, rewritten: Callable[[], T], stock: Callable[[], T]) -> T:
    """If ``stock`` fails too, the fault is the program's own, and that error is the only sign.

    Only the outermost guard acts, so that a program gives one warning.
    """
    if _is_guarded.get():
        return rewritten()
    token = _is_guarded.set(True)
    try:
        return rewritten()
    except Exception as error:
        cause = summary(error)
    finally:
        _is_guarded.reset(token)
    result = stock()
    warnings.warn(
        f"jax_mkl could not rewrite {name}, so it runs without jax_mkl's kernels. "
        f"The cause: {cause}",
        RuntimeWarning,
        stacklevel=2,
    )
    return result


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {first_line} ({origin.filename}:{origin.lineno})"
