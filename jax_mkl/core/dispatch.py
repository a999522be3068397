"""Lets a function of plain arrays take a ``Blocked`` as its first argument."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from jax.typing import ArrayLike

from jax_mkl.core.arguments import parse_data_format
from jax_mkl.core.blocked import BLOCKED_LAYOUTS, Blocked

P = ParamSpec("P")
Plain_co = TypeVar("Plain_co", covariant=True)
Blocked_co = TypeVar("Blocked_co", covariant=True)


class TakesBlocked(Protocol[P, Plain_co, Blocked_co]):
    @overload
    def __call__(self, x: Blocked, *args: P.args, **kwargs: P.kwargs) -> Blocked_co: ...
    @overload
    def __call__(self, x: ArrayLike, *args: P.args, **kwargs: P.kwargs) -> Plain_co: ...


def on_blocked(
    handler: Callable[..., Blocked_co],
) -> Callable[
    [Callable[Concatenate[ArrayLike, P], Plain_co]], TakesBlocked[P, Plain_co, Blocked_co]
]:
    """For a ``Blocked``, call ``handler(function, **arguments)``, with the defaults filled in."""

    def decorate(function: Callable[..., Any]) -> Any:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters))

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(args[0] if args else kwargs.get(first), Blocked):
                return function(*args, **kwargs)
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}: {error}") from None
            bound.apply_defaults()
            return handler(function, **bound.arguments)

        return dispatch

    return cast(Any, decorate)


def data_format_of(op: str, x: Blocked, data_format: Any) -> str:
    """The format of the data of ``x``, which knows its own axes whatever ``data_format`` says."""
    axes = BLOCKED_LAYOUTS[x.layout][1]
    if parse_data_format(op, data_format)[1] not in (None, len(axes)):
        raise ValueError(f"{op}: data_format must have the axes of {x!r}, got {data_format!r}")
    return f"N{axes}C"
