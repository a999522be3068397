"""Attention as people spell it, under `accelerate` and `enable`, against stock JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mkl
from tests.rewrite.comparing import (
    KNOWN_FLAGS,
    QUICKLY,
    assert_close,
    cases,
    check,
    check_transformed,
    enabled,
    kernels_in,
    normal,
    only,
    with_gradients,
)

# All sizes are alike, so that shapes alone cannot tell a wrong axis from the right one.
N = 4
Q, K, V, BIAS = (normal(N, N, N, N, seed=seed) for seed in range(4))
MASK = normal(N, 1, N, N, seed=4) > -0.3
MASK[1, 0, 2] = False  # A query that sees no key.
LENGTHS = np.array([4, 0, 1, 3], np.int32)
LOWEST = float(np.finfo(np.float32).min)
softmax, stock_attention = jax.nn.softmax, jax.nn.dot_product_attention


# Left to itself, the op would give arrays this small to XLA.
pytestmark = pytest.mark.usefixtures("native")


def scores(q, k):
    return q @ k.swapaxes(-1, -2)


def distances():
    return jnp.arange(N)[:, None] - jnp.arange(N)


def causal():
    return jnp.tril(jnp.ones((N, N), bool))


def attention(on_scores=lambda s, b: s, on_weights=lambda w, b: w, normalise=softmax):
    return lambda q, k, v, b: on_weights(normalise(on_scores(scores(q, k), b)), b) @ v


def masked(mask, fill=-1e9):
    return attention(lambda s, b: jnp.where(mask(), s, fill))


def by_hand(s, shift=lambda s: s.max(-1, keepdims=True), total=lambda e: e.sum(-1, keepdims=True)):
    e = jnp.exp(s - shift(s))
    return e / total(e)


def by_logsumexp(s):
    return jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))


def divided_last(q, k, v, b):
    s = scores(q, k)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return (e @ v) / e.sum(-1)[..., None]


def keep():
    return jnp.asarray(BIAS[0, 0]) < 0.5


def heads_in_the_batch(q, k, v, b):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(N * N, N, N) for x in (q, k, v))
    s = scores(q, k).reshape(N, N, N, N) + b[0]
    return (softmax(s).reshape(N * N, N, N) @ v).reshape(N, N, N, N).transpose(0, 2, 1, 3)


def with_heads(expand):
    return lambda q, k, v, b: softmax(scores(q, expand(k[:, :2])) + b) @ expand(v[:, :2])


def over_pixels(q, k, v, b):
    weights = softmax(jnp.einsum("bxyd,bijd->bxyij", q, k), (-2, -1))
    return jnp.einsum("bxyij,bijd->bxyd", weights, v)


def relative_keys(q, k, v, b):
    return softmax(jnp.einsum("bhqd,qkd->bhqk", q, b[0]) + scores(q, k) / 2) @ v


def from_a_cache(q, k, v, b):
    is_written = jnp.arange(N) <= jnp.asarray(LENGTHS)[:, None, None]
    s = jnp.where(is_written, jnp.einsum("bhd,bkhd->bhk", q[:, 0], k), LOWEST)
    return jnp.einsum("bhk,bkhd->bhd", softmax(s), v)


SPELLINGS = {
    "scaled_everywhere": (lambda q, k, v, b: softmax(scores(q * 2, k / 3) / jnp.sqrt(N)) @ v, ""),
    "keys_first": (
        lambda q, k, v, b: jnp.einsum(
            "bkhd,bhkq->bqhd", v, softmax(jnp.einsum("bkhd,bqhd->bhkq", k, q), -2)
        ),
        "",
    ),
    "no_heads": (lambda q, k, v, b: softmax(q[0, 0] @ k[0, 0].T) @ v[0, 0], ""),
    "cross": (lambda q, k, v, b: softmax(scores(q[:, :, :3], k)) @ v[..., :2], ""),
    "shared_queries": (lambda q, k, v, b: softmax(scores(q[0], k)) @ v, ""),
    "shared_keys": (lambda q, k, v, b: softmax(scores(q, k[:, :1]) + b[0]) @ v, "+bias"),
    "heads_in_the_batch": (heads_in_the_batch, "+bias"),
    "repeated_heads": (with_heads(lambda x: jnp.repeat(x, 2, 1)), "+bias"),
    "tiled_heads": (with_heads(lambda x: jnp.tile(x, (1, 2, 1, 1))), "+bias"),
    "over_pixels": (over_pixels, ""),
    "relative_keys": (relative_keys, "+bias"),
    "from_a_cache": (from_a_cache, "+lengths"),
    "temperature": (attention(lambda s, b: s / jnp.exp(b[0, :, :1, :1])), ""),
    "scaled_biases": (attention(lambda s, b: (b[0] - s - b[:, :1, :1]) * 0.5), "+bias"),
    "by_hand": (attention(normalise=by_hand), ""),
    "unshifted": (
        attention(normalise=lambda s: jnp.exp(s) * (1 / jnp.exp(s).sum(-1)[..., None])),
        "",
    ),
    "log_softmax": (attention(normalise=lambda s: jnp.exp(jax.nn.log_softmax(s))), ""),
    "logsumexp": (attention(normalise=by_logsumexp), ""),
    "divided_last": (divided_last, ""),
    "where": (attention(normalise=lambda s: softmax(s, where=MASK)), "+mask+dropout"),
    "mask": (masked(lambda: MASK), "+mask"),
    "mild_fill_scaled": (attention(lambda s, b: jnp.where(MASK, -1.0, s + b) * 2), "+bias+mask"),
    "added_mask": (attention(lambda s, b: s + (1 - MASK.astype("f")) * LOWEST), "+bias"),
    "bias_after_mask": (
        attention(lambda s, b: jnp.where(causal(), s, -jnp.inf) + b),
        "+bias+causal",
    ),
    "bias_after_mild_fill": (
        attention(lambda s, b: (jnp.where(MASK, s, -1.0) + b[0] - b[..., :1]) / 2),
        "+bias+mask",
    ),
    "added_causal": (attention(lambda s, b: s + jnp.triu(jnp.full((N, N), -1e9), 1)), "+causal"),
    "added_mildly": (attention(lambda s, b: s - 2 * (1 - causal().astype("f"))), "+bias"),
    "added_past": (attention(lambda s, b: s + jnp.where(distances() > 0, 0, -1e9)), "+bias"),
    "past_alone": (attention(lambda s, b: jnp.where(distances() <= 0, -1e9, s)), "+window"),
    "band": (masked(lambda: abs(distances() + 1) < 2), "+window"),
    "outside_a_band": (masked(lambda: abs(distances()) > 1), "+mask"),
    "either": (masked(lambda: causal() | MASK), "+mask"),
    "causal_by_head": (masked(lambda: causal()[:, None]), "+mask"),
    "dropout": (attention(on_weights=lambda w, b: jnp.where(keep(), w / 0.75, 0)), "+dropout"),
    "dropped": (attention(on_weights=lambda w, b: w * (1 - keep().astype("f")) * 4), "+dropout"),
    "doubled": (attention(on_weights=lambda w, b: w * 2), ""),
    "local_window": (
        lambda q, k, v, b: stock_attention(q, k, v, local_window_size=(1, 2)),
        "+window",
    ),
    "given_positions": (masked(lambda: jnp.array(LENGTHS)[..., None] <= jnp.arange(N)), "+mask"),
    "all_options": (
        lambda q, k, v, b: stock_attention(
            *(q, k[:, :, :2], v[:, :, :2], b[:1], MASK),
            is_causal=True,
            query_seq_lengths=LENGTHS[::-1],
            key_value_seq_lengths=LENGTHS,
        ),
        "+bias+causal+lengths+mask",
    ),
}


@cases(**SPELLINGS)
def test_spellings(function, expected):
    assert check(function, Q, K, V, BIAS) == ["attention" + expected]


@jax.custom_jvp
def straight_through(s):
    return softmax(s)


straight_through.defjvp(lambda primals, tangents: (softmax(*primals), *tangents))


def with_weights(q, k, v, b):
    weights = softmax(scores(q, k))
    return weights @ v, weights


def normalised(**changes):
    return attention(normalise=functools.partial(by_hand, **changes))


def rounded(x):
    return x.astype(jnp.bfloat16).astype(jnp.float32)


@cases(
    over_queries=(attention(normalise=lambda s: softmax(s, -2)), None),
    over_both=(attention(normalise=lambda s: softmax(s, (-2, -1))), None),
    transposed_weights=(attention(on_weights=lambda w, b: w.swapaxes(-1, -2)), None),
    sums_misplaced=(normalised(total=lambda e: e.sum(-1)[:, :, None]), None),
    sums_of_others=(normalised(total=lambda e: e[::-1].sum(-1, keepdims=True)), None),
    plus_one=(normalised(total=lambda e: 1 + e.sum(-1, keepdims=True)), None),
    fixed_sums=(normalised(total=lambda e: lax.stop_gradient(e.sum(-1, keepdims=True))), None),
    own_derivative=(attention(normalise=straight_through), None),
    squared_weights=(attention(on_weights=lambda w, b: w * w), "not a dropout"),
    weighted_weights=(attention(on_weights=lambda w, b: w * b), "not a dropout"),
    ones_for_zeros=(attention(on_weights=lambda w, b: jnp.where(MASK, w, 1)), "not a dropout"),
    thresholded=(attention(on_weights=lambda w, b: jnp.where(w > 0.2, w, 0)), "else reads"),
    shifted_by_key=(normalised(shift=lambda s: s.max(-2, keepdims=True)), "else reads"),
    returned=(with_weights, "else reads"),
    capped=(attention(lambda s, b: jnp.tanh(s)), "`tanh`"),
    fixed_scores=(attention(lambda s, b: lax.stop_gradient(s)), "`stop_gradient`"),
    scaled_by_key=(attention(lambda s, b: s * b[0, 0, 0]), "`mul`"),
    filled_from_an_array=(attention(lambda s, b: jnp.where(MASK, s, b)), "`select_n`"),
    biases_around=(attention(lambda s, b: jnp.where(MASK, s + b, -1e9) + b), "before and after"),
    masks_around=(
        attention(lambda s, b: jnp.where(causal(), jnp.where(MASK, s, -1e9) + b, -1e9)),
        "masks again",
    ),
    absorbed_sums=(
        attention(lambda s, b: jnp.where(MASK, s, -1e9), normalise=by_logsumexp),
        "is 1",
    ),
    two_fills=(
        attention(lambda s, b: jnp.where(MASK, jnp.where(causal(), s, -1e9), -1e4)),
        "different numbers",
    ),
    rounded_scores=(attention(lambda s, b: rounded(s)), "rounds the scores"),
    named_algorithm=(
        lambda q, k, v, b: jnp.matmul(softmax(scores(q, k)), v, precision="BF16_BF16_F32"),
        "named algorithm",
    ),
)
def test_what_differs_stays_with_xla(function, expected):
    rows = jax_mkl.explain(function, Q, K, V, BIAS)
    assert rows
    assert not any(row.kernel for row in rows)
    reasons = [row.reason for row in rows if row.op == "attention"]
    assert [expected in reason for reason in reasons] == [True] * bool(expected)


def test_explain_keeps_the_reason_in_a_gradient():
    capped = attention(lambda s, b: jnp.tanh(s))
    rows = jax_mkl.explain(jax.value_and_grad(lambda q: capped(q, K, V, BIAS).sum()), Q)
    assert "`tanh`" in next(row.reason for row in rows if row.op == "attention")


def test_the_op_decides_what_is_too_small():
    with jax_mkl.backend("auto"):
        *_, row = jax_mkl.explain(attention(), Q, K, V, BIAS)
    assert (row.op, row.kernel) == ("attention", None)
    assert 'backend("native") would force' in row.remedy


@pytest.mark.parametrize(
    ("query", "key", "value", "reason"),
    [
        ("bd", "bdk", "bkd", "would be transposed"),
        ("qw", "bkw", "bkd", "would be repeated"),
        ("qd", "bkd", "bkd", None),
        ("bhqd", "bhsd", "bhsd", "fewer than 32 keys"),
        ("bqhd", "bshd", "bshd", None),
        ("d", "bkd", "bkd", "pools"),
        ("bd", "bkd", None, "pools"),
        ("bd", "bkd", "bkd", None),
    ],
)
def test_what_is_faster_as_it_is(query, key, value, reason):
    """With no `value`, the keys are the values."""
    sizes = {"b": 2, "h": 3, "q": 50, "k": 128, "s": 16, "d": 8, "w": 200}
    rows = "".join(axis for axis in "bhq" if axis in query + key)
    weights = rows + ("k" if "k" in key else "s")

    def function(q, k, v=None):
        w = softmax(jnp.einsum(f"{query},{key}->{weights}", q, k))
        return jnp.einsum(f"{weights},{value or key}->{rows}d", w, k if v is None else v)

    arrays = [normal(*map(sizes.get, axes)) for axes in (query, key, value) if axes]
    with jax_mkl.backend("auto"):
        (row,) = (row for row in jax_mkl.explain(function, *arrays) if row.op == "attention")
    assert reason in row.reason if reason else row.kernel


def makers_of_large_arrays(function, *args):
    equations = jax.make_jaxpr(jax_mkl.accelerate(function))(*args).eqns
    return {eqn.primitive.name for eqn in equations if eqn.outvars[0].aval.size > N * N}


def test_nothing_is_copied_where_the_op_can_read_in_place():
    def merged_heads(q, k, v):
        q, k, v = (x.reshape(N, N, 2, -1).swapaxes(1, 2) for x in (q, k, v))
        mask = jnp.broadcast_to(MASK[:, :, :1].astype("f"), (N, 2, N, N)) > 0
        return (softmax(jnp.where(mask, scores(q, k), -1e9)) @ v).swapaxes(1, 2).reshape(N, N, -1)

    for function in (
        merged_heads,
        lambda q, k, v: stock_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True),
        lambda q, k, v: SPELLINGS["repeated_heads"][0](q, k, v, 0),
        lambda q, k, v: heads_in_the_batch(q, k, v, BIAS),
        jax.vmap(jax.vmap(lambda q, k, v: softmax(q @ k.T) @ v, 1, 1)),
    ):
        used = makers_of_large_arrays(function, Q, K, V)
        assert "jax_mkl_attention" in used
        assert used.isdisjoint({"transpose", "broadcast_in_dim", "dot_general"})


def test_memory_is_linear_in_the_length():
    def loss(q, lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        y = stock_attention(q, q, q, is_causal=True, **options)
        return stock_attention(y, q, q, local_window_size=9).sum()

    length = 4096
    q, lengths = jax.ShapeDtypeStruct((1, length, 2, 8), "f"), np.array([length], np.int32)
    with jax_mkl.backend("auto"), enabled():
        compiled = jax.jit(jax.grad(loss)).lower(q, lengths).compile(QUICKLY)
    assert compiled.memory_analysis().temp_size_in_bytes < length * length / 4


def compare_enabled(function, *args, tolerance=2e-4):
    """Gives the names of our kernels under `enable`, and the results."""
    expected = jax.jit(function).lower(*args).compile(QUICKLY)(*args)
    with enabled():
        lowered = jax.jit(function).lower(*args)
    assert_close(results := lowered.compile(QUICKLY)(*args), expected, tolerance)
    return [name for name, _ in kernels_in(lowered)], results


def test_enable_reaches_into_loops_checkpoints_and_maps():
    def model(q, k, v, b):
        @jax.checkpoint
        def layer(q, b):
            return stock_attention(q, k, v, b, is_causal=True), None

        return lax.scan(layer, q, b)[0]

    def step(*args):
        per_example = jax.vmap(with_gradients(model), (0, None, None, None))
        return model(*args), per_example(jnp.stack(args[:2]), *args[1:])

    kernels, _ = compare_enabled(step, Q, K, V, BIAS)
    assert kernels == ["attention"] * 3 + ["attention_backward"]


def test_second_derivatives():
    function = attention(lambda s, b: jnp.where(causal(), s, -2.0) + b)
    assert "attention" in check_transformed(function, Q[0], K[0], V[0], BIAS[0])


def test_other_forms_of_softmax():
    function = SPELLINGS["where"][0]
    with only(KNOWN_FLAGS):
        assert check(function, Q, K, V, BIAS) == ["attention+mask+dropout"]
    with jax.softmax_custom_jvp(not jax.config.jax_softmax_custom_jvp):
        assert check(function, Q, K, V, BIAS) == ["attention+mask+dropout"]


def test_a_temperature_does_not_overflow_half_queries():
    def function(q, k, v, temperature):
        return softmax(scores(q, k) * temperature) @ v

    arrays = (np.float16(array) for array in (Q * 256, K / 2**17, V, np.full((N, 1, 1), 512)))
    assert compare_enabled(function, *arrays, tolerance=1e-2)[0] == ["attention"]


def test_rows_that_see_nothing_and_nan():
    def three_ways(q, k, v):
        hidden = jnp.where(MASK, 0, -jnp.inf)
        in_bfloat16 = jnp.where(MASK, scores(q, k), LOWEST).astype(jnp.bfloat16)
        return (
            softmax(jnp.where(MASK, scores(q, k), -jnp.inf)) @ v,
            softmax(scores(q, k) + hidden) @ v,
            softmax(in_bfloat16) @ v.astype(jnp.bfloat16),
        )

    q = Q.copy()
    q[3, 1, 0, 2] = np.nan
    kernels, results = compare_enabled(three_ways, q, K, V, tolerance=2e-2)
    assert kernels == ["attention"] * 3
    for y in results:
        rows = np.argwhere(np.isnan(np.asarray(y, "f")).any(-1)).tolist()
        assert rows == [*([1, head, 2] for head in range(N)), [3, 1, 0]]


@pytest.mark.kernel
def test_a_bias_after_a_finite_fill_decides_which_hidden_keys_count():
    def gpt2(q, k, v, added):
        is_past = jnp.tri(q.shape[-2], dtype=bool)
        return softmax(jnp.where(is_past, scores(q, k), LOWEST) + added) @ v

    q, k, v = (normal(5, 1, 601, 8, seed=seed) for seed in range(3))
    added = np.zeros((5, 1, 1, 601), np.float32)
    added[0, ..., 400:] = LOWEST
    added[1, ..., :150] = LOWEST  # The first rows weigh later keys as much as their own padding.
    added[2] = LOWEST
    added[3, ..., -1] = -LOWEST  # It undoes the fill.
    added[4, ..., -1] = np.nan
    kernels, _ = compare_enabled(with_gradients(gpt2), q, k, v, added)
    assert kernels == ["attention", "attention_backward"]


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (2000, 2000, 1, {"local_window_size": (30, 2)}),
        (1, 3000, 80, {}),
        (70, 33, 24, {"is_causal": True, "bias": 1e4 + normal(70, 33)}),
    ],
)
def test_awkward_sizes(queries, keys, size, options):
    arrays = (normal(1, n, 1, size, seed=seed) for seed, n in enumerate([queries, keys, keys]))
    (row,) = check(functools.partial(stock_attention, **options), *arrays, tolerance=2e-3)
    assert row.startswith("attention")


@pytest.mark.parametrize(
    ("kind", "spec", "is_taken"),
    [
        (AxisType.Explicit, P("devices"), True),
        (AxisType.Explicit, P(None, "devices"), True),
        (AxisType.Explicit, P(None, None, "devices"), False),
        (AxisType.Auto, P("devices"), True),
    ],
)
def test_nothing_is_gathered_that_stock_keeps_split(kind, spec, is_taken):
    function = attention(lambda s, b: jnp.where(causal(), s + b[0, 0], -1e9))
    gradients = functools.partial(jax.grad, argnums=(0, 3))
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
    q = jax.device_put(Q, NamedSharding(mesh, spec))
    k = jax.device_put(K, NamedSharding(mesh, P(*spec[:2])))

    def loss(*args):
        return jnp.sin(function(*args)).sum()

    with jax.set_mesh(mesh):
        lowered = jax.jit(gradients(jax_mkl.accelerate(loss))).lower(q, k, k, BIAS)
    assert bool(kernels_in(lowered)) == is_taken
    if is_taken:
        compiled, stock = lowered.compile(QUICKLY), jax.jit(gradients(loss)).lower(Q, K, K, BIAS)
        assert_close(compiled(q, k, k, BIAS), stock.compile(QUICKLY)(Q, K, K, BIAS))
        assert "all-gather" not in compiled.as_text()


def test_any_batch_and_length_can_be_exported():
    shape = jax.export.symbolic_shape("batch, length, 4, 4")
    function = functools.partial(stock_attention, is_causal=True)
    arrays = [jax.ShapeDtypeStruct(shape, "f")] * 3
    exported = jax_mkl.export(jax.jit(jax_mkl.accelerate(function)))(*arrays)
    assert "jax_mkl_attention" in exported.mlir_module()
    assert_close(exported.call(Q, K, V), jax.jit(function)(Q, K, V))


def test_other_platforms_keep_the_precision():
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(jax_mkl.accelerate(attention()))(Q, K, V, BIAS)
    function = jax.jit(jax.extend.core.jaxpr_as_fun(program))
    text = jax.export.export(function, platforms=["tpu"])(Q, K, V, BIAS).mlir_module()
    assert text.count("[HIGHEST, HIGHEST]") == text.count("stablehlo.dot_general") == 2


@st.composite
def spellings(draw):
    """Einsums over examples, heads, groups, queries and keys, with every array in its own order."""
    sizes = {letter: draw(st.sampled_from([1, 2, 3, 4])) for letter in "bhgqde"}
    sizes["k"] = draw(st.sampled_from([2, 3, 4]))
    query, key, value, weights, result = (
        "".join(draw(st.permutations(letters)))
        for letters in ("bhgqd", "bhkd", "bhke", "bhgqk", "bhgqe")
    )
    bias, mask = ([sizes[a] if draw(st.booleans()) else 1 for a in weights] for _ in range(2))
    shapes = [[sizes[letter] for letter in letters] for letters in (query, key, value)]
    compare = draw(st.sampled_from([jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal]))
    compared = draw(st.sampled_from(["qk", "kq", "gk", "hk", "qg"]))
    offset, is_inverted = draw(st.integers(-2, 2)), draw(st.booleans())
    fill = draw(st.sampled_from([-1e9, LOWEST, -2.0]))
    extra = draw(st.sampled_from(["none", "array", "lengths", "dropout"]))
    is_flat, bias_last = draw(st.booleans()), draw(st.booleans())

    def function(q, k, v, b):
        q, k, v = (x.reshape(shape) for x, shape in zip((q, k, v), shapes, strict=True))
        s = jnp.einsum(f"{query},{key}->{weights}", q / 2, k)
        s = s if bias_last else s + b

        def position(letter):
            return lax.broadcasted_iota(np.int32, s.shape, weights.index(letter))

        visible, given = (
            compare(position(compared[0]) + offset, position(compared[1])),
            normal(*mask),
        )
        if extra == "array":
            visible &= given > 0
        if extra == "lengths":
            lengths = np.expand_dims(LENGTHS[: sizes["b"]], [*range(1, 5)])
            visible &= compare(position("k"), lengths.swapaxes(0, weights.index("b")))
        s = jnp.where(~visible, fill, s) if is_inverted else jnp.where(visible, s, fill)
        w = softmax(s + b if bias_last else s, weights.index("k"))
        w = w * (given > 0) / 0.5 if extra == "dropout" else w
        y = jnp.einsum(f"{weights},{value}->{result}", w, v)
        return y.reshape(len(y), -1) if is_flat else y

    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return function, *(x.reshape(len(x), -1) if is_flat else x for x in arrays), normal(*bias)


@settings(max_examples=settings.default.max_examples // 4)
@given(spellings())
def test_any_spelling(spelling):
    (row,) = check(*spelling)
    assert row.startswith("attention+bias")
