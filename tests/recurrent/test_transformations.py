"""Each transformation of our layers gives what it gives for stock JAX's."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.ops.recurrent.projected import recur
from jax_mkl.ops.recurrent.recurrence import Cell
from tests.recurrent.support import (
    GATES,
    HIDDEN,
    STEPS,
    assert_close,
    examples,
    gradients,
    loss,
    ours,
    sample,
    stock,
    weights,
)
from tests.support import targets_in

pytestmark = pytest.mark.usefixtures("native")

BOTH = ["recurrence", "recurrence_backward"]
# Tests that use it with a batch of 8 share its compilation.
stock_gradients = jax.jit(gradients(stock))


def recurrences(compiled):
    return [target for target in targets_in(compiled) if target.startswith("recurrence")]


def compare(transform, *arguments):
    """Gives our compiled program."""
    compiled = jax.jit(transform(ours)).lower(*arguments).compile()
    assert_close(compiled(*arguments), jax.jit(transform(stock))(*jax.device_get(arguments)))
    return compiled


def written(compiled):
    """How many arrays each forward call writes."""
    calls = re.findall(r'= \((.*?)\) custom-call.*"jax_mkl_recurrence"', compiled.as_text())
    return [call.count("f32[") for call in calls]


def test_only_a_gradient_needs_the_workspace():
    arguments = weights("gru"), *examples(8)
    for function in ours, lambda *arguments: gradients(ours)(*arguments)[0]:
        assert written(jax.jit(function).lower(*arguments).compile()) == [2]
    compiled = jax.jit(gradients(jax.checkpoint(ours))).lower(*arguments).compile()
    assert sorted(written(compiled)) == [2, 5]
    assert_close(compiled(*arguments), stock_gradients(*arguments))


@pytest.mark.parametrize(
    ("axes", "w"),
    [((None, 0, 0, 0), weights("lstm")), ((0, None, None, None), weights("gru", 2))],
    ids=["per-example gradients", "mapped weights"],
)
def test_vmap_is_one_call(axes, w):
    compiled = compare(lambda layer: jax.vmap(gradients(layer), axes), w, *examples(3))
    assert recurrences(compiled) == BOTH
    assert " while(" not in compiled.as_text()


def test_a_batch_mapped_around_a_mapped_bias():
    def transform(layer):
        over_biases = jax.vmap(layer, ([None, None, 0], None, None, None))
        return gradients(jax.vmap(over_biases, (None, 1, 1, 1)))

    w = [*weights("lstm")[:2], weights("lstm", 2)[2]]
    assert recurrences(compare(transform, w, *examples(3, 4))) == BOTH


def along_cosines(function):
    def derivative(*arguments):
        *primals, lengths = arguments
        return jax.jvp(lambda *p: function(*p, lengths), primals, jax.tree.map(jnp.cos, primals))

    return derivative


@pytest.mark.parametrize("op", GATES)
def test_forward_mode(op):
    compare(along_cosines, weights(op), *examples(3))


def test_the_gradient_of_the_hidden_bias_alone():
    *w, bias = weights("gru")
    gradient = jax.jit(jax.grad(lambda bias: loss(ours)([*w, bias], *examples(8))))(bias)
    assert_close(gradient, stock_gradients([*w, bias], *examples(8))[1][0][-1])


def test_a_hessian_times_a_vector():
    def transform(layer):
        return lambda w, *rest: jax.jvp(lambda w: jax.grad(loss(layer))(w, *rest), [w], [w])[1]

    compare(transform, weights("lstm"), *examples(3))


def test_the_gradient_of_a_gradient_penalty():
    def transform(layer):
        return jax.grad(lambda *arguments: (jax.grad(loss(layer), 1)(*arguments) ** 2).sum())

    compare(transform, weights("gru"), *examples(2))


def test_a_state_carried_through_a_scan():
    def transform(layer):
        def chunks(w, x, h, lengths):
            return jax.lax.scan(lambda h, x: layer(w, x, h, lengths)[1::-1], h, jnp.stack([x, -x]))

        return gradients(chunks)

    assert sorted(recurrences(compare(transform, weights("gru"), *examples(2)))) == BOTH


def test_the_workspace_survives_its_use_outside_jit():
    w, (x, h, lengths) = weights("lstm"), examples(2)
    y, pullback = jax.vjp(lambda x: ours(w, x, h, lengths)[0], x)
    expected = jax.jit(jax.grad(lambda x: (y * stock(w, x, h, lengths)[0]).sum()))(x)
    assert_close([pullback(y), pullback(y)], [expected] * 2)


def test_export_with_a_symbolic_batch_and_length():
    w, (x, h, lengths) = weights("lstm"), examples(8)
    specs = jax.export.symbolic_args_specs((w, x, h, lengths), (None, "b, t, _", "b, _", "b"))
    program = jax_mkl.export(gradients(ours))(*specs)
    assert "jax_mkl_recurrence_backward" in program.mlir_module()
    assert_close(program.call(w, x, h, lengths), stock_gradients(w, x, h, lengths))


def mesh_of(kind):
    return jax.make_mesh((4,), ("batch",), (kind,))


def assert_stays_split(compiled):
    assert recurrences(compiled) == BOTH
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize(("op", "kind"), [("lstm", AxisType.Auto), ("gru", AxisType.Explicit)])
def test_a_split_batch_stays_split(op, kind):
    split = NamedSharding(mesh_of(kind), P("batch"))
    arguments = weights(op), *jax.device_put(examples(8), split)
    compiled = jax.jit(gradients(ours)).lower(*arguments).compile()
    assert_close(compiled(*arguments), stock_gradients(weights(op), *examples(8)))
    assert_stays_split(compiled)
    assert compiled.output_shardings[1][1].is_equivalent_to(split, 3)


def test_per_example_gradients_of_a_split_batch_with_weights_on_no_mesh():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        per_example = jax.jit(jax.vmap(gradients(ours), (None, 0, 0, 0)))
        split = jax.device_put(examples(4), P("batch"))
        assert_stays_split(per_example.lower(weights("gru"), *split).compile())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_split_batch_stays_split_in_time_major_order(kind):
    def total(w, x, h):
        return jnp.sin(recur(Cell.GRU, x, w, None, [h], time_major=True).y).sum()

    arrays = weights("gru")[1], sample(STEPS, 8, 3 * HIDDEN), sample(8, HIDDEN)
    specs = [NamedSharding(mesh_of(kind), spec) for spec in (P(), P(None, "batch"), P("batch"))]
    placed, function = jax.device_put(list(arrays), specs), jax.jit(jax.grad(total, (0, 1, 2)))
    compiled = function.lower(*placed).compile()
    assert_stays_split(compiled)
    assert_close(compiled(*placed), function(*arrays))


def test_shard_map_sums_the_weights_gradients():
    specs = {"in_specs": (P(), *[P("batch")] * 3), "out_specs": P("batch")}
    mapped = jax.shard_map(ours, mesh=mesh_of(AxisType.Auto), **specs)
    arguments = weights("lstm"), *examples(8)
    compiled = jax.jit(gradients(mapped)).lower(*arguments).compile()
    assert_stays_split(compiled)
    assert_close(compiled(*arguments), stock_gradients(*arguments))
