"""Reaching inside the primitives that hold programs of their own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any, Protocol, TypeVar

import jax

from jax_mkl.core import compat
from jax_mkl.rewrite import policies
from jax_mkl.rewrite.graph import Node, Order
from jax_mkl.rewrite.layouts import Environment, full_order, permuted_type

# For each primitive, the parameters that hold programs.
_PROGRAMS = {
    "jit": ["jaxpr"],
    "scan": ["jaxpr"],
    "while": ["cond_jaxpr", "body_jaxpr"],
    "cond": ["branches"],
    "remat2": ["jaxpr"],
    "shard_map": ["jaxpr"],
    "closed_call": ["call_jaxpr"],
    "eval_jaxpr": ["call_jaxpr"],
    "custom_jvp_call": ["call_jaxpr"],
    "custom_vjp_call": ["call_jaxpr"],
    "remat_opt": ["fwd_jaxpr"],  # The forward rule of a `custom_vjp` with `optimize_remat`.
}
Orders = tuple[Order | None, ...]
T = TypeVar("T")


class Rewriting(Protocol):
    def run(self, jaxpr: Any, arrays: Sequence[Any]) -> list[Any]: ...

    def evaluate(
        self, jaxpr: Any, arrays: Sequence[Any], orders: Orders
    ) -> tuple[list[Any], Orders]: ...

    def call(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def for_tangents(self) -> "Rewriting": ...

    def differentiating(self) -> AbstractContextManager[None]: ...


def programs_in(name: str, params: dict[str, Any]) -> list[Any]:
    """The open jaxprs that can be rewritten."""
    held = [params[key] for key in _PROGRAMS.get(name, ()) if key in params]
    each = (program for entry in held for program in (entry if type(entry) is tuple else [entry]))
    return [compat.split_program(program)[0] for program in each]


def run_call(rewriting: Rewriting, node: Node, environment: Environment) -> None:
    """Bind the node's primitive to rewritten programs."""
    if node.name == "remat2":
        _run_checkpoint(rewriting, node, environment)
        return
    operands = [environment.take(value) for value in node.inputs]
    if node.name == "shard_map":
        results = _shard_map(rewriting, node.params)(*operands)
    else:
        results = compat.bind(node.eqn, operands, _rewritten_params(rewriting, node))
    for value, result in zip(node.outputs, results, strict=True):
        environment.put(value, result)


def _rewritten_params(rewriting: Rewriting, node: Node) -> dict[str, Any]:
    params = dict(node.params)
    for key in _PROGRAMS[node.name]:
        params[key] = compat.map_programs(lambda held: rewritten(held, rewriting), params[key])
    # The user's rules still define the derivative. Only the ops that they call are replaced.
    if compat.is_operation(node.eqn):
        params |= _python_rules(rewriting, params)
    elif node.name == "custom_jvp_call":
        params["jvp_jaxpr_fun"] = _rule(rewriting.for_tangents(), params["jvp_jaxpr_fun"])
    elif node.name == "custom_vjp_call":
        params["fwd_jaxpr_thunk"] = _rule(rewriting, params["fwd_jaxpr_thunk"])
        backward = params["bwd"]
        params["bwd"] = compat.wrap_function(
            lambda *args: rewriting.for_tangents().call(backward.call_wrapped, *args),
            debug_info=backward.debug_info,
        )
    elif node.name == "remat_opt":  # JAX runs this program instead if no residual is used.
        plain = params["fun_jaxpr_thunk"]
        params["fun_jaxpr_thunk"] = cache(lambda: _retrace(rewriting, *plain()))
    return params


def _retrace(
    rewriting: Rewriting, jaxpr: Any, consts: Sequence[Any], final: bool = False
) -> tuple[Any, list[Any]]:
    def run(*args: Any) -> list[Any]:
        return rewriting.run(jaxpr, [*consts, *args])

    avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)][len(consts) :]
    return compat.trace(run, avals, like=jaxpr, final=final)


def retraced(program: Any, rewriting: Rewriting, final: bool = False) -> Any:
    """Its constants stay the same objects, by which JAX knows those that it passes in."""
    jaxpr, consts = compat.split_program(program)
    new, own_consts = _retrace(rewriting, jaxpr, (), final)
    if consts:
        inputs, count = [*new.constvars, *new.invars], len(own_consts) + len(consts)
        new = compat.with_inputs(new, inputs[:count], inputs[count:])
    return compat.program_like(program, new, [*own_consts, *consts])


# JAX's own caches go by a program's identity, so the same one must come back each time.
rewritten = compat.cache_while_alive(retraced)


def _rule(rewriting: Rewriting, thunk: Any) -> Any:
    """A derivative rule is traced on demand, to ``(jaxpr, consts, ...)``."""

    def traced(*flags: bool) -> tuple[Any, ...]:
        with rewriting.differentiating():
            jaxpr, consts, *rest = thunk.call_wrapped(*flags)
        return *_retrace(rewriting, jaxpr, consts), *rest

    return compat.wrap_function(traced, debug_info=thunk.debug_info)


def _python_rules(rewriting: Rewriting, params: dict[str, Any]) -> dict[str, Any]:
    def wrapped(rule: Callable[..., Any], sees_tangents: bool) -> Callable[..., Any]:
        mode = rewriting.for_tangents() if sees_tangents else rewriting
        # The closure keeps static arguments, such as NumPy arrays, as they are.
        return wraps(rule, updated=[])(lambda *args: mode.call(lambda: rule(*args)))

    rules: dict[str, Any] = {
        key: wrapped(params[key], sees_tangents)
        for key, sees_tangents in compat.PYTHON_RULES.items()
        if key in params
    }
    if triple := params.get("remat_rules"):  # The forward pass, its replay and the backward pass.
        rules["remat_rules"] = tuple(map(wrapped, triple, (False, False, True)))
    return rules


def _run_checkpoint(rewriting: Rewriting, node: Node, environment: Environment) -> None:
    """Arrays cross a checkpoint in the order in which they are held."""
    orders = tuple(
        None if (order := environment.order_of(value)) is None else full_order(value.shape, order)
        for value in node.inputs
    )
    jaxpr, result_orders = _checkpointed(node.params["jaxpr"], rewriting, orders)
    operands = list(map(environment.take, node.inputs, orders))
    policy = node.params["policy"]
    if not compat.is_operation(node.eqn):  # Or else our layers do this in their own rule.
        policy = policies.with_our_layers(policy)
    results = compat.bind(node.eqn, operands, {**node.params, "jaxpr": jaxpr, "policy": policy})
    for value, result, order in zip(node.outputs, results, result_orders, strict=True):
        environment.put(value, result, order)


@compat.cache_while_alive
def _checkpointed(program: Any, rewriting: Rewriting, orders: Orders) -> tuple[Any, Orders]:
    jaxpr, _ = compat.split_program(program)
    result_orders: list[Order | None] = []

    def body(*arrays: Any) -> list[Any]:
        results, result_orders[:] = rewriting.evaluate(jaxpr, arrays, orders)
        return results

    avals = [
        var.aval if order is None else permuted_type(var.aval, order)
        for var, order in zip(jaxpr.invars, orders, strict=True)
    ]
    traced = compat.trace(body, avals, like=jaxpr)
    return compat.program_like(program, *traced), tuple(result_orders)


def inside_shard_map(node: Node, question: Callable[[], T]) -> T:
    """The answer where the mesh's axes have their names and sizes."""
    answers: list[T] = []

    def ask() -> tuple[()]:
        answers.append(question())
        return ()

    with node.eqn.ctx.manager:
        jax.make_jaxpr(_mapped(ask, node.params, (), ()))()
    return answers[0]


def _shard_map(rewriting: Rewriting, params: dict[str, Any]) -> Callable[..., Any]:
    def body(*arrays: Any) -> tuple[Any, ...]:
        return tuple(rewriting.run(params["jaxpr"], arrays))

    return _mapped(body, params, tuple(params["in_specs"]), tuple(params["out_specs"]))


def _mapped(
    body: Callable[..., Any], params: dict[str, Any], in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
