"""A depthwise layer with packed layers around it, as one call, against NumPy."""

import jax
import numpy as np
import pytest

import jax_mkl
from jax_mkl.ops.conv.chain import conv_chain
from jax_mkl.sweep.chain import Chained
from tests.conv.oracle import Case, assert_close
from tests.support import call_target

pytestmark = pytest.mark.usefixtures("native", "quick_compiles")


def depthwise(batch, spatial, channels, taps=3, **options):
    options = {"padding": taps // 2} | options
    return Case(batch, spatial, (taps, taps), 1, 1, channels, **options)


BANDED = {
    "several bands": Chained(depthwise(2, (37, 45), 144), 8, 24, has_residual=True),
    "stem": Chained(depthwise(1, (40, 19), 32), 3, 16, has_stem=True, packed_dtype="bfloat16"),
    "stride": Chained(depthwise(3, (33, 50), 112, strides=2, padding=((0, 1),) * 2), 5, 9),
    "nothing after": Chained(depthwise(3, (21, 30), 48, 5, strides=2), 16, 0, activation="silu"),
    "nothing before": Chained(depthwise(2, (20, 11), 32, 5), 0, 40, has_residual=True),
    "rows that are skipped or all padding": Chained(
        depthwise(2, (60, 31), 19, 2, strides=3, dilation=2, padding=((5, -1), (0, 4))), 4, 17
    ),
}
SMALL = Chained(depthwise(2, (5, 4), 32), 8, 16, has_residual=True)


def experiment_of(case):
    return case.experiment(np.random.default_rng(0))


@pytest.mark.kernel
@pytest.mark.parametrize("name", [*BANDED, "one after another"])
def test_values_and_infinities(name):
    it = experiment_of(BANDED.get(name, SMALL))
    (row,) = jax_mkl.explain(it.function, *it.operands)
    assert row.kernel.startswith("banded" if name in BANDED else "chained")
    chain = jax.jit(it.function)
    assert not list(it.faults(jax.device_get(chain(*it.operands))))
    if infected := it.with_infinity(np.random.default_rng(1)):
        assert not list(it.faults(jax.device_get(chain(*infected[0])), infected[1]))


@pytest.mark.parametrize("mapped", [0, 2], ids=["source", "bias"])
def test_vmap(mapped):
    it = experiment_of(SMALL)
    operands, axes = list(it.operands), [None] * len(it.operands)
    operands[mapped], axes[mapped] = np.stack([0 * operands[mapped], operands[mapped]]), 0
    y = jax.jit(jax.vmap(it.function, tuple(axes)))(*operands)["y"]
    assert_close(y[1], it.expected["y"].value)
    assert not np.allclose(y[0], y[1])


@pytest.mark.wrong_calls
def test_layers_that_do_not_fit_each_other_are_refused():
    it = experiment_of(SMALL)
    (eqn,) = jax.make_jaxpr(it.function)(*it.operands).eqns
    call = conv_chain.route(*it.operands, layers=eqn.params["layers"]).run
    for change, message in [
        ({"packed": [1]}, "2 or 3 layers"),
        ({"operands": [2, 2, 2]}, "operands"),
        ({"layer0_result": [5, 4, 48]}, "channels"),
        ({"layer1_result": [5, 9, 32]}, "another size"),
        ({"layer0_result": [2**31 - 1] * 3}, "too large"),
    ]:
        with pytest.raises(Exception, match=message):
            call_target("conv_chain", it.operands, call.results, call.attribute_arrays() | change)
