#include "kernels/conv/narrow.h"

#include <algorithm>

namespace jax_mkl::conv {
namespace {

constexpr int64_t kLanes = LanesOf(Isa::kAvx512);
constexpr int64_t kPixelsPerTask = 512;

class Narrow final : public Kernel {
 public:
  explicit Narrow(const Problem& p)
      : plan_{p, p.axes, 0}, panels_(SourcePanels(p, p.source_channels(), kLanes)) {
    for (Axis& axis : plan_.axes) {
      if (!p.forward())
        axis = {axis.output, axis.input, axis.taps, 1, 1, axis.taps - 1 - axis.padding};
    }
    plan_.run = PieceSize(plan_.axes[2].output, kLongestNarrowRun, kNarrowRunStep);
    filter_ = ReserveFloats(panels_.size());
  }

  std::string name() const override { return "narrow_" + LoopsName(); }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    PackFilter(threads, panels_, DType::kF32, buffers.factor, filter_.in(scratch));
    const auto& [depth, height, width] = plan_.axes;
    const int64_t rows = plan_.problem.batch * depth.output * height.output;
    const int64_t task_rows =
        std::min(CeilDiv(kPixelsPerTask, width.output), CeilDiv(rows, 4 * threads.count()));
    threads.For(CeilDiv(rows, task_rows), [&](int64_t task, int) {
      JAX_MKL_DISPATCH(NarrowLoops, Run)(plan_, buffers, filter_.in(scratch),
                                         Range::Piece(rows, task_rows, task));
    });
  }

 private:
  NarrowPlan plan_;
  Panels panels_;
  Region filter_;
};

}  // namespace

std::unique_ptr<Kernel> PlanNarrow(const Problem& p, const Threads& threads) {
  const auto plain = [](const Axis& axis) { return axis.stride == 1 && axis.dilation == 1; };
  const Axis& width = p.axes[2];
  // A task is whole rows, so there must be enough of them to share out.
  const bool rows =
      width.output >= 12 && p.batch * p.output_pixels() >= 8 * threads.count() * width.output;
  const bool fits = CurrentIsa() == Isa::kAvx512 && p.direction != Direction::kFilterGrad &&
                    p.dtype == DType::kF32 && p.groups == 1 && width.taps == kNarrowTaps &&
                    std::ranges::all_of(p.axes, plain) && p.result_channels() <= kLanes;
  return fits && rows && p.source_channels() >= kLanes / 2 ? std::make_unique<Narrow>(p) : nullptr;
}

}  // namespace jax_mkl::conv
