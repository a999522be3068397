"""Values and gradients, against `jax.nn` and NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_mkl
from jax_mkl.ops.attention import formulas
from jax_mkl.ops.attention.primitives import Attention, Operands, attend
from jax_mkl.sweep import attention as family
from jax_mkl.sweep.oracles import attention as oracle
from jax_mkl.sweep.worker import faults_of
from tests.attention.support import assert_close, normal, sequences, with_gradients
from tests.support import run, targets_in

pytestmark = pytest.mark.usefixtures("quick_compiles")

ROWS = np.arange(200)[:, None]
# The sizes, and the arguments other than the arrays that have a gradient.
CASES = {
    "a size of 1": ({"size": 1}, {"scale": 0.7}),
    "a size of 24, causal": ({"size": 24, "queries": 210, "keys": 210}, {"is_causal": True}),
    "a size of 80, one key head": ({"size": 80, "key_heads": 1}, {}),
    "one query": ({"queries": 1, "keys": 3000}, {"key_value_seq_lengths": np.int32([3000, 700])}),
    "more queries than keys": ({"queries": 150, "keys": 17}, {"is_causal": True}),
    "a sliding window": (
        {"batch": (), "queries": 2000, "keys": 2000, "heads": 1, "key_heads": 1},
        {"local_window_size": (70, 3)},
    ),
    "a row with no key": ({"queries": 200, "keys": 200}, {"mask": (ROWS.T <= ROWS) & (ROWS != 5)}),
    "lengths in and out of range": (
        {"batch": (4,), "queries": 110, "keys": 300},
        {
            "query_seq_lengths": np.int32([50, 0, 2**31 - 1, 110]),
            "key_value_seq_lengths": np.int32([100, 7, 9999, -(2**31)]),
        },
    ),
}


@pytest.mark.kernel
@pytest.mark.parametrize("case", CASES)
def test_as_jax_nn(case):
    sizes, options = CASES[case]
    ours, stock = (
        with_gradients(partial(module.dot_product_attention, **options))
        for module in (jax_mkl, jax.nn)
    )
    arrays = sequences(**sizes)
    expected = jax.jit(stock)(*arrays)
    assert np.isfinite(expected[0]).all()
    for backend in ("native", "xla"):
        with jax_mkl.backend(backend):
            assert_close(run(ours, *arrays), expected)


@pytest.mark.kernel
@given(st.integers(0, 2**32))
def test_any_problem_agrees_with_numpy_on_any_number_of_threads(seed):
    random = np.random.default_rng(seed)
    case = family.draw(random, 0.1)
    assert list(faults_of(case, random, [1, 3])) == [], case


@pytest.fixture(scope="module")
def biased():
    """Each backend's program, which takes a bias, with arrays for it that span several tiles."""
    arrays = [*sequences(queries=300, keys=300), np.zeros((2, 1, 300, 300), np.float32)]
    mask = np.arange(300) < 280

    def compiled(module, backend):
        function = with_gradients(partial(module.dot_product_attention, mask=mask))
        with jax_mkl.backend(backend):
            return jax.jit(function).lower(*arrays).compile()

    ours = compiled(jax_mkl, "native")
    assert targets_in(ours) == ["attention", "attention_backward"]
    return ours, compiled(jax.nn, "xla"), arrays


@pytest.mark.kernel
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("position", [3, 200, 299])
@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_what_it_does_in_stock_jax_also_from_skipped_keys(
    biased, which, position, poison
):
    ours, stock, arrays = biased
    arrays = [array.copy() for array in arrays]
    arrays[3] += np.triu(np.full((300, 300), -1e9, np.float32), 1)
    arrays[which][0, position, 1, 2] = poison
    results = ours(*arrays)
    finite = [np.where(np.isfinite(a), a, np.nan) for a in (*results, *stock(*arrays))]
    assert_close(finite[:5], finite[5:])
    assert all(np.isfinite(result[1]).all() for result in results)
    if which == 0:
        assert np.argwhere(np.isnan(results[0]).any(-1)).tolist() == [[0, position, 1]]


@pytest.mark.kernel
@pytest.mark.parametrize("low", [-np.inf, -1e9, -1e4])
def test_a_bias_that_hides_the_first_keys_or_all(biased, low):
    ours, stock, (query, key, value, bias) = biased
    # Rounding makes the scores beside a low bias coarse, so these must be exact.
    query, bias = query.copy(), bias.copy()
    query[1, 7] = 0
    bias[:, :, :, :270] = bias[1, :, 7] = low
    assert_close(ours(query, key, value, bias), stock(query, key, value, bias))


@pytest.mark.kernel
def test_scores_near_ten_thousand_outweigh_a_low_bias(biased):
    ours, stock, (query, key, value, bias) = biased
    query, key, bias = (np.round(array * 30) for array in (query, key, bias))
    bias[..., :270] = -3000
    found, expected = ours(query, key, value, bias), stock(query, key, value, bias)
    assert np.abs(expected[3][:, :128]).max() > 0.1
    assert_close(found, expected, 5e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_are_summed_in_float32(dtype, backend):
    # Rounded to a half type, this many equal weights would not sum to 1.
    query, key, _ = (array.astype(dtype) for array in sequences(keys=3001))
    result = run(jax_mkl.dot_product_attention, query, key, np.full(key.shape, 3, dtype))
    np.testing.assert_array_equal(result, np.full(query.shape, 3, dtype), strict=True)


def test_float64_in_pieces(monkeypatch):
    monkeypatch.setattr(formulas, "_MOST_SCORES", 150)
    arrays = [np.float64(array) for array in (*sequences(), normal(3, 1, 4, 20, 24))]
    given = {"keep": normal(4, 2, 1, 20, 24) > 0, "key_lengths": np.int32([9, 30])}
    attention = Attention(0.3, -5.0, window=(6, 2), keep_scale=2.0)

    def both(*arrays):
        result, pullback = jax.vjp(lambda *a: attend(Operands(*a, **given), attention), *arrays)
        return result, *pullback(arrays[0])

    with jax.enable_x64():
        found = jax.jit(both)(*arrays)
    assert_close(found, oracle.solve(Operands(*arrays, **given), attention, arrays[0]), 1e-12)


@pytest.mark.parametrize("empty", [{"batch": (0,)}, {"queries": 0}, {"keys": 0}, {"size": 0}])
def test_empty_arrays(empty, native):
    arrays = sequences(**empty)
    results = jax.jit(with_gradients(jax_mkl.dot_product_attention))(*arrays)
    assert_close(results, [np.zeros_like(array) for array in (arrays[0], *arrays)])


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_memory_grows_linearly_with_length(backend):
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 32), np.float32)
        function = with_gradients(partial(jax_mkl.dot_product_attention, is_causal=True))
        with jax_mkl.backend(backend):
            return jax.jit(function).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) <= 11 * temporary_bytes(2048)
