"""Lower stock convolutions and window reductions to our kernels, across the process.

A lowering rule runs long after its equation was traced, and sees nothing around it. So what it
must know is marked on the equation while tracing: the backend, if it is not the default, and
whether a max-pool is being differentiated.
"""

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_mkl.core import compat
from jax_mkl.core.backend import DEFAULT_BACKEND, current_backend
from jax_mkl.core.primitive import OPS
from jax_mkl.rewrite.rules import RULES, Replacement

_BACKEND = "jax_mkl_backend"
_DIFFERENTIATED = "jax_mkl_differentiated"
_POOLS_WITH_WORKSPACE = (lax.reduce_window_max_p, lax.reduce_window_min_p)

_lowering_our_op = ContextVar("lowering_our_op", default=False)
_differentiating = ContextVar("differentiating", default=False)


@dataclass(frozen=True)
class _Hook:
    """An entry in one of JAX's tables, and what takes its place."""

    table: MutableMapping[Any, Any]
    key: Any
    stock: Any  # None if there was no entry.
    ours: Any

    def install(self) -> None:
        self.table[self.key] = self.ours

    def remove(self) -> None:
        if self.table.get(self.key) is not self.ours:
            return  # Another library has since put its own here, which is not ours to undo.
        if self.stock is None:
            del self.table[self.key]
        else:
            self.table[self.key] = self.stock


_lock = threading.Lock()
_installed: list[_Hook] = []


def enable() -> None:
    """Run stock convolutions, pooling and their gradients on our kernels, in the whole process.

    It applies on the CPU only, to eager calls and to functions already jitted, which are compiled
    again. An op that we would not speed up compiles as before. A second call does nothing.

    Raises:
        RuntimeError: This version of JAX lacks a hook that is needed. Nothing has been changed.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> conv = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
        >>> x, w = jnp.ones((8, 32, 28, 28)), jnp.ones((32, 32, 3, 3))
        >>> jax_mkl.enable()
        >>> "jax_mkl_conv" in conv.lower(x, w).as_text()
        True
        >>> jax_mkl.disable()
    """
    with _lock:
        if _installed:
            return
        try:
            hooks = list(_hooks())
            compat.check_marks()
            # Or error messages and profiles would give our `bind` as the user's line.
            source_info_util.register_exclusion(__file__)
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            raise RuntimeError(
                f"enable: JAX {jax.__version__} has moved a hook that this needs ({error!r}). "
                "Upgrade jax_mkl, or use jax_mkl.accelerate, which does not need it."
            ) from error
        _installed.extend(hooks)
        for hook in hooks:
            hook.install()
        jax.clear_caches()


def disable() -> None:
    """Undo ``enable``, also for functions already jitted. A second call does nothing.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> conv = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"))
        >>> x, w = jnp.ones((8, 32, 28, 28)), jnp.ones((32, 32, 3, 3))
        >>> jax_mkl.enable()
        >>> jax_mkl.disable()
        >>> "jax_mkl_conv" in conv.lower(x, w).as_text()
        False
    """
    with _lock:
        if not _installed:
            return
        while _installed:
            _installed.pop().remove()
        jax.clear_caches()


def _hooks() -> Iterator[_Hook]:
    """Finds every hook and changes none."""
    tables = compat.lowering_tables()
    cpu_rules, common_rules, *_ = tables
    for primitive in RULES:
        if primitive not in cpu_rules and primitive not in common_rules:
            raise LookupError(f"no lowering rule for {primitive}")
        # Existing entries are wrapped and none is added: a new one for the CPU would put a branch
        # in multi-platform programs. On other platforms the wrapper only takes the marks off.
        for table in tables:
            if stock := table.get(primitive):
                ours = compat.wrap_lowering(stock, partial(_lower_stock_op, primitive))
                yield _Hook(table, primitive, stock, ours)
        attributes = vars(primitive)
        bind = partial(_bind_marked, primitive, primitive.bind)
        yield _Hook(attributes, "bind", attributes.get("bind"), bind)
    for primitive in _POOLS_WITH_WORKSPACE:
        stock = ad.primitive_jvps[primitive]
        yield _Hook(ad.primitive_jvps, primitive, stock, partial(_call_as, _differentiating, stock))
    for primitive in OPS:
        for table in (cpu_rules, common_rules):
            ours = compat.wrap_lowering(table[primitive], partial(_call_as, _lowering_our_op))
            yield _Hook(table, primitive, table[primitive], ours)


def _call_as(flag: ContextVar[bool], function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    token = flag.set(True)
    try:
        return function(*args, **kw)
    finally:
        flag.reset(token)


def _bind_marked(
    primitive: Primitive, bind: Callable[..., Any], /, *operands: Any, **params: Any
) -> Any:
    marks = {}
    if _lowering_our_op.get():
        # Our op has already chosen XLA for this. To take it back would never end.
        marks[_BACKEND] = "xla"
    elif current_backend() != DEFAULT_BACKEND and _BACKEND not in compat.marks_in_force():
        # A mark in force is that of the equation that a transformation is now working on.
        marks[_BACKEND] = current_backend()
    if _differentiating.get() and primitive in _POOLS_WITH_WORKSPACE:
        marks[_DIFFERENTIATED] = "true"
    if not marks:
        return bind(*operands, **params)
    with compat.marking(marks):
        return bind(*operands, **params)


def _lower_stock_op(
    primitive: Primitive,
    stock_rule: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    /,
    *operands: Any,
    **params: Any,
) -> Any:
    with compat.taking_marks(ctx, (_BACKEND, _DIFFERENTIATED)) as marks:
        if _installed and compat.lowers_for_cpu_alone(ctx):
            replacement = RULES[primitive](
                *ctx.avals_in,
                backend=marks.get(_BACKEND, DEFAULT_BACKEND),
                differentiated=_DIFFERENTIATED in marks,
                lowering=True,
                **params,
            )
            if isinstance(replacement, Replacement):
                return mlir.lower_fun(replacement)(ctx, *operands)
        return stock_rule(ctx, *operands, **params)
