#include "kernels/conv/channelwise.h"

#include <algorithm>
#include <cstring>

namespace jax_mkl::conv {
namespace {

constexpr int64_t kRunsPerSegment = 32;
constexpr int64_t kTasksPerThread = 8;

ChannelwisePlan Describe(const Problem& p) {
  const bool adjoint = p.direction == Direction::kInputGrad;
  ChannelwisePlan plan{p, {}, adjoint ? p.outputs : p.inputs, adjoint ? p.inputs : p.outputs, 0, 0};

  const int64_t lanes = LanesOf(CurrentIsa());
  const int64_t width = plan.depthwise() ? 2 * lanes : lanes;
  plan.panels = ForwardPanels(p, 1, width / std::max(p.inputs, p.outputs) * plan.writes, width);
  if (adjoint) {
    plan.panels.rows = plan.panels.padded_rows = p.taps() * p.outputs;
    plan.panels.span_columns = p.input_channels();
    plan.panels.row_index = {p.tap_stride(), p.outputs, p.output_stride()};
    plan.panels.column_index = {p.outputs * p.output_stride(), p.inputs, p.input_stride()};
  }
  plan.panels.padded_rows += p.direction == Direction::kFilterGrad;

  const Axis& row = p.axes[2];
  plan.segment_length = kRunsPerSegment * RunLength(CurrentIsa()) * (adjoint ? row.stride : 1);
  plan.segments_per_row = CeilDiv(adjoint ? row.input : row.output, plan.segment_length);
  return plan;
}

class Channelwise final : public Kernel {
 public:
  Channelwise(const Problem& p, int threads) : plan_(Describe(p)) {
    const bool adjoint = p.direction == Direction::kInputGrad;
    const int64_t rows =
        adjoint ? p.axes[0].input * p.axes[1].input : p.axes[0].output * p.axes[1].output;
    segments_ = p.batch * rows * plan_.segments_per_row;
    int64_t tasks = threads == 1 ? 1 : threads * kTasksPerThread;
    if (filter_grad()) {
      // Each task clears and adds up a gradient of its own. Short sums also round less.
      const int64_t pixels = p.batch * p.output_pixels();
      tasks = std::clamp<int64_t>(pixels / 1024, threads, threads * kTasksPerThread);
    }
    tasks_ = std::min(tasks, segments_);
    panels_ = ReserveFloats(plan_.panels.size(), filter_grad() ? tasks_ : 1);
    zeros_ = ReserveFloats(std::max(p.input_channels(), p.output_channels()));
    taps_ = Reserve(p.taps() * sizeof(RunTap), threads);
    rows_ = Reserve(p.axes[0].taps * p.axes[1].taps * sizeof(WindowRow), threads);
  }

  std::string name() const override { return "channelwise_" + LoopsName(); }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    const DType dtype = plan_.problem.dtype;
    std::memset(zeros_.in(scratch), 0, zeros_.bytes);
    if (!filter_grad())
      PackFilter(threads, plan_.panels, dtype, buffers.factor, panels_.in(scratch));
    threads.For(tasks_, [&](int64_t task, int worker) {
      const ChannelwiseScratch own{panels_.in(scratch, filter_grad() ? task : 0),
                                   zeros_.in(scratch), taps_.in<RunTap>(scratch, worker),
                                   rows_.in<WindowRow>(scratch, worker)};
      if (filter_grad()) std::memset(own.panels, 0, panels_.bytes);
      JAX_MKL_DISPATCH(ChannelwiseLoops, Run)
      (plan_, buffers, own, Range::Part(segments_, tasks_, task));
    });
    if (filter_grad())
      UnpackGradient(threads, plan_.panels, dtype, panels_, tasks_, scratch, buffers);
  }

 private:
  bool filter_grad() const { return plan_.problem.direction == Direction::kFilterGrad; }

  ChannelwisePlan plan_;
  int64_t segments_, tasks_;
  Region panels_, zeros_, taps_, rows_;
};

}  // namespace

std::unique_ptr<Kernel> PlanChannelwise(const Problem& problem, const Threads& threads) {
  if (std::max(problem.inputs, problem.outputs) > LanesOf(CurrentIsa())) return nullptr;
  return std::make_unique<Channelwise>(problem, threads.count());
}

}  // namespace jax_mkl::conv
