"""Which kind of kernel suits which kind of problem, and where XLA is as fast as any."""

import enum
import math
from dataclasses import dataclass

from jax_mkl.ops.conv.geometry import Geometry


class Direction(enum.StrEnum):
    FORWARD = "conv"
    INPUT_GRAD = "conv_input_grad"
    FILTER_GRAD = "conv_filter_grad"


class Method(enum.IntEnum):
    """The kernel that a call asks for. Exported programs store these numbers.

    Where the machine that runs the call has no fast kernel of that kind, it takes one of the loops.
    """

    ONEDNN = 0
    MATMUL = 1  # Loops that gather windows into cache-sized tiles and multiply those.
    CHANNELWISE = 2  # Loops with whole groups in each vector: depthwise, and other thin groups.
    WINOGRAD = 3  # Rounds differently, so it is asked for only where the caller has opted in.


# The channels that fill the widest vector.
_LANES = 16
# Below this many multiplications, oneDNN's few microseconds of dispatch outweigh its kernel.
_SMALL = 1_500_000
# And below this many, XLA's inlined code is done before a custom call has found its plan.
TINY = 6_000
# The longest sum that the pointwise loops take.
_DEEPEST_POINTWISE = 3072


@dataclass(frozen=True)
class Work:
    """The sizes that routing goes by."""

    direction: Direction
    geometry: Geometry
    instances: int
    batch: int
    inputs: int  # Channels of one group.
    outputs: int

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(self.geometry.output_spatial)

    @property
    def multiplications(self) -> int:
        """Of one instance."""
        return self.pixels * self.taps * self.geometry.groups * self.inputs * self.outputs

    @property
    def taps(self) -> int:
        return self.geometry.window.size

    @property
    def strided(self) -> bool:
        return max(self.geometry.window.strides, default=1) > 1

    @property
    def pointwise(self) -> bool:
        """Whether the input is already the matrix that the weights multiply."""
        unpadded = not any(map(any, self.geometry.window.padding))
        return self.taps == self.geometry.groups == 1 and unpadded and not self.strided


def choose_method(work: Work) -> Method:
    if work.geometry.groups > 1 and max(work.inputs, work.outputs) <= _LANES // 2:
        return Method.CHANNELWISE
    idle_lanes = max(_LANES // max(work.outputs, 1), 1)
    small = work.multiplications * idle_lanes < _SMALL and work.pixels <= 512
    # oneDNN's kernels slow down with the number of ways in which a row can meet the padding.
    long = max(work.geometry.window.shape, default=1) >= 16 and work.outputs >= _LANES
    return Method.MATMUL if small or long or _PREFERS_LOOPS[work.direction](work) else Method.ONEDNN


def _suits_pointwise_loops(depth: int, width: int) -> bool:
    # A short sum does not repay setting up a block of registers.
    return _LANES <= depth <= _DEEPEST_POINTWISE and width >= _LANES and depth * width > 512


def _forward_prefers_loops(work: Work) -> bool:
    columns = work.taps * work.inputs
    # With few pixels the filter is best read where it lies, which only our loops do.
    in_place = not work.geometry.filter_first and work.outputs % _LANES == 0
    # In one dimension a window is gathered in a few long stretches, at little cost.
    sequence = work.geometry.rank == 1 and columns >= 256 and work.outputs > _LANES
    # So it is over an image's few channels, which oneDNN takes tap by tap.
    stem = work.inputs <= 4 and columns >= 96
    # A short window's time goes into writing the result, which tiles share out more evenly.
    short = 16 <= columns <= 512 and (work.batch == 1 or (work.strided and work.taps == 1))
    wide = work.outputs >= 3 * _LANES
    if work.pointwise and work.pixels > 192:
        return _suits_pointwise_loops(work.inputs, work.outputs)
    return (in_place and work.pixels <= 192) or sequence or (wide and (stem or short))


def _input_grad_prefers_loops(work: Work) -> bool:
    if work.pointwise:
        return _suits_pointwise_loops(work.outputs, work.inputs)
    # oneDNN puts the input channels in its lanes, where our loops put the whole window.
    thin = work.inputs < _LANES and work.outputs > 2 * work.inputs + 1
    # With strides it works on one row of one phase at a time.
    short_rows = work.strided and work.geometry.output_spatial[-1] <= 16 and work.outputs > _LANES
    return work.taps > 1 and (thin or short_rows)


def _filter_grad_prefers_loops(work: Work) -> bool:
    # Gathering a window is repaid by the output channels that it is multiplied into. oneDNN's
    # pointwise, strided and first-layer kernels are its slowest.
    slow = work.geometry.groups == 1 and (work.taps == 1 or work.strided or work.inputs <= 4)
    return work.outputs > _LANES if slow else work.outputs >= 3 * _LANES


_PREFERS_LOOPS = {
    Direction.FORWARD: _forward_prefers_loops,
    Direction.INPUT_GRAD: _input_grad_prefers_loops,
    Direction.FILTER_GRAD: _filter_grad_prefers_loops,
}


def prefers_adjoint(work: Work) -> bool:
    """Whether to swap the roles of input and output, to fill the lanes with input channels."""
    narrow = work.outputs <= 12 and work.inputs >= max(_LANES, 3 * work.outputs)
    plain = work.geometry.groups == 1 and not work.strided
    # Swapped, every input pixel meets the filter's gradient, so an unread NaN would reach it.
    window = work.geometry.window
    axes = zip(window.padding, window.dilation, work.geometry.output_spatial, strict=True)
    if any(min(pair) < 0 or outputs < gap for pair, gap, outputs in axes):
        return False
    return narrow and plain and work.taps > 1 and work.multiplications >= _SMALL // 8


def suits_half_precision_units(work: Work) -> bool:
    return min(work.inputs, work.outputs) >= _LANES and work.multiplications >= _SMALL


def is_large_product(rows: int, weights: int) -> bool:
    """Whether a dense layer repays packing its weights, and the call."""
    # Weights that outgrow the cache take longer to pack.
    return rows >= (256 if weights <= 2**20 else 512) and rows * weights >= 2**24


def objection(work: Work) -> str | None:
    """Why XLA should keep the work, if it should."""
    geometry = work.geometry
    if geometry.overflows_xla:
        return None
    # XLA pays for each group as if it were the whole.
    if work.instances * work.multiplications * geometry.groups < TINY:
        return "too small to repay a custom call"
    if geometry.rank == 0:
        weights = work.inputs * work.outputs
        depths = {Direction.FORWARD: work.inputs, Direction.INPUT_GRAD: work.outputs}
        # Longer sums go to oneDNN, which needs more rows to overtake XLA.
        is_ours = depths.get(work.direction, 0) <= _DEEPEST_POINTWISE
        is_large = work.pixels >= 2048 or (is_ours and is_large_product(work.pixels, weights))
        return None if is_large else "XLA's matmul is as fast on so few rows"
    if geometry.groups > 1 or work.instances > 1:
        return None
    if work.taps == 1 and work.pixels < 8:
        return "XLA is as fast on so few pixels"
    # Our gradients win by less than transposing a channels-first input costs.
    no_gain = work.direction is Direction.FORWARD or geometry.filter_first
    if work.taps == 1 and work.outputs < _LANES and no_gain:
        return "XLA is as fast with so few output channels"
    expands = work.taps == 1 and work.outputs >= 32 * work.inputs
    if expands and geometry.filter_first and work.direction is Direction.FORWARD:
        return "transposing the result to channels-first takes longer than computing it"
    # XLA has a fast path of its own for one channel, though not for channels-last images.
    images = geometry.rank > 1 and not geometry.filter_first
    if work.inputs == work.outputs == 1 and (work.direction is Direction.FILTER_GRAD or not images):
        return "a single channel leaves our vectors empty"
    return None
