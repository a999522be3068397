"""Every primitive that holds a program is entered, in each form that JAX has, or is reported."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.extend.core.primitives import closed_call_p

import jax_mkl
from jax_mkl import accelerate, explain
from jax_mkl.rewrite import fusion
from tests.rewrite.comparing import (
    FLAGS,
    KNOWN_FLAGS,
    assert_close,
    check,
    compare,
    conv,
    normal,
    only,
    with_gradients,
)
from tests.support import targets_in

pytestmark = pytest.mark.usefixtures("native")

X, W = normal(2, 4, 4, 3), normal(3, 3, 3, 3)
POLICIES = jax.checkpoint_policies


def layer(x, w):
    return jax.nn.relu(conv(x, w))


def normed(x, w):
    y = conv(x, w)
    return (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5)


def clamped(x, w):
    return jax.nn.relu6(normed(x, w))


# Older versions of JAX read a flag when a function is decorated, so each case decorates its own.
# The rules are not the true derivatives, so that it shows if they are dropped.


def custom_jvp(x, w):
    function = jax.custom_jvp(layer)
    function.defjvp(lambda primals, tangents: (function(*primals), conv(tangents[0], primals[1])))
    return function(x, w)


def custom_vjp(x, w):
    function = jax.custom_vjp(lambda gain, x, w: gain * normed(x, w), nondiff_argnums=(0,))
    function.defvjp(
        lambda gain, x, w: (gain * normed(x, w), {"w": w}),
        lambda gain, saved, g: (conv(g, saved["w"]), gain * saved["w"]),
    )
    return function(3, x, w)


def optimized_for_remat(x, w):
    function = jax.custom_vjp(layer)
    function.defvjp(
        lambda x, w: (layer(x, w), w), lambda w, g: (conv(g, w), w), optimize_remat=True
    )
    return function(x, w)


def relu_with_another_rule(x, w):
    function = jax.custom_jvp(lambda y: jnp.maximum(y, 0))
    function.defjvps(lambda tangent, *_: tangent)
    return function(conv(x, w))


def two_layers(x, w):
    return jnp.sin(jax.nn.silu(conv(layer(x, w), w)))


def named_channels_first(x, w):
    first = partial(lax.conv, rhs=w, window_strides=(1, 1), padding="SAME")
    return first(jnp.sin(checkpoint_name(first(x.transpose(0, 3, 1, 2)), "kept")))


def checkpointed(function, policy=None):
    return lambda x, w: jax.checkpoint(lambda x, w: function(x, w), policy=policy)(x, w)


CASES = {
    "norm": clamped,
    "our_norm": lambda x, w: jax_mkl.batch_norm(conv(x, w), w[0, 0, 0], w[0, 0, 1])[0],
    "custom_jvp": custom_jvp,
    "another_rule": relu_with_another_rule,
    "custom_vjp": custom_vjp,
    "mapped_custom_vjp": lambda x, w: jax.vmap(custom_vjp, (0, None))(jnp.stack([x, -x]), w),
    "optimized_for_remat": optimized_for_remat,
    "checkpoint": checkpointed(clamped),
    "saved_products": checkpointed(two_layers, POLICIES.dots_saveable),
    "saved_names": checkpointed(named_channels_first, POLICIES.save_only_these_names("kept")),
    "rule_in_a_checkpoint": checkpointed(custom_vjp),
}


def rows_of(function):
    return [(row.op, row.kernel, row.fused, row.reason) for row in explain(function, X, W)]


def kernels_of(function):
    """With the gradients', and before XLA merges what a checkpoint computes twice."""
    lowered = jax.jit(with_gradients(accelerate(function))).lower(X, W)
    return sorted(re.findall(r"custom_call @jax_mkl_(\w+)", lowered.as_text()))


@pytest.mark.parametrize("name", CASES)
def test_the_new_forms_get_the_same_kernels(name, monkeypatch):
    if name == "mapped_custom_vjp" and jax.__version_info__ < (0, 12):
        # There the new form maps our ops, so it lacks the reshape that keeps a norm from its layer.
        monkeypatch.setattr(fusion, "fuse", lambda program: program)
    function = CASES[name]
    with only([]):
        rows, kernels = rows_of(function), kernels_of(function)
    assert rows
    assert all(kernel for _, kernel, *_ in rows)
    for flag in KNOWN_FLAGS:
        with only([flag]):
            assert rows_of(function) == rows, flag
    with only(FLAGS):
        assert rows_of(function) == rows
        assert kernels_of(function) == kernels
        assert compare(with_gradients(accelerate(function)), with_gradients(function), X, W)


def test_second_derivatives_through_saved_layers():
    def curvature(function):
        gradient = jax.grad(lambda x, w: function(x, w).sum(), 1)
        return jax.grad(lambda x, w: jnp.square(gradient(x, w)).sum(), (0, 1))

    with only(FLAGS):
        assert compare(curvature(accelerate(CASES["saved_products"])), curvature(two_layers), X, W)


@pytest.mark.parametrize("name", ["custom_jvp", "mapped_custom_vjp", "saved_names"])
def test_eager_calls_of_the_new_forms_compile_once(name, caplog):
    function = accelerate(CASES[name])
    with only(FLAGS):
        assert_close(function(X, W), jax.jit(CASES[name])(X, W))
        with jax.log_compiles():
            function(2 * X, W)
    assert "Compiling" not in caplog.text


def test_enable_reaches_the_new_forms():
    function = with_gradients(CASES["rule_in_a_checkpoint"])
    with only(FLAGS):
        expected = jax.jit(function)(X, W)
        jax_mkl.enable()
        try:
            compiled = jax.jit(function).lower(X, W).compile()
        finally:
            jax_mkl.disable()
    assert_close(compiled(X, W), expected)
    assert "conv" in targets_in(compiled)


def test_a_closed_call_is_entered():
    program = jax.make_jaxpr(layer)(X, W)

    def function(x, w):
        return closed_call_p.bind(x, w, **closed_call_p.get_bind_params({"call_jaxpr": program}))

    assert check(function, X, W) == ["conv+relu"]


def solve(x, w):
    return lax.custom_linear_solve(lambda x: conv(x, w), x, lambda operator, b: operator(b))


def custom_vmap(x, w):
    function = jax.custom_batching.custom_vmap(layer)
    function.def_vmap(lambda _, __, x, w: (x, True))
    return function(x, w)


@pytest.mark.parametrize(
    ("function", "op"), [(solve, "custom_linear_solve"), (custom_vmap, "custom_vmap_call")]
)
def test_a_program_that_is_not_entered_is_reported(function, op):
    def nested(x, w):
        return lax.scan(lambda x, _: (function(x, w), None), x, length=2)[0]

    for caller in (function, nested):
        (row,) = explain(caller, X, W)
        assert (row.op, row.kernel, row.output.shape) == (op, None, X.shape)
        assert "does not enter" in row.reason


def test_so_is_that_of_an_unknown_primitive_with_no_result():
    program = jax.make_jaxpr(lambda x: jax.debug.print("{}", layer(x, W)))(X)
    primitive = Primitive("unheard_of")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], program.effects))
    report = explain(lambda x: primitive.bind(x, stages=(("first", program),)), X)
    assert [(row.op, row.output) for row in report] == [("unheard_of", None)]
    assert "does not enter" in str(report)


def test_a_scatter_is_not_reported():
    assert not explain(lambda x: x.at[np.array([0, 0])].add(1), X)
