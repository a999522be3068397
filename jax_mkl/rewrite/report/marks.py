"""Numbered scopes, by which an op is found again in the final program and in the compiled one.

A name scope is the one label that JAX and XLA carry along, and it changes no generated code.
"""

import re
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import Any

import jax

_PREFIX = "jax_mkl_op_"
_MARK = re.compile(rf"{_PREFIX}(\d+)/?")


def marking(number: int) -> AbstractContextManager[Any]:
    return jax.named_scope(f"{_PREFIX}{number}")


def marked(eqn: Any, number: int) -> Any:
    scopes = eqn.source_info.name_stack.extend(f"{_PREFIX}{number}")
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=scopes))


def mark_in(scopes: str) -> int | None:
    """The innermost one."""
    numbers = _MARK.findall(scopes)
    return int(numbers[-1]) if numbers else None


def without_marks(scopes: str) -> str:
    return _MARK.sub("", scopes)


def before_mark(name_stack: Any) -> str:
    """The user's own scopes."""
    own = takewhile(lambda scope: not scope.name.startswith(_PREFIX), name_stack.stack)
    return str(type(name_stack)(tuple(own)))
