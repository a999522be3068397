"""``accelerate``: one function on our kernels."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from jax_mkl.core import arguments
from jax_mkl.rewrite import installation, programs
from jax_mkl.rewrite.interpreter import Rewriter
from jax_mkl.rewrite.state import Evaluate, call_traced

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(fn: Callable[P, R], *, winograd: bool = False) -> Callable[P, R]:
    """Run the convolutions, pooling, norms and attention of a stock JAX function on our kernels.

    Biases, residuals and activations are fused, frozen batch norms are folded into their
    convolutions, and channels-first networks are kept channels-last. Values and derivatives stay
    the same, up to rounding. A model, a loss and a whole training step all get the same kernels,
    which are those of ``enable``. ``explain`` shows what is done.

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
        rewriter = Rewriter.for_this_trace(winograd)
        return call_accelerated(fn, args, kwargs, rewriter, functools.partial(_evaluate, rewriter))

    accelerated.accelerates = fn, winograd, accelerated  # type: ignore[attr-defined]
    return accelerated


def call_accelerated(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    rewriter: Rewriter,
    evaluate: Evaluate,
) -> Any:
    """Trace the call, with what it differentiates rewritten, and give its jaxpr to ``evaluate``.

    There, what was differentiated is settled: our own primitives, and what was left to XLA.
    """
    installation.prepare_for_accelerate()
    return call_traced(fn, args, kwargs, evaluate, rewriter.differentiating)


def _evaluate(rewriter: Rewriter, jaxpr: Any, consts: list[Any]) -> list[Any]:
    if any(isinstance(const, jax.core.Tracer) for const in consts):
        return rewriter.run(jaxpr, consts)
    return programs.compiled(rewriter, jaxpr)(*consts)


def original(fn: Any, winograd: bool = False) -> tuple[Callable[..., Any], bool]:
    """What ``fn`` accelerates, or else ``fn`` itself, and whether Winograd is allowed."""
    # `jit` and other wrappers copy the attribute, so it also says whose it is.
    inner, allowed, owner = getattr(fn, "accelerates", (None, False, None))
    return original(inner, allowed) if owner is fn else (fn, winograd)
