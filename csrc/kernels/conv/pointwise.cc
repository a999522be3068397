#include "kernels/conv/pointwise.h"

#include <algorithm>
#include <utility>

#include "kernels/conv/epilogue.h"
#include "kernels/conv/matmul.h"

namespace jax_mkl::conv {
namespace {

constexpr int64_t kBlockBytes = 448 << 10;
// A deeper panel would not stay in the second-level cache even alone.
constexpr int64_t kDeepest = 3072;
// Below this, the forward direction is better off reading the filter where it lies.
constexpr int64_t kFewestPixels = 2 * kTilePixels + 1;
constexpr int64_t kMultiplicationsPerTask = 8 << 20;

Panels PanelsOf(const Problem& p) {
  const int64_t depth = p.source_channels(), columns = p.result_channels();
  const int64_t width = WidthFor(columns);
  return {depth, depth, 1, columns, width, width, {p.source_stride()}, {p.result_stride()}};
}

// Each worker packs the block that it is about to use, which leaves that in its own cache. Its
// tasks follow each other down the pixels, so it seldom has to pack another.
class Pointwise final : public Kernel {
 public:
  Pointwise(const Problem& p, int threads)
      : problem_(p),
        panels_(PanelsOf(p)),
        pixels_(p.batch * p.input_pixels()),
        staged_(p.dtype != DType::kF32 || !p.activation.is_clamp()) {
    const int64_t most = std::max<int64_t>(kBlockBytes / 4 / panels_.panel_size(), 1);
    block_panels_ = PieceSize(panels_.count(), most, 1);
    blocks_ = CeilDiv(panels_.count(), block_panels_);
    const int64_t block_size = block_panels_ * panels_.panel_size();
    const int64_t wanted = std::min(kMultiplicationsPerTask / block_size, pixels_ / (8 * threads));
    task_pixels_ = RoundUp(std::clamp<int64_t>(wanted, 1, 4096), kRowMultiple);
    packed_ = ReserveFloats(block_size, threads);
    held_ = Reserve(sizeof(int64_t), threads);
    wide_ = ReserveFloats((p.dtype != DType::kF32) * kRowMultiple * panels_.rows, threads);
    sums_ = ReserveFloats(staged_ * kRowMultiple * block_panels_ * panels_.width, threads);
  }

  std::string name() const override { return "pointwise_" + LoopsName(); }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    for (int worker = 0; worker < threads.count(); ++worker)
      *held_.in<int64_t>(scratch, worker) = -1;
    const int64_t per_block = CeilDiv(pixels_, task_pixels_);
    threads.For(blocks_ * per_block, [&](int64_t task, int worker) {
      const Range block = Range::Piece(panels_.count(), block_panels_, task / per_block);
      if (std::exchange(*held_.in<int64_t>(scratch, worker), block.begin) != block.begin) {
        Pack(buffers.factor, block, packed_.in(scratch, worker));
      }
      RunTask(buffers, Range::Piece(pixels_, task_pixels_, task % per_block), block, scratch,
              worker);
    });
  }

 private:
  void Pack(const void* filter, Range block, float* packed) const {
    // A few rows of every panel at a time, so that the plain filter is read in long stretches.
    constexpr int64_t kRows = 64;
    for (int64_t piece = 0; piece * kRows < panels_.rows; ++piece) {
      for (int64_t panel = block.begin; panel < block.end; ++panel) {
        JAX_MKL_DISPATCH(PanelLoops, Pack)
        (panels_, problem_.dtype, filter, panel, Range::Piece(panels_.rows, kRows, piece),
         packed + (panel - block.begin) * panels_.panel_size());
      }
    }
  }

  void RunTask(const Buffers& buffers, Range pixels, Range block, std::byte* scratch,
               int worker) const {
    const int64_t depth = panels_.rows, step = staged_ ? kRowMultiple : pixels.size();
    const Range channels{block.begin * panels_.width, panels_.ColumnsOf(block.end - 1).end};
    float* sums = staged_ ? sums_.in(scratch, worker) : nullptr;
    for (int64_t first = pixels.begin; first < pixels.end; first += step) {
      const Range some{first, std::min(first + step, pixels.end)};
      const void* source = Advance(buffers.source, first * depth, problem_.dtype);
      if (problem_.dtype != DType::kF32) {
        Widen(problem_.dtype, source, some.size() * depth, wide_.in(scratch, worker));
        source = wide_.in(scratch, worker);
      }
      JAX_MKL_DISPATCH(PointwiseLoops, Multiply)
      (problem_, buffers,
       {static_cast<const float*>(source), packed_.in(scratch, worker), depth, panels_.width, some,
        channels, sums});
      if (sums) Finish(problem_, buffers, {sums, block.size() * panels_.width, some, channels});
    }
  }

  Problem problem_;
  Panels panels_;
  int64_t pixels_;
  bool staged_;
  int64_t block_panels_, blocks_, task_pixels_;
  Region packed_, held_, wide_, sums_;
};

}  // namespace

std::unique_ptr<Kernel> PlanPointwise(const Problem& problem, const Threads& threads) {
  const bool few = problem.forward() && problem.batch * problem.input_pixels() < kFewestPixels;
  if (!problem.pointwise() || problem.groups > 1 || few || problem.source_channels() > kDeepest) {
    return nullptr;
  }
  return std::make_unique<Pointwise>(problem, threads.count());
}

}  // namespace jax_mkl::conv
