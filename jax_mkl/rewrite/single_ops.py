"""``enable(fuse=False)``: lower stock convolutions, pools and products of bytes to our kernels.

A lowering rule runs long after its equation was traced, and sees nothing around it. So what it
must know is marked on the equation while tracing: the backend, if it is not the default, and
whether a max-pool is being differentiated.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_mkl.core import compat
from jax_mkl.core.backend import DEFAULT_BACKEND, current_backend
from jax_mkl.core.primitive import OPS
from jax_mkl.ops.conv.geometry import Winograd
from jax_mkl.rewrite import options
from jax_mkl.rewrite.hook import Hook
from jax_mkl.rewrite.rules import RULES, Replacement, product

_BACKEND = "jax_mkl_backend"
_DIFFERENTIATED = "jax_mkl_differentiated"
_POOLS_WITH_WORKSPACE = (lax.reduce_window_max_p, lax.reduce_window_min_p)

_lowering_our_op = ContextVar("lowering_our_op", default=False)
_differentiating = ContextVar("differentiating", default=False)


def find_hooks(winograd: bool) -> Iterator[Hook]:
    """Finds every hook and changes none."""
    compat.check_marks()
    tables = compat.lowering_tables()
    cpu_rules, common_rules, *_ = tables
    for primitive in RULES:
        if primitive not in cpu_rules and primitive not in common_rules:
            raise LookupError(f"no lowering rule for {primitive}")
        # Existing entries are wrapped and none is added: a new one for the CPU would put a branch
        # in multi-platform programs. On other platforms the wrapper only takes the marks off.
        for table in tables:
            if stock := table.get(primitive):
                ours = compat.wrap_lowering(stock, partial(_lower_stock_op, primitive, winograd))
                yield Hook(table, primitive, stock, ours)
        bind = partial(_bind_marked, primitive, primitive.bind)
        yield Hook.replacing(vars(primitive), "bind", bind)
    for primitive in _POOLS_WITH_WORKSPACE:
        stock = ad.primitive_jvps[primitive]
        yield Hook(ad.primitive_jvps, primitive, stock, partial(_call_as, _differentiating, stock))
    for primitive in OPS:
        for table in (cpu_rules, common_rules):
            ours = compat.wrap_lowering(table[primitive], partial(_call_as, _lowering_our_op))
            yield Hook(table, primitive, table[primitive], ours)


def _call_as(flag: ContextVar[bool], function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    token = flag.set(True)
    try:
        return function(*args, **kw)
    finally:
        flag.reset(token)


def _bind_marked(
    primitive: Primitive, bind: Callable[..., Any], /, *operands: Any, **params: Any
) -> Any:
    if primitive is lax.dot_general_p and not product.is_of_bytes(operands, params):
        return bind(*operands, **params)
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
    winograd: bool,
    stock_rule: Callable[..., Any],
    ctx: mlir.LoweringRuleContext,
    /,
    *operands: Any,
    **params: Any,
) -> Any:
    with compat.taking_marks(ctx, (_BACKEND, _DIFFERENTIATED)) as marks:
        if options.process.replaces_single_ops and compat.lowers_for_cpu_alone(ctx):
            backend = marks.get(_BACKEND, DEFAULT_BACKEND)
            is_conv = primitive is lax.conv_general_dilated_p
            replacement = RULES[primitive](
                *ctx.avals_in,
                backend=backend,
                differentiated=_DIFFERENTIATED in marks,
                lowering=True,
                **({"winograd": Winograd.of(winograd, backend)} if is_conv else {}),
                **params,
            )
            if isinstance(replacement, Replacement):
                return mlir.lower_fun(replacement)(ctx, *operands)
        return stock_rule(ctx, *operands, **params)
