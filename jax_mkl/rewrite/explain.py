"""``explain``: what runs each op of a function."""

import html
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import jax
import jax.numpy as jnp

from jax_mkl.core import compat
from jax_mkl.core.backend import Backend, current_backend
from jax_mkl.core.primitive import OPS
from jax_mkl.core.routing import Declined, Owner, Route
from jax_mkl.rewrite import calls
from jax_mkl.rewrite.accelerate import original
from jax_mkl.rewrite.graph import Node, Value
from jax_mkl.rewrite.interpreter import Rewriter
from jax_mkl.rewrite.probe import route_of, routes_of
from jax_mkl.rewrite.state import call_traced, is_numpy_array

_HEADINGS = ("op", "where", "inputs", "output", "backend", "kernel", "fused, or why XLA keeps it")
_AFTER_GRAD = (
    "This function already holds a gradient, so only single ops are replaced. To have norms and "
    "activations fused too, accelerate the model or the loss and differentiate that: "
    "jax.grad(jax_mkl.accelerate(loss))."
)
_NOT_ENTERED = "accelerate does not enter this primitive, so the program in it runs as it is"


@dataclass(frozen=True)
class Row:
    """One op. ``kernel`` is None if XLA runs it, and then ``reason`` says why."""

    op: str
    where: str  # The named scopes round it, such as a Flax module's path.
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    output: jax.ShapeDtypeStruct | None  # None if it gives no array.
    kernel: str | None
    fused: tuple[str, ...] = ()
    reason: str | None = None
    backend: Owner = "xla"  # Whose kernel it is.

    def cells(self) -> tuple[str, ...]:
        inputs = " ".join(map(_type_text, self.inputs))
        remark = self.reason or " + ".join(self.fused)
        output = "" if self.output is None else _type_text(self.output)
        return self.op, self.where, inputs, output, self.kernel or "XLA", remark


@dataclass(frozen=True, repr=False)
class Explanation(Sequence[Row]):
    """A sequence of rows, which prints as a table."""

    rows: tuple[Row, ...]
    advice: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self.rows[index]

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        return "\n".join([*lines, *self._footer()])

    def _repr_html_(self) -> str:
        lines = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
            for index, cells in enumerate(self._table())
            for tag in ["td" if index else "th"]
        )
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in self._footer())
        return f"<table>{table}</table>{notes}"

    def _table(self) -> list[list[str]]:
        """Without its empty columns."""
        rows = [_with_backend(row) for row in self.rows]
        used = [index for index in range(len(_HEADINGS)) if any(cells[index] for cells in rows)]
        return [[cells[index] for index in used] for cells in (_HEADINGS, *rows)] if rows else []

    def _footer(self) -> list[str]:
        if not self.rows:
            return ["There is no convolution, pooling or norm in this function."]
        ours = sum(row.kernel is not None for row in self.rows)
        return [f"Under accelerate, jax_mkl runs {ours} of these {len(self)} ops.", *self.advice]


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What runs each convolution, pooling and norm of ``accelerate(fn)(*args, **kwargs)``.

    ``fn`` is traced and not run, and the arrays in its state are left as they were. The kernels are
    those of this machine and of the backend in force, on one device. A primitive that holds a
    program and that ``accelerate`` does not enter, such as ``custom_linear_solve``, has a row too.

    Args:
        fn: A stock function, one that uses our ops, or an accelerated one.
        *args: Its arguments. A ``jax.ShapeDtypeStruct`` can stand for an array.
        **kwargs: Likewise.

    Returns:
        A table for a terminal or a notebook. It is also a sequence of rows with the fields ``op``,
        ``where``, ``inputs``, ``output``, ``kernel``, ``fused``, ``reason`` and ``backend``. The
        last says whose kernel it is: "onednn", "native" or "xla". Its ``advice`` says what would
        gain more.

    Example:
        >>> import jax, jax.numpy as jnp, jax_mkl
        >>> def layer(w, x):
        ...     return jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME"))
        >>> (row,) = jax_mkl.explain(layer, jnp.ones((16, 8, 3, 3)), jnp.ones((4, 8, 32, 32)))
        >>> row.op, row.fused, row.output.shape
        ('conv', ('relu',), (4, 16, 32, 32))
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, got {fn!r}")
    backend = current_backend()
    fn, winograd = original(fn)
    rows: list[Row] = []
    advice: dict[str | None, None] = {}

    def observe(node: Node) -> None:
        if row := _row(node, backend):
            rows.append(row)
            is_stock_op = node.eqn.primitive not in OPS and row.reason != _NOT_ENTERED
            is_stock_gradient = is_stock_op and "transpose(" in str(node.scope)
            own = node.kernel.advice if node.kernel else None
            advice[_AFTER_GRAD if is_stock_gradient else own] = None

    def call() -> Any:
        named = {name: _with_stand_ins(value) for name, value in kwargs.items()}
        return fn(*map(_with_stand_ins, args), **named)

    def look_at(jaxpr: Any, _: list[Any]) -> None:
        rewriter = Rewriter(backend, winograd=winograd, observer=observe)
        avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        compat.trace(lambda *consts: rewriter.run(jaxpr, consts), avals)

    call_traced(call, (), {}, look_at)
    return Explanation(tuple(rows), tuple(filter(None, advice)))


def _with_backend(row: Row) -> tuple[str, ...]:
    """A line of the table. Programs unpack ``Row.cells``, so that has no cell for the backend."""
    *before, kernel, remark = row.cells()
    return *before, row.backend, kernel, remark


def _with_stand_ins(argument: Any) -> Any:
    """With a tracer of unknown value for each ``ShapeDtypeStruct`` or NumPy array."""

    def needs_one(leaf: Any) -> bool:
        return isinstance(leaf, jax.ShapeDtypeStruct) or is_numpy_array(leaf)

    def stand_in(leaf: Any) -> Any:
        return jax.lax.optimization_barrier(jnp.zeros_like(leaf)) if needs_one(leaf) else leaf

    is_changed = any(map(needs_one, jax.tree.leaves(argument)))
    return jax.tree.map(stand_in, argument) if is_changed else argument


def _row(node: Node, backend: Backend) -> Row | None:
    inputs, output = node.inputs[:2], node.outputs[:1]
    fused: Sequence[str] = ()
    routes: list[Route | Declined]
    if node.kernel:
        op, fused = node.kernel.op, node.kernel.fused
        routes = [route for _, route in routes_of(node.kernel, node.inputs, backend)]
    elif node.declined:
        op, routes = node.declined.op, [Declined(node.declined.reason)]
        inputs = list(node.declined.inputs)
        output = inputs[:1] if op.endswith("norm") else output
    elif node.eqn.primitive in OPS:
        op, routes = OPS[node.eqn.primitive].name, [route_of(node.eqn)]
        fused = list(_fused_into(node.params))
    elif _hides_a_program(node):
        op, routes = node.name, [Declined(_NOT_ENTERED)]
        inputs, output = _arrays(node.inputs)[:2], _arrays(node.outputs)[:1]
    else:
        return None
    kernels = dict.fromkeys(route.kernel for route in routes if isinstance(route, Route))
    reason = next((route.reason for route in routes if isinstance(route, Declined)), None)
    types = tuple(map(_type, inputs)), _type(output[0]) if output else None
    kernel = ", ".join(kernels) or None
    return Row(op, str(node.scope), *types, kernel, tuple(fused), reason, _owner(routes))


def _owner(routes: Sequence[Route | Declined]) -> Owner:
    """Of an op that takes several calls, oneDNN has only the main one and we have the rest."""
    owners = {route.owner for route in routes if isinstance(route, Route)}
    return "onednn" if "onednn" in owners else "native" if "native" in owners else "xla"


def _hides_a_program(node: Node) -> bool:
    is_entered = node.elementwise or calls.programs_in(node.name, node.params)
    return not is_entered and any(map(_works_on_arrays, compat.programs_among(node.params)))


def _works_on_arrays(jaxpr: Any) -> bool:
    """A function of scalars, such as the one that a scatter combines with, has nothing to miss."""
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    held = compat.programs_among([eqn.params for eqn in jaxpr.eqns])
    return any(
        getattr(var.aval, "shape", None) != () for var in (*jaxpr.constvars, *jaxpr.invars, *made)
    ) or any(map(_works_on_arrays, held))


def _arrays(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if value.dtype is not None]


def _fused_into(params: dict[str, Any]) -> Iterator[str]:
    """For an equation that binds one of our ops."""
    fields = vars(params["epilogue"]) if "epilogue" in params else params
    yield from (name for name in ("bias", "residual") if fields.get(name))
    yield from (str(fields[name]) for name in ("activation", "clamp") if fields.get(name))


def _type(value: Value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _type_text(array: jax.ShapeDtypeStruct) -> str:
    name = array.dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i")
    return f"{name}[{','.join(map(str, array.shape))}]"
