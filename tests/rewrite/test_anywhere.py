"""`enable()`, `accelerate(step)` and `accelerate(loss)` give one program the same kernels."""

import re
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vjp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl import accelerate
from tests.rewrite.comparing import (
    FLAGS,
    QUICKLY,
    assert_close,
    conv,
    enabled,
    kernels_in,
    normal,
    only,
)

pytestmark = pytest.mark.usefixtures("native")

X, W = normal(4, 4, 4, 3), normal(3, 3, 3, 3)


def block(x, w):
    y = conv(x, w)
    y = (y - y.mean((0, 1, 2))) * lax.rsqrt(y.var((0, 1, 2)) + 1e-5)
    return jax.nn.relu(y * w[0, 0, 0] + w[0, 0, 1])


def loss_of(model):
    return lambda w, x: jnp.sin(model(x, w)).mean()


LOSS = loss_of(block)


def same(function):
    return function


def three_ways(step_of, *args, runs=True):
    """`step_of(wrap)` wraps its loss. Gives the kernels, which must be the same in each way."""

    def lowered(function):
        return jax.jit(lambda *args: function(*args)).lower(*args)

    stock = lowered(step_of(same))
    ways = [lowered(step_of(accelerate)), lowered(accelerate(step_of(same)))]
    with enabled():
        ways += [lowered(step_of(same)), lowered(accelerate(step_of(accelerate)))]
    kernels = list(map(kernels_in, ways))
    assert not kernels_in(stock)
    assert kernels == kernels[:1] * len(ways)
    if runs:
        assert_close(ways[2].compile(QUICKLY)(*args), stock.compile(QUICKLY)(*args))
    return {name for name, _ in kernels[0]}


def has_a_norm(kernels):
    return any(name.startswith("norm") for name in kernels)


DERIVATIVES = {
    "none": same,
    "grad": jax.grad,
    "value_and_grad": partial(jax.value_and_grad, argnums=(0, 1)),
    "vjp, imported early": lambda f: lambda *a: vjp(f, *a)[1](1.0),
    "linearize": lambda f: lambda *a: jax.linearize(f, *a)[1](*a),
    "jvp": lambda f: lambda *a: jax.jvp(f, a, a),
    "transposed jvp": lambda f: (
        lambda *a: jax.linear_transpose(lambda *t: jax.jvp(f, a, t)[1], *a)(1.0)
    ),
    "jacrev": jax.jacrev,
    "jacfwd": jax.jacfwd,
    "hessian": lambda f: lambda w, x: jax.hessian(lambda s: f(w + s[0] + s[1] * w, x))(w[0, 0, 0]),
    "grad of grad": lambda f: jax.grad(lambda *a: jnp.square(jax.grad(f)(*a)).sum()),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "grad in vmap": lambda f: lambda w, x: jax.vmap(jax.grad(f), (None, 0))(w, jnp.stack([x, -x])),
    "grad in scan": lambda f: (
        lambda w, x: lax.scan(lambda w, _: (w - jax.grad(f)(w, x), None), w, length=2)
    ),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_each_derivative(name):
    kernels = three_ways(lambda wrap: DERIVATIVES[name](wrap(LOSS)), W, X)
    assert has_a_norm(kernels)


def recomputed(function):
    """A checkpoint made by hand, whose backward rule itself differentiates."""
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *a: (function(*a), a), lambda a, g: jax.vjp(function, *a)[1](g))
    return wrapped


INSIDE = {
    "scan": lambda x, w: lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
    "checkpoint": lambda x, w: jax.checkpoint(block)(x, w),
    "vmap": lambda x, w: jax.vmap(block, (0, None))(jnp.stack([x, -x]), w),
    "custom_vjp": lambda x, w: recomputed(block)(x, w),
}


@pytest.mark.parametrize("flags", [[], FLAGS], ids=["old forms", "new forms"])
@pytest.mark.parametrize("derivative", [same, jax.grad], ids=["forward", "grad"])
@pytest.mark.parametrize("name", INSIDE)
def test_layers_inside_other_programs(name, derivative, flags):
    with only(flags):
        kernels = three_ways(lambda wrap: derivative(wrap(loss_of(INSIDE[name]))), W, X)
    assert has_a_norm(kernels)


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_sharded_programs(mode):
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(kind,))
    args = jax.device_put((W, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("batch"))))

    def step_of(wrap, derivative):
        if mode != "shard_map":
            return derivative(wrap(LOSS))
        step = derivative(wrap(lambda w, x: lax.pmean(LOSS(w, x), "batch")))
        return jax.shard_map(step, in_specs=(P(), P("batch")), out_specs=P())

    with jax.set_mesh(mesh):
        for derivative in (same, jax.grad):
            assert has_a_norm(three_ways(partial(step_of, derivative=derivative), *args))


def test_a_gradient_that_is_left_unsummed_stays_with_xla():
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Explicit,))
    shardings = NamedSharding(mesh, P(reduced={"batch"})), NamedSharding(mesh, P("batch"))
    w, x = jax.device_put((normal(256, 256), normal(512, 256)), shardings)

    def step(w, x):
        gradient = jax.grad(lambda w: jnp.sum((x @ w) ** 2))(w)
        return jax.sharding.reshard(gradient, P())

    with jax.set_mesh(mesh):
        before = jax.jit(step).lower(w, x).as_text()
        with enabled():
            assert jax.jit(step).lower(w, x).as_text() == before
            assert kernels_in(jax.jit(step).lower(jax.sharding.reshard(w, P()), x))


def test_pmap():
    def step(wrap):
        return jax.pmap(jax.grad(wrap(LOSS)), in_axes=(None, 0))

    args = W, np.stack([X, -X])
    expected, kernels = step(same)(*args), kernels_in(step(accelerate).lower(*args))
    with enabled():
        assert kernels_in(step(same).lower(*args)) == kernels != []
        assert_close(step(same)(*args), expected)


def test_an_eager_gradient_of_a_function_that_was_jitted_before(lowered_calls):
    jitted = jax.jit(LOSS)
    expected = jax.grad(jitted)(W, X)
    with enabled():
        assert_close(jax.grad(jitted)(W, X), expected)
        assert any(name.startswith("norm_grad") for name in lowered_calls)
        lowered_calls.clear()
        jax.grad(jitted)(W, X)
    assert not lowered_calls


def looped(x, w):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, block(s[1], w)), (0, x))[1]


EAGER = {
    "scan": jax.grad(loss_of(INSIDE["scan"])),
    "cond": jax.grad(loss_of(lambda x, w: lax.cond(True, lambda: block(X, w), lambda: x))),
    "while": lambda *a: jax.jvp(loss_of(looped), a, a),
}


@pytest.mark.parametrize("name", EAGER)
def test_an_eager_derivative_of_control_flow(name, lowered_calls):
    expected = EAGER[name](W, X)
    with enabled():
        assert_close(EAGER[name](W, X), expected)
    assert has_a_norm(lowered_calls)


def test_an_eager_gradient_may_branch_on_values(lowered_calls):
    def loss(w):
        y = conv(X, w)
        return y.sum() if y.max() > 0 else float(y.min())

    expected = jax.grad(loss)(W)
    with enabled():
        assert_close(jax.grad(loss)(W), expected)
    assert {"conv", "conv_filter_grad"} <= set(lowered_calls)


@pytest.mark.parametrize("wrap", [jax.jit, same], ids=["jitted", "eager"])
def test_the_gradient_of_what_was_left_is_left(lowered_calls, wrap):
    """No product in this function is a dense layer, but one in its gradient looks like one."""
    image, weights = jnp.ones((8, 32, 32, 64)), jnp.ones((32, 64))

    @jax.jit
    def resized(image):
        return jnp.square(jnp.einsum("nhwc,hp,wq->npqc", image, weights, weights)).sum()

    gradient = jax.make_jaxpr(jax.grad(resized))(image)
    with enabled():
        jax.jit(partial(jax.core.eval_jaxpr, gradient.jaxpr, gradient.consts)).lower(image)
        assert lowered_calls
        lowered_calls.clear()
        wrap(jax.grad(resized))(image)
    assert not lowered_calls


def test_the_formulas_of_our_ops_are_not_taken_back():
    def ours(w, x):
        with jax_mkl.backend("xla"):
            return jax_mkl.max_pool(jax_mkl.batch_norm(jax_mkl.conv(x, w))[0], 2).sum()

    before = jax.jit(jax.grad(ours)).lower(W, X).as_text()
    with enabled():
        assert jax.jit(jax.grad(ours)).lower(W, X).as_text() == before


def test_a_linear_solve_is_entered_last():
    def solve(x, w):
        return lax.custom_linear_solve(partial(conv, w=w), x, lambda operator, b: operator(b))

    expected = jax.jit(solve)(X, W)
    with enabled():
        lowered = jax.jit(solve).lower(X, W)
    assert [name for name, _ in kernels_in(lowered)] == ["conv"]
    assert_close(lowered.compile()(X, W), expected)


@pytest.mark.parametrize("derivative", [same, jax.grad], ids=["forward", "grad"])
def test_the_backend_is_the_one_where_each_op_was_traced(derivative):
    def on_xla(x, w):
        with jax_mkl.backend("xla"):
            return block(x, w)

    def kernels_of(model):
        return three_ways(lambda wrap: derivative(wrap(loss_of(model))), W, X, runs=False)

    assert not kernels_of(on_xla)
    assert not kernels_of(jax.checkpoint(jax.jit(on_xla)))
    mixed = kernels_of(lambda x, w: conv(on_xla(x, w), w))
    assert mixed
    assert not has_a_norm(mixed)
    with enabled():
        traced = jax.jit(derivative(LOSS)).trace(W, X)
        with jax_mkl.backend("xla"):
            assert kernels_in(traced.lower())
            traced = jax.jit(derivative(LOSS)).trace(W, X)
        assert not kernels_in(traced.lower())


def test_other_platforms_and_export():
    step = jax.jit(jax.value_and_grad(LOSS))
    expected = step(W, X)
    forward = jax.jit(LOSS).trace(W, X).lower(lowering_platforms=("tpu",)).as_text()
    with enabled():
        assert jax.jit(LOSS).trace(W, X).lower(lowering_platforms=("tpu",)).as_text() == forward
        for platform in ("tpu", "cuda"):
            assert not kernels_in(step.trace(W, X).lower(lowering_platforms=(platform,)))
        any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 4, 3"), X.dtype)
        exported = jax_mkl.export(step)(W, any_batch)
        with jax_mkl.backend("xla"):
            plain = jax.export.export(step, platforms=("cpu", "tpu"))(W, X)
    assert "@jax_mkl_conv" in exported.mlir_module()
    assert_close(exported.call(W, X), expected)
    assert_close(plain.call(W, X), expected)


def test_a_jitted_step_has_a_trace_of_its_own_under_accelerate():
    step = jax.jit(jax.grad(LOSS))
    expected = kernels_in(jax.jit(jax.grad(accelerate(LOSS))).lower(W, X))
    assert not kernels_in(step.lower(W, X))
    assert kernels_in(jax.jit(accelerate(step)).lower(W, X)) == expected
    assert not kernels_in(jax.jit(lambda *args: step(*args)).lower(W, X))


def test_accelerate_leaves_other_threads_alone():
    elsewhere = []

    def step(w, x):
        thread = threading.Thread(
            target=lambda: elsewhere.append(jax.jit(jax.grad(LOSS)).lower(W, X))
        )
        thread.start()
        thread.join()
        return jax.grad(LOSS)(w, x)

    assert kernels_in(jax.jit(accelerate(step)).lower(W, X))
    assert not kernels_in(*elsewhere)


def test_the_last_options_hold():
    x, w = jnp.ones((4, 16, 16, 32)), jnp.ones((3, 3, 32, 32))
    forward, step = jax.jit(LOSS), jax.jit(jax.grad(LOSS))

    def found(function):
        text = function.lower(w, x).as_text()
        return "@jax_mkl_norm" in text, bool(re.search(r"method = dense<[34]>", text))

    with enabled():
        for fuse, winograd in [(True, True), (False, True), (False, False), (True, False)]:
            jax_mkl.enable(fuse=fuse, winograd=winograd)
            assert found(forward) == found(step) == (fuse, winograd)
    with pytest.raises(TypeError, match="enable: fuse"):
        jax_mkl.enable(fuse="no")
