"""Values and gradients against float64 NumPy."""

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_mkl
from jax_mkl.sweep.oracles.norm import ACTIVATIONS
from tests.norm.checks import check_batch_norm, check_group_norm, check_row_norm, check_softmax

dtypes = st.sampled_from(["float32", "float32", "bfloat16", "float16"])
activations = st.sampled_from(list(ACTIVATIONS))
widths = st.sampled_from([1, 3, 16, 17, 35, 64, 130])
sizes = st.lists(st.integers(1, 9), max_size=3)
images = st.sampled_from([[7, 7], [67], [3, 4, 5], [33], [2, 3], []])
few = settings(max_examples=settings().max_examples // 2)


@st.composite
def shapes_and_axes(draw):
    shape = [*draw(sizes), draw(widths)]
    any_axes = st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True)
    return shape, draw(st.just([len(shape) - 1]) | any_axes)


def _shape(others, channels, first):
    return (*others[:1], channels, *others[1:]) if first else (*others, channels)


@pytest.mark.kernel
@pytest.mark.usefixtures("onednn")
class TestKernels:
    @few
    @given(sizes, widths, dtypes, st.booleans(), activations, st.booleans(), st.booleans())
    def test_batch_norm(self, others, channels, dtype, first, activation, residual, inference):
        options = {"activation": activation, "residual": residual, "given": inference}
        check_batch_norm(_shape(others, channels, first), dtype, first=first, **options)

    @few
    @given(
        images, st.integers(1, 5), st.sampled_from([1, 2, 7]), dtypes, st.booleans(), activations
    )
    def test_group_norm(self, spatial, groups, size, dtype, first, activation):
        shape = _shape([2, *spatial], groups * size, first)
        check_group_norm(shape, groups, dtype, first=first, activation=activation)

    @few
    @given(shapes_and_axes(), dtypes, st.booleans())
    def test_layer_and_rms_norm(self, problem, dtype, rms):
        check_row_norm(*problem, dtype, rms=rms)

    @few
    @given(shapes_and_axes(), dtypes)
    def test_softmax(self, problem, dtype):
        check_softmax(*problem, dtype)

    @pytest.mark.parametrize(
        ("shape", "dtype", "options"),
        [
            # Rows laid side by side, with a short last line.
            ((50001, 3), "float32", {"activation": "relu"}),
            ((7, 31, 31, 35), "float32", {"activation": "relu6", "residual": True}),
            ((9001, 24), "bfloat16", {"activation": (-0.5, 1.0), "residual": True}),
            # Several tiles across the channels.
            ((70, 2100), "float16", {"activation": "relu", "residual": True}),
            # Short runs as columns, whole runs, and runs cut into pieces.
            ((70, 300, 3, 3), "float32", {"first": True, "activation": "relu6"}),
            ((5, 1100, 5, 7), "float32", {"first": True, "residual": True}),
            ((3, 2, 40001), "float32", {"first": True, "activation": "relu", "given": True}),
        ],
    )
    def test_every_tiling(self, shape, dtype, options):
        check_batch_norm(shape, dtype, **options)

    def test_several_problems_in_several_tiles(self):
        check_group_norm((3, 70, 70, 12), 4, activation="silu")
        check_group_norm((3, 4, 130, 131), 2, first=True)

    @pytest.mark.parametrize(
        ("shape", "dtype"), [((2001, 67), "float32"), ((3, 70001), "bfloat16")]
    )
    def test_many_rows_and_long_rows(self, shape, dtype):
        check_row_norm(shape, [1], dtype)
        check_softmax(shape, [1], dtype)


@pytest.mark.parametrize(
    ("choice", "dtype"), [("xla", "float32"), ("xla", "bfloat16"), ("auto", "float64")]
)
def test_the_formulas(choice, dtype):
    with jax_mkl.backend(choice), jax.enable_x64(dtype == "float64"):
        check_batch_norm((8, 32, 32, 3), dtype, activation="relu6", residual=True)
        check_batch_norm((4, 5, 6), dtype, first=True, activation="relu", given=True)
        check_group_norm((2, 6, 7, 5), 2, dtype, first=True, activation="gelu")
        check_row_norm((3, 4, 5), [2, 0], dtype)
        check_row_norm((3, 4099), [1], dtype, rms=True)
        check_softmax((3, 17, 5), [1], dtype)
