"""Files that earlier releases saved."""

import jax
import pytest

import jax_mkl
from tests.serving.stored_model import FOLDER, X, containers, in_numpy, with_containers
from tests.serving.support import assert_close
from tests.support import targets_in


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("name", "weights", "target", "tolerance"),
    [
        ("v1_float32", "float32", "packed_conv", 1e-4),
        ("v1_bfloat16", "bfloat16", "packed_conv", 1e-2),
        ("v1_int8", "int8", "quantized_conv", 2e-2),
        ("v1_int8_uncalibrated", "int8", "quantized_conv", 2e-2),
    ],
)
def test_stored_file_gives_numpys_results(name, weights, target, tolerance):
    model = jax_mkl.load(FOLDER / f"{name}.frozen")
    compiled = jax.jit(model).lower({"images": X}).compile()
    assert_close(compiled({"images": X}), in_numpy(X), tolerance)
    assert target in targets_in(compiled)
    assert weights in [str(row.dtype) for row in model.explain()]


def test_stored_file_keeps_its_constraint():
    with pytest.raises(ValueError, match="where batch <= 8"):
        jax_mkl.load(FOLDER / "v1_float32.frozen")({"images": X.repeat(3, 0)})


def test_stored_file_keeps_its_containers_and_static_values():
    ordered, state = jax_mkl.load(FOLDER / "v1_containers.frozen")(*containers())
    expected, expected_state = with_containers(*containers())
    assert_close([ordered, state.x], [expected, expected_state.x])
