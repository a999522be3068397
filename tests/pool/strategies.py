"""Hypothesis strategies for shapes and windows."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pool.checks import LAYOUTS, each_route, sample

batches = st.sampled_from([(2,), (), (1,), (3,), (2, 3), (2, 1, 2)])
channels = st.sampled_from([3, 1, 2, 4, 8, 15, 16, 17, 32, 35, 70])
layouts = st.sampled_from(LAYOUTS)
ranks = st.sampled_from([2, 1, 3])
activations = st.sampled_from(
    [None, None, None, "relu", "relu6", "relu_n1_to_1", (-2, 1), (float("-inf"), 1), (1, 1)]
)

_LONGEST_AXIS = {1: 70, 2: 20, 3: 7}


def for_all(*strategies, kernel, fallback):
    """`given`, on each route, with these multiples of the profile's number of examples.

    oneDNN gets half as many as our kernels, since it leaves many problems to them. The fallback
    gets fewer because it takes ten times as long to compile.
    """

    def decorate(test):
        @each_route
        def search(backend):
            share = {"native": kernel, "onednn": kernel / 2, "xla": fallback}[backend]
            examples = math.ceil(settings.default.max_examples * share)
            settings(max_examples=examples)(given(*strategies)(test))()

        return search

    return decorate


def tuples(entries, count):
    return st.tuples(*[entries] * count)


def spatial_shapes(rank):
    return tuples(st.integers(1, _LONGEST_AXIS[rank]), rank)


def arrange(batch, spatial, channel_count, data_format):
    if data_format == "channels_last":
        return (*batch, *spatial, channel_count)
    return (*batch, channel_count, *spatial)


@st.composite
def arrays(draw, shape, dtypes, kinds):
    dtype, kind = draw(st.sampled_from(dtypes)), draw(st.sampled_from(kinds))
    return sample(shape, dtype, kind, seed=draw(st.integers(3, 2**16)))


@st.composite
def sliding_windows(draw):
    """An input's shape, and the keywords that describe a window which fits in it."""
    rank, ceil_mode = draw(ranks), draw(st.booleans())
    window = draw(tuples(st.sampled_from([3, 2, 1, 4, 5][: 7 - rank]), rank))
    dilation = draw(st.just((1,) * rank) | tuples(st.integers(1, 3), rank))
    side = st.integers(0, 4)
    pairs = st.tuples(side, side) if ceil_mode else tuples(st.integers(-2, 4), 2)
    names = st.sampled_from(["SAME", "VALID", "same_lower"])
    padding = draw(st.one_of(names, st.integers(0, 2), tuples(side, rank), tuples(pairs, rank)))
    spatial = list(draw(spatial_shapes(rank)))
    for axis in range(rank):
        pads = padding[axis] if isinstance(padding, tuple) else padding
        added = 0 if isinstance(pads, str) else sum(pads) if isinstance(pads, tuple) else 2 * pads
        spatial[axis] += max((window[axis] - 1) * dilation[axis] - added, 0)
    geometry = {
        "window_shape": window,
        "strides": draw(st.sampled_from([2, None, window]) | tuples(st.integers(1, 5), rank)),
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
        "data_format": draw(layouts),
    }
    return arrange(draw(batches), spatial, draw(channels), geometry["data_format"]), geometry
