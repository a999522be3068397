"""`explain(...).profile()`. No test here depends on how fast anything is."""

import re
import time
import xml.etree.ElementTree as ET
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_mkl import accelerate, explain
from jax_mkl.rewrite.report.timeline import Event, share_out
from tests.libraries import library
from tests.rewrite.comparing import assert_close, conv, normal
from tests.support import custom_calls, run_python

nnx = library("flax.nnx")

pytestmark = pytest.mark.usefixtures("native", "quick_compiles")

X, W, HEAD = normal(4, 16, 16, 16), normal(3, 3, 16, 16) / 12, normal(16, 64)


def loss(w, head, x):
    with jax.named_scope("<stem>"):
        x = jax.nn.relu(jax.nn.standardize(conv(x, w), (0, 1, 2)))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jnp.tanh(x.reshape(-1, 16) @ head).sum()


def calls_of(profile):
    return {row.where: row.calls for row in profile if row.kernel}


def assert_adds_up(profile):
    assert min(row.seconds for row in profile) >= 0
    assert sum(row.seconds for row in profile) == pytest.approx(profile.seconds)
    assert sum(row.share for row in profile) == pytest.approx(1)
    assert [row.seconds for row in profile] == sorted((r.seconds for r in profile), reverse=True)


def test_a_training_step():
    step = jax.grad(accelerate(loss), (0, 1, 2))
    report = explain(step, W, HEAD, X)
    profile = report.profile(3)
    ours = [row for row in profile if row.kernel]
    assert Counter(row.cells() for row in ours) == Counter(r.cells() for r in report if r.kernel)
    assert sum(row.calls for row in ours) == len(custom_calls(step, W, HEAD, X))
    assert all(row.seconds > 0 for row in profile)
    assert [row.kind for row in profile if row.op == "dense"] == ["XLA"] * 3
    assert_adds_up(profile)

    kinds = profile.by_kind()
    assert {row.op for row in kinds} == {
        *("conv", "conv_input_grad", "conv_filter_grad", "norm", "pool", "XLA", "overhead")
    }
    assert_adds_up(kinds)
    (rest,) = (row for row in profile if row.op == "XLA")
    assert sum(row.seconds for row in profile.xla_steps()) == pytest.approx(rest.seconds)
    assert "jax_mkl_op" not in f"{profile}{profile.xla_steps()}"

    assert len(str(profile).splitlines()) == len(profile) + 2
    page = ET.fromstring(f"<div>{profile._repr_html_()}</div>")
    assert len(page.findall("table/tr")) == len(profile) + 1
    widths = [float(bar.get("width")) for bar in page.findall(".//{*}rect")]
    assert_close(np.divide(widths, widths[0]), np.array([k.share / kinds[0].share for k in kinds]))


def test_the_statistics_of_each_part_of_a_concatenation_have_their_own_time():
    def function(w, x):
        parts = conv(x, w), jnp.sin(x), jnp.cos(x)
        return jnp.sin(jax.nn.standardize(jnp.concatenate(parts, -1), (0, 1, 2))).sum()

    calls = [row.calls for row in explain(jax.grad(function), W, X).profile(1) if "mom" in row.op]
    assert len(calls) > 1
    assert set(calls) == {1}


def transposing(w, head, x):
    return jnp.cos(jnp.sin(x.T) * 2).T


@pytest.mark.parametrize("step", [loss, jax.grad(loss), transposing])
def test_it_is_the_program_that_accelerate_compiles(monkeypatch, step):
    def instructions(text):
        return Counter(re.findall(r" = (\w+\[[\d,]*\])\S* ([a-z][\w-]*)\(", text))

    arguments = jax.device_put((W, HEAD, X))
    expected = instructions(jax.jit(accelerate(step)).lower(*arguments).compile().as_text())
    texts, as_text = [], jax.stages.Compiled.as_text
    monkeypatch.setattr(
        jax.stages.Compiled, "as_text", lambda self: texts.append(as_text(self)) or texts[-1]
    )
    explain(step, *arguments).profile(1)
    assert [instructions(text) for text in texts] == [expected]


def test_time_goes_to_the_step_that_takes_it():
    def slow(x):
        time.sleep(0.03)
        return x

    def function(x):
        with jax.named_scope("asleep"):
            x = jax.pure_callback(slow, jax.typeof(x), x)
        return conv(x, W)

    profile = explain(function, X).profile(1)
    assert sum(row.seconds for row in profile.xla_steps() if "asleep" in row.where) >= 0.03
    assert_adds_up(profile)


def test_loops_and_branches():
    def scoped(name):
        return jax.named_scope(name)(lambda x: conv(x, W))

    def function(x, flag):
        x = lax.scan(lambda x, _: (scoped("loop")(x), None), x, length=7)[0]
        return lax.cond(flag, scoped("taken"), scoped("not taken"), x)

    profile = explain(function, X, jnp.array(True)).profile(2)
    assert calls_of(profile) == {"loop": 7, "taken": 1, "not taken": 0}
    assert_adds_up(profile)


def test_a_kernel_that_explain_does_not_list_has_a_row_all_the_same():
    hidden = jax.custom_batching.sequential_vmap(accelerate(lambda x: conv(x, W)))
    profile = explain(hidden, X).profile(1)
    assert [(row.kind, row.calls) for row in profile if row.kernel] == [("conv", 1)]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("is_made_up", [False, True])
def test_several_devices(kind, is_made_up):
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
    sharding = NamedSharding(mesh, P("batch"))
    x = jax.device_put(X, sharding)
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding) if is_made_up else x
    with jax.set_mesh(mesh):
        report = explain(lambda x, w: conv(x, w).sum(), x, W)
    profile = report.profile(1)
    assert calls_of(profile) == {"": 4}
    assert_adds_up(profile)


@pytest.mark.parametrize("function", [jnp.sin, lambda x: x, lambda x: None])
def test_a_program_with_no_op_of_ours(function):
    profile = explain(function, X).profile(1)
    assert {row.op for row in profile} == {"XLA", "overhead"}
    assert_adds_up(profile)


def test_arrays_are_made_up_and_given_ones_are_used():
    seen = []

    def function(made_up, given):
        key, *others = made_up
        jax.debug.callback(lambda *arrays: seen.append(arrays), jax.random.uniform(key), *others)
        jax.debug.callback(lambda array: seen.append(array), given)

    types = [((3, 3, 4, 8), jnp.bfloat16), ((), "float32"), ((0, 2), "float32"), ((2,), "int32")]
    made_up = [jax.eval_shape(jax.random.key, 0), *(jax.ShapeDtypeStruct(*t) for t in types)]
    explain(function, made_up, given=W).profile(1)
    _, *arrays = next(item for item in seen if isinstance(item, tuple))
    assert [(array.shape, array.dtype) for array in arrays] == types
    assert all((np.asarray(array, "float32") > 0).all() for array in arrays[:3])
    np.testing.assert_array_equal(next(item for item in seen if not isinstance(item, tuple)), W)


def test_state_and_arguments_are_left_as_they_were():
    norm, count, x = nnx.BatchNorm(16, rngs=nnx.Rngs(0)), jax.new_ref(0), jnp.asarray(X)

    def step(norm, x):
        count[...] += 1
        return norm(jax.jit(lambda x: x + 1, donate_argnums=0)(x))

    assert calls_of(explain(step, norm, x).profile(1)) == {"": 2}
    assert (count[...], norm.mean[...].any()) == (0, False)
    np.testing.assert_array_equal(x, X)
    norm(x)
    assert norm.mean[...].any()


def test_a_running_profiler_is_not_disturbed(tmp_path):
    report = explain(jnp.sin, X)
    with jax.profiler.trace(tmp_path), pytest.raises(RuntimeError, match="is already running"):
        report.profile()
    assert list(tmp_path.rglob("*.xplane.pb"))
    assert_adds_up(report.profile(1))


def test_the_persistent_cache_does_not_mix_up_two_profiles(tmp_path):
    """Both compile to the same code, but the unused product gives the convolution another mark."""
    script = """
import jax, jax.numpy as jnp, jax_mkl
def function(x, w, product):
    x, _ = jax.lax.scan(lambda x, _: (jnp.sin(x), x @ x if product else x), x, length=2)
    return jax.lax.conv(x, w, (1, 1), "SAME")
for product in (False, True):
    report = jax_mkl.explain(function, jnp.ones((4, 8, 32, 32)), jnp.ones((8, 8, 3, 3)), product)
    print([(row.op, row.calls, bool(row.inputs)) for row in report.profile(1) if row.kernel])
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert run_python("-c", script, **cache).splitlines() == ["[('conv', 1, True)]"] * 2


def test_bad_calls():
    report = explain(jnp.sin, x := jnp.asarray(X))
    with pytest.raises(TypeError, match=r"repeats must be an integer, got 1\.5"):
        report.profile(1.5)
    with pytest.raises(ValueError, match="repeats must be at least 1, got 0"):
        report.profile(0)
    x.delete()
    with pytest.raises(ValueError, match="donated or deleted"):
        report.profile()
    with pytest.raises(TypeError, match="while tracing"):
        jax.jit(lambda x: explain(jnp.sin, x).profile())(X)
    with pytest.raises(ValueError, match="every size must be a number"):
        explain(jnp.sin, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "float32")).profile()


def step(thread, name, start, end):
    return Event(thread, name, start, end, step=name)


def task(number, queuer, queued, worker, start, end):
    return [
        Event(queuer, "ThreadpoolListener::Record", queued, queued, task=number),
        Event(worker, "ThreadpoolListener::StartRegion", start, start, task=number),
        Event(worker, "ThreadpoolListener::StopRegion", end, end),
    ]


def nanoseconds(events, end):
    (run,) = share_out(events, [(0, end)])
    return pytest.approx({name: seconds * 1e9 for name, seconds in run.shares.items()})


def test_a_step_has_the_time_of_its_tasks_but_not_of_what_follows_them():
    events = [step(0, "first", 0, 10), *task(1, 0, 1, 1, 20, 100), step(1, "second", 50, 90)]
    assert nanoseconds(events, 100) == {"first": 10 + 30, "second": 40}


def test_a_loop_does_not_have_the_time_of_its_body():
    events = [step(0, "loop", 0, 100), step(0, "body", 10, 40), step(0, "body", 50, 80)]
    assert nanoseconds(events, 100) == {"loop": 40, "body": 60}


@given(st.lists(st.lists(st.sampled_from(["a", "b", None]), min_size=6, max_size=6), max_size=4))
def test_each_moment_is_divided_among_the_threads_at_work(threads):
    events = [
        step(thread, name, moment, moment + 1)
        for thread, names in enumerate(threads)
        for moment, name in enumerate(names)
        if name
    ]
    expected = Counter()
    for names in zip(*threads, strict=True):
        for name in filter(None, names):
            expected[name] += 1 / sum(map(bool, names))
    assert nanoseconds(events, 6) == dict(expected)


@pytest.mark.parametrize("arrival", [2, 12])
def test_a_thread_that_stays_on_is_not_counted_for_the_call_that_woke_it(arrival):
    events = [
        Event(0, "pool", 0, 10, step="pool"),
        Event(0, "ThreadpoolListener::Record", 1, 1, task=7),
        Event(1, "ThreadpoolListener::StartRegion", arrival, arrival, task=7),
        Event(0, "conv", 10, 100, step="conv"),
        Event(1, "ThreadpoolListener::StopRegion", 100, 100),
    ]
    (run,) = share_out(events, [(0, 100)], {"pool", "conv"})
    assert run.shares == pytest.approx({"pool": 10e-9, "conv": 90e-9})
