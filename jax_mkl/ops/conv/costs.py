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


# The channels that fill the widest vector.
_LANES = 16
# Below this many multiplications, oneDNN's few microseconds of dispatch outweigh its kernel.
_SMALL = 1_500_000
# And below this many, XLA's inlined code is done before a custom call has found its plan.
_TINY = 2_000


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


def choose_method(work: Work) -> Method:
    widest = max(work.inputs, work.outputs)
    if work.geometry.groups > 1 and widest <= _LANES // 2:
        return Method.CHANNELWISE
    if work.multiplications * max(_LANES // max(work.outputs, 1), 1) < _SMALL:
        return Method.MATMUL
    # oneDNN's kernels slow down with the number of ways in which a row can meet the padding.
    if max(work.geometry.window.shape, default=1) >= 16 and work.outputs >= _LANES:
        return Method.MATMUL
    if work.direction is Direction.FORWARD:
        # With few pixels the filter is best read where it lies, which only our loops do.
        in_place = not work.geometry.filter_first and work.outputs % _LANES == 0
        prefers_loops = in_place and work.pixels <= 192
    elif work.direction is Direction.INPUT_GRAD:
        # oneDNN puts the input channels in its lanes. Our loops put the whole window there.
        prefers_loops = (
            work.inputs < _LANES and work.taps > 1 and work.outputs >= 2 * work.inputs + 2
        )
    else:
        # Gathering a window is repaid by the output channels that it is multiplied into.
        simple = work.geometry.groups == 1 and (work.taps == 1 or work.strided)
        prefers_loops = work.outputs >= (_LANES + 1 if simple else 3 * _LANES)
    return Method.MATMUL if prefers_loops else Method.ONEDNN


def prefers_adjoint(work: Work) -> bool:
    """Whether to swap the roles of input and output, to fill the lanes with input channels."""
    narrow = work.outputs <= _LANES // 2 and work.inputs >= 2 * _LANES
    plain = work.geometry.groups == 1 and not work.strided
    return narrow and plain and work.taps > 1 and work.multiplications >= _SMALL // 8


def suits_half_precision_units(work: Work) -> bool:
    return min(work.inputs, work.outputs) >= _LANES and work.multiplications >= _SMALL


def objection(work: Work) -> str | None:
    """Why XLA should keep the work, if it should."""
    if work.instances * work.multiplications < _TINY:
        return "too small to repay a custom call"
    if work.geometry.rank == 0 and work.pixels < 2048:
        return "XLA's matmul is as fast on so few rows"
    if work.geometry.groups == work.inputs == work.outputs == work.instances == 1:
        long = max(work.geometry.window.shape, default=1) > 64
        if work.direction is Direction.FILTER_GRAD or (
            long and work.direction is Direction.FORWARD
        ):
            return "a single channel leaves our vectors empty"
    return None
