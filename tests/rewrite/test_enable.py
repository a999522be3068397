"""What `enable(fuse=False)` switches, what it leaves alone, and how it fails."""

import threading
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from jax_mkl.core import compat
from tests.rewrite import comparing
from tests.support import custom_calls, run_python, targets_in

RANDOM = np.random.default_rng(0)
# Small whole numbers: every sum is exact in any order, and maxima often tie.
X = RANDOM.integers(-3, 4, (8, 12, 12, 16)).astype("float32")
W = RANDOM.integers(-1, 2, (3, 3, 16, 16)).astype("float32")


enabled = partial(comparing.enabled, fuse=False)


def conv(x, w, strides=(1, 1), **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=numbers, **options)


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def model(x, w):
    return lax.reduce_window(max_pool(conv(x, w)), 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def step(x, w, model=model):
    y, pull_back = jax.vjp(model, x, w)
    return y, *pull_back(y % 3)


STEP_CALLS = [
    *["avg_pool", "avg_pool", "conv", "conv_filter_grad", "conv_input_grad"],
    *["max_pool", "max_pool_backward"],
]


def lowered(function, *args):
    return jax.jit(function).lower(*args).as_text()


def assert_same(actual, expected):
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), actual, expected)


@pytest.fixture(scope="module")
def stock_step():
    return jax.jit(step)(X, W)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit inside grad"])
def test_a_step_makes_each_call_once(stock_step, wrap):
    with enabled():
        compiled = jax.jit(partial(step, model=wrap(model))).lower(X, W).compile()
    assert sorted(targets_in(compiled)) == STEP_CALLS
    for leftover in ("convolution(", "reduce-window(", "reverse(", "transpose(%", "jax_mkl_diff"):
        assert leftover not in compiled.as_text()
    assert_same(compiled(X, W), stock_step)


def test_only_a_differentiated_pool_makes_a_workspace():
    with enabled():
        assert "jax_mkl_max_pool" in lowered(max_pool, X)
        assert "ui8" not in lowered(max_pool, X)
        mapped = jax.vmap(jax.value_and_grad(lambda x: max_pool(x[None]).sum()))
        assert custom_calls(mapped, X) == ["max_pool", "max_pool_backward"]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jitted"])
def test_switching_reaches_what_has_already_run_and_is_idempotent(wrap):
    function = wrap(partial(conv, w=W))
    expected = function(X)

    def runs_our_kernel():
        def lookups():
            cache = jax_mkl.info()["plan_cache"]
            return cache["hits"] + cache["misses"]

        before = lookups()
        assert_same(function(X), expected)
        return lookups() > before

    with enabled():
        jax_mkl.enable(fuse=False)
        assert runs_our_kernel()
        jax_mkl.disable()
        assert not runs_our_kernel()
    assert not runs_our_kernel()


def test_racing_switches_leave_jax_as_it_was():
    def state():
        tables = [*compat.lowering_tables()[:2], jax.interpreters.ad.primitive_jvps]
        return [dict(table) for table in (*tables, vars(lax.conv_general_dilated_p))]

    def toggle():
        for _ in range(3):
            with enabled():
                pass

    before = state()
    threads = [threading.Thread(target=toggle) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert state() == before


def window_sum(x):
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, (1, 2, 2, 1))


def spread_max(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), base_dilation=(1, 2, 2, 1))


DECLINED = {
    "tiny": lambda: step(X[:1, :2, :2, :1], W[..., :1, :1]),
    "empty": lambda: step(X[:0], W),
    "integers": lambda: window_sum(conv(X.astype("int8"), W.astype("int8"))),
    "complex": lambda: window_sum(X.astype("complex64")),
    "strides and input dilation": lambda: lax.conv_general_dilated(
        X, X, (2, 2), [(0, 0)] * 2, lhs_dilation=(2, 2)
    ),
    "moving sum": lambda: lax.reduce_window(X.ravel(), 0.0, lax.add, (5,)),
    "global average and gradient": lambda: jax.value_and_grad(
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 12, 12, 1)).sum()
    )(X),
    "input dilation": lambda: spread_max(X),
    "four axes": lambda: jax.grad(
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 2, 2, 2)).sum()
    )(X),
    "cumulative": lambda: [f(X, axis=1) for f in (lax.cumsum, lax.cummax, lax.cummin)],
    "cumulative gradient": lambda: jax.grad(lambda x: jnp.cumsum(x).sum())(X),
}


def test_what_is_declined_lowers_as_before():
    before = {name: lowered(function) for name, function in DECLINED.items()}
    with enabled():
        assert {name: lowered(function) for name, function in DECLINED.items()} == before
        with jax_mkl.backend("onednn"):
            for name in ("integers", "cumulative", "input dilation"):
                assert lowered(DECLINED[name]) == before[name]


@pytest.mark.parametrize("platforms", [("tpu",), ("cuda",), ("cpu", "cuda", "tpu")], ids=str)
def test_other_platforms_lower_as_before(platforms):
    def text():
        return jax.jit(step).trace(X, W).lower(lowering_platforms=platforms).as_text()

    before = text()
    with enabled():
        assert text() == before


def test_our_fallbacks_are_not_taken_back():
    def ours(x, w):
        with jax_mkl.backend("xla"):
            return jax_mkl.avg_pool(jax_mkl.max_pool(jax_mkl.conv(x, w, padding="SAME"), 2), 2)

    before = lowered(ours, X, W)
    with enabled():
        assert lowered(ours, X, W) == before
        assert "custom_call" not in lowered(partial(step, model=ours), X, W)
        # The same convolution, once as a fallback and once as the user's.
        assert lowered(lambda x, w: (ours(x, w), conv(x, w)), X, W).count("@jax_mkl_conv") == 1


def test_the_backend_is_the_one_where_the_op_was_traced():
    def on_xla(x, w):
        with jax_mkl.backend("xla"):
            return model(x, w)

    def scanned(x, w):
        return lax.map(partial(jax.checkpoint(on_xla), w=w), x[None])

    before = lowered(model, X, W)
    with enabled():
        with jax_mkl.backend("xla"):
            traced = jax.jit(model).trace(X, W)
        assert traced.lower().as_text() == before
        for inner in (on_xla, jax.jit(on_xla), scanned):
            assert "custom_call" not in lowered(partial(step, model=inner), X, W)
        both = lowered(lambda x, w: (on_xla(x, w), model(x, w)), X, W)
        assert both.count("@jax_mkl_conv") == both.count("stablehlo.convolution") == 1
        traced = jax.jit(model).trace(X, W)
        with jax_mkl.backend("xla"):
            assert "jax_mkl_conv" in traced.lower().as_text()


def test_a_users_own_metadata_is_kept():
    from jax.experimental.xla_metadata import set_xla_metadata

    def tagged(x):
        with set_xla_metadata(tag="mine"), jax_mkl.backend("xla"):
            return max_pool(x)

    before = lowered(tagged, X)
    with enabled():
        assert lowered(tagged, X) == before
    assert 'tag = "mine"' in before


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch(stock_step, mode):
    kind = AxisType.Auto if mode == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
    x, w = jax.device_put((X, W), (NamedSharding(mesh, P("batch")), NamedSharding(mesh, P())))
    function = model
    if mode == "shard_map":
        function = jax.shard_map(model, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    with enabled(), jax.set_mesh(mesh):
        compiled = jax.jit(partial(step, model=function)).lower(x, w).compile()
    assert sorted(targets_in(compiled)) == STEP_CALLS
    assert "all-gather" not in compiled.as_text()
    assert_same(compiled(x, w), stock_step)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_channels(kind):
    mesh = jax.make_mesh((4,), ("channels",), axis_types=(kind,))
    x = jax.device_put(X, NamedSharding(mesh, P(None, None, None, "channels")))
    gradient = jax.grad(lambda x: (max_pool(x) ** 2).sum())
    expected = jax.jit(gradient)(X)
    with enabled(), jax.set_mesh(mesh):
        assert_same(jax.jit(gradient)(x), expected)


def test_symbolic_shapes(stock_step):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"jax_mkl_{t}") for t in STEP_CALLS]

    def exported(function, shape):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
        return jax.export.export(jax.jit(function), disabled_checks=allowed)(x, W)

    with enabled():
        any_batch = exported(step, "n, 12, 12, 16")
        any_size = exported(model, "8, 4 * h, 4 * h, 16")
    assert all(f"@jax_mkl_{target}(" in any_batch.mlir_module() for target in STEP_CALLS)
    assert_same(any_batch.call(X, W), stock_step)
    assert "@jax_mkl" not in any_size.mlir_module()
    assert_same(any_size.call(X, W), stock_step[0])


def test_signal_processing_gives_its_results():
    line, image = X.ravel()[:3000], X.reshape(128, -1)
    taps, patch = W.ravel()[:31], W.reshape(48, 48)[:5, :4]

    def compute():
        return [
            jnp.cumsum(image, 1),
            *(jnp.convolve(line, taps, mode) for mode in ("full", "same")),
            jnp.correlate(line, taps),
            jax.scipy.signal.convolve2d(image, patch, "same"),
            jax.scipy.signal.correlate(X[0], W[0, :, :3], "valid", method="direct"),
        ]

    expected = jax.jit(compute)()
    assert_same(expected[1], np.convolve(line, taps))
    with enabled():
        assert_same(jax.jit(compute)(), expected)
        with jax_mkl.backend("onednn"):
            assert_same(jax.jit(compute)(), expected)


@pytest.mark.parametrize(
    "moved",
    [
        "jax._src.interpreters.mlir._platform_specific_lowerings",
        "jax._src.interpreters.mlir.ShapePolyLoweringState",
        "jax.experimental.xla_metadata.set_xla_metadata",
        "jax.interpreters.ad.primitive_jvps",
    ],
)
def test_a_moved_hook_is_reported_and_changes_nothing(monkeypatch, moved):
    with monkeypatch.context() as patch:
        patch.delattr(moved)
        with pytest.raises(RuntimeError, match=f"enable: JAX .* moved .*{moved.split('.')[-1]}"):
            jax_mkl.enable(fuse=False)
        jax_mkl.disable()
    assert "custom_call" not in lowered(partial(step), X, W)


def test_the_ops_work_without_what_only_accelerate_needs():
    script = """
import sys, jax, jax.extend, numpy as np
del jax._src.api_util.debug_info, jax._src.util.weakref_lru_cache
del jax.extend.core.get_opaque_trace_state
for name in "lax.lax", "linear_util", "named_sharding":
    sys.modules[f"jax._src.{name}"] = None
import jax_mkl
print(jax.eval_shape(lambda x: jax_mkl.max_pool(x, 2), np.ones((1, 4, 4, 1), "float32")).shape)
for use in jax_mkl.accelerate(abs), lambda _: jax_mkl.enable(fuse=False):
    try:
        use(1)
    except RuntimeError as error:
        print(error)
"""
    shape, *errors = run_python("-c", script).splitlines()
    assert shape == "(1, 3, 3, 1)"
    assert ["has moved jax." in error for error in errors] == [True, True]


def test_a_fresh_process():
    """The package works without a hook, and `enable` neither starts JAX nor ignores the default."""
    script = """
import sys, jax, numpy as np
sys.modules["jax.experimental.xla_metadata"] = None
import jax_mkl
try:
    jax_mkl.enable(fuse=False)
except RuntimeError as error:
    print("refused")
del sys.modules["jax.experimental.xla_metadata"]
jax_mkl.enable(fuse=False)
jax.config.update("jax_num_cpu_devices", 2)
x = np.ones((8, 16, 16, 16), "float32")
pool = jax.jit(lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3, 3, 1)))
print("jax_mkl" in pool.lower(x).as_text())
with jax_mkl.backend("auto"):
    print("jax_mkl" in pool.lower(x).as_text())
    jax_mkl.disable()
    sys.modules["jax.experimental.xla_metadata"] = None
    print(jax_mkl.max_pool(x, 2).max())
"""
    printed = run_python("-c", script, JAX_MKL_BACKEND="xla")
    assert printed.split() == ["refused", "False", "True", "1.0"]
