"""Where a caller who has opted in gets Winograd's kernel."""

import math

from jax_mkl.ops.conv.costs import Work
from jax_mkl.ops.conv.geometry import Geometry, Winograd

_TILE = 4
_POINTS = 36
# The transforms of a tile take as long as multiplying it by this many more channels,
_TILE_OVERHEAD = 12
# and those of the filter as long as multiplying it by this many more tiles.
_FILTER_OVERHEAD = 5
# In multiplications. Short products run a little under the peak, and a tie goes to exactness.
_LEAST_SAVING = 1.4
_FEWEST_CHANNELS = 12
# With one vector of channels on both sides, the direct kernels are as fast.
_NARROW = 16


def is_chosen(work: Work) -> bool:
    wish = work.geometry.winograd
    if wish is Winograd.NEVER or not _fits(work.geometry):
        return False
    return wish is Winograd.WHERE_IT_FITS or _is_faster(work)


def _fits(geometry: Geometry) -> bool:
    window = geometry.window
    dense = all(step == 1 for step in (*window.strides, *window.dilation))
    return window.shape[-2:] == (3, 3) and dense and geometry.groups == 1


def _is_faster(work: Work) -> bool:
    fewer, more = sorted((work.inputs, work.outputs))
    if fewer < _FEWEST_CHANNELS or more <= _NARROW:
        return False
    *depth, height, width = work.geometry.output_spatial
    planes = work.batch * math.prod(depth)
    # Direct kernels skip the taps that fall in the padding.
    direct = planes * max(3 * height - 2, 0) * max(3 * width - 2, 0)
    tiles = planes * math.ceil(height / _TILE) * math.ceil(width / _TILE)
    per_tile = 1 + _TILE_OVERHEAD / work.inputs + _TILE_OVERHEAD / work.outputs
    return direct >= _LEAST_SAVING * _POINTS * (tiles * per_tile + _FILTER_OVERHEAD)
