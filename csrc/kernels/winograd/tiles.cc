#include "kernels/winograd/tiles.h"

#include <algorithm>

namespace jax_mkl::winograd {

Tiling::Tiling(const Problem& problem)
    : dtype(problem.dtype), batch(problem.batch), depth_taps(problem.axes[0].taps) {
  const bool adjoint = problem.direction == conv::Direction::kInputGrad;
  for (size_t i = 0; i < problem.axes.size(); ++i) {
    const Axis& axis = problem.axes[i];
    patched.size[i] = adjoint ? axis.output : axis.input;
    patched.padding[i] = adjoint ? axis.taps - 1 - axis.padding : axis.padding;
    tiled.size[i] = adjoint ? axis.input : axis.output;
    tiled.padding[i] = 0;
  }
  tiled.row_end = tiled.size[1];
  tiled.column_end = tiled.size[2];
  patched.row_end = std::min(patched.size[1], tiled.row_end + 2 - patched.padding[1]);
  patched.column_end = std::min(patched.size[2], tiled.column_end + 2 - patched.padding[2]);
  patched.channels = adjoint ? problem.outputs : problem.inputs;
  tiled.channels = adjoint ? problem.inputs : problem.outputs;
  rows = CeilDiv(tiled.size[1], kTile);
  columns = CeilDiv(tiled.size[2], kTile);
  filter_origin = adjoint ? (problem.taps() - 1) * problem.tap_stride() : 0;
  tap_stride = adjoint ? -problem.tap_stride() : problem.tap_stride();
  patched_stride = adjoint ? problem.output_stride() : problem.input_stride();
  tiled_stride = adjoint ? problem.input_stride() : problem.output_stride();
}

}  // namespace jax_mkl::winograd

namespace jax_mkl::conv {

std::unique_ptr<Kernel> PlanWinograd(const Problem& problem, const Threads& threads) {
  const auto dense = [](const Axis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  if (problem.groups > 1 || problem.axes[1].taps != 3 || problem.axes[2].taps != 3 ||
      !std::ranges::all_of(problem.axes, dense)) {
    return nullptr;
  }
  return problem.direction == Direction::kFilterGrad
             ? winograd::PlanFilterGrad(problem, threads.count())
             : winograd::PlanFiltering(problem, threads.count());
}

}  // namespace jax_mkl::conv
