"""``accelerate``: one function on our kernels, with no global state."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jax_mkl.core import arguments
from jax_mkl.core.backend import current_backend
from jax_mkl.rewrite import programs
from jax_mkl.rewrite.interpreter import Rewriter
from jax_mkl.rewrite.state import call_traced

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(fn: Callable[P, R], *, winograd: bool = False) -> Callable[P, R]:
    """Run the convolutions, pooling and norms of a stock JAX function on our kernels.

    Biases, residuals and activations are fused, frozen batch norms are folded into their
    convolutions, and channels-first networks are kept channels-last. Values and derivatives stay
    the same, up to rounding. Wrap the model or the loss and take the gradient outside: once
    ``grad`` has taken a norm apart, it is no longer recognised. ``explain`` shows what is done.

    Args:
        fn: Any function or module that ``jit`` could trace. Arguments that are not arrays are
            static. State that it changes, such as Flax NNX variables, is written back.
        winograd: Gives ``conv``'s option of that name to every stock convolution. It is faster on
            3x3 layers, has a larger rounding error, and spreads a NaN further.

    Returns:
        A function with the same arguments and results, for use under any transformation. Outside
        ``jit`` it runs ``fn``'s Python at each call, and compiles only what it has not seen before.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> def loss(w, x):
        ...     return jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME")).mean()
        >>> step = jax.jit(jax.grad(jax_mkl.accelerate(loss)))
        >>> step(jnp.ones((16, 8, 3, 3)), jnp.ones((4, 8, 32, 32))).shape
        (16, 8, 3, 3)
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be callable, got {fn!r}")
    winograd = arguments.flag("accelerate", "winograd", winograd)

    # A function's attributes are other decorators' marks, such as that of Flax's `compact`. A
    # module's are its state, and copies of them would go stale.
    @functools.wraps(fn, updated=["__dict__"] if inspect.isfunction(fn) else [])
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> Any:
        rewriter = Rewriter(current_backend(), winograd=winograd)
        return call_traced(fn, args, kwargs, functools.partial(_evaluate, rewriter))

    accelerated.accelerates = fn, winograd, accelerated  # type: ignore[attr-defined]
    return accelerated


def _evaluate(rewriter: Rewriter, jaxpr: Any, consts: list[Any]) -> list[Any]:
    if any(isinstance(const, jax.core.Tracer) for const in consts):
        return rewriter.run(jaxpr, consts)
    return programs.compiled(rewriter, jaxpr)(*consts)


def original(fn: Any, winograd: bool = False) -> tuple[Callable[..., Any], bool]:
    """What ``fn`` accelerates, or else ``fn`` itself, and whether Winograd is allowed."""
    # `jit` and other wrappers copy the attribute, so it also says whose it is.
    inner, allowed, owner = getattr(fn, "accelerates", (None, False, None))
    return original(inner, allowed) if owner is fn else (fn, winograd)
