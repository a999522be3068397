#include "kernels/conv/indirect.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "kernels/conv/epilogue.h"
#include "kernels/conv/matmul.h"

namespace jax_mkl::conv {
namespace {

// The rows of a panel that stay in the second-level cache, beside a task's source and sums.
constexpr int64_t kPanelRows = 1152;
constexpr int64_t kLargestImage = 1024;
constexpr int64_t kMostTaps = 64;

// Sorts the positions along one axis of the result. Shifts and sources count positions too.
std::vector<PixelClass> ClassesAlong(const Axis& axis, bool forward) {
  std::map<std::vector<int64_t>, PixelClass> classes;
  for (int64_t at = 0; at < (forward ? axis.output : axis.input); ++at) {
    const int64_t source = forward ? at * axis.stride : (at + axis.padding) / axis.stride;
    std::vector<int64_t> indices;
    std::vector<PixelClass::Tap> taps;
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const int64_t reach = tap * axis.dilation - axis.padding;
      if (!forward && (at - reach) % axis.stride != 0) continue;
      const int64_t read = forward ? source + reach : (at - reach) / axis.stride;
      if (read < 0 || read >= (forward ? axis.input : axis.output)) continue;
      indices.push_back(tap);
      taps.push_back({tap, read - source});
    }
    classes[indices].taps = taps;
    classes[indices].pixels.push_back({at, source});
  }
  std::vector<PixelClass> sorted;
  for (auto& entry : classes) sorted.push_back(std::move(entry.second));
  return sorted;
}

std::vector<PixelClass> ClassesOf(const Problem& p) {
  std::vector<PixelClass> classes{{{{0, 0}}, {{0, 0}}}};
  for (const Axis& axis : p.axes) {
    const int64_t results = p.forward() ? axis.output : axis.input;
    const int64_t sources = p.forward() ? axis.input : axis.output;
    const std::vector<PixelClass> along = ClassesAlong(axis, p.forward());
    for (const PixelClass& outer : std::exchange(classes, {})) {
      for (const PixelClass& inner : along) {
        PixelClass& both = classes.emplace_back();
        for (const auto& a : outer.taps) {
          for (const auto& b : inner.taps) {
            both.taps.push_back({a.index * axis.taps + b.index, a.shift * sources + b.shift});
          }
        }
        for (const auto& a : outer.pixels) {
          for (const auto& b : inner.pixels) {
            both.pixels.push_back({a.result * results + b.result, a.source * sources + b.source});
          }
        }
      }
    }
  }
  return classes;
}

// A task makes one panel's channels for some images, from a few of the source's channels at a time.
class Indirect final : public Kernel {
 public:
  Indirect(const Problem& p, int threads)
      : problem_(p),
        classes_(ClassesOf(p)),
        depth_(PieceSize(p.source_channels(), std::max<int64_t>(kPanelRows / p.taps(), 16), 16)),
        panels_(CeilDiv(p.result_channels(), width_)) {
    // A panel that is packed again for each task needs more pixels to repay that.
    const int64_t wanted = depth_ < p.source_channels() ? 800 : 400;
    const int64_t sets = CeilDiv(p.batch * p.output_pixels(), wanted);
    sets_ = std::min(RoundUp(sets, threads / std::gcd(panels_, threads)), p.batch);
    packed_ = ReserveFloats(p.taps() * depth_ * width_, threads);
    held_ = Reserve(sizeof(int64_t), threads);
    sums_ = ReserveFloats(CeilDiv(p.batch, sets_) * p.result_pixels() * width_, threads);
  }

  std::string name() const override { return "indirect_" + LoopsName(); }
  int64_t tasks() const { return panels_ * sets_; }

  // The share of the rows of a block of registers that are put to use.
  double occupancy() const {
    double used = 0, paid = 0;
    for (const PixelClass& some : classes_) {
      const int64_t rows = problem_.batch / sets_ * std::ssize(some.pixels);
      used += rows * some.taps.size();
      paid += std::max<int64_t>(RoundUp(rows, 2), 4) * some.taps.size();
    }
    return used / std::max(paid, 1.0);
  }

  // oneDNN is faster unless much of the work is skipped, or the sums are long and the vectors wide.
  bool beats_onednn() const {
    int64_t taken = 0;
    for (const PixelClass& some : classes_)
      taken += std::ssize(some.pixels) * std::ssize(some.taps);
    const int64_t sum_length = taken * problem_.source_channels() / problem_.result_pixels();
    return taken <= 0.92 * problem_.output_pixels() * problem_.taps() ||
           (CurrentIsa() == Isa::kAvx512 && sum_length >= 256);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    for (int worker = 0; worker < threads.count(); ++worker)
      *held_.in<int64_t>(scratch, worker) = -1;
    const int64_t channels = problem_.source_channels();
    threads.For(tasks(), [&](int64_t task, int worker) {
      const Range columns = Range::Piece(problem_.result_channels(), width_, task / sets_);
      const Range images = Range::Part(problem_.batch, sets_, task % sets_);
      const float* source = static_cast<const float*>(buffers.source) +
                            images.begin * problem_.source_pixels() * channels;
      float *packed = packed_.in(scratch, worker), *sums = sums_.in(scratch, worker);
      for (int64_t piece = 0; piece * depth_ < channels; ++piece) {
        const Range some = Range::Piece(channels, depth_, piece);
        const int64_t id = columns.begin * channels + some.begin;
        if (std::exchange(*held_.in<int64_t>(scratch, worker), id) != id)
          Pack(buffers.factor, some, columns, packed);
        JAX_MKL_DISPATCH(IndirectLoops, Multiply)
        ({problem_, classes_, source + some.begin, images.size(), some.size(), packed, sums,
          piece > 0});
      }
      const int64_t pixels = problem_.result_pixels();
      Finish(problem_, buffers,
             {sums, width_, {images.begin * pixels, images.end * pixels}, columns});
    });
  }

 private:
  void Pack(const void* filter, Range channels, Range columns, float* packed) const {
    const Problem& p = problem_;
    const Panels panels = SourcePanels(p, channels.size(), width_);
    if (columns.size() < width_) std::fill_n(packed, panels.panel_size(), 0.0f);
    JAX_MKL_DISPATCH(PanelLoops, Pack)
    (panels, p.dtype, Advance(filter, channels.begin * p.source_stride(), p.dtype),
     columns.begin / width_, {0, panels.rows}, packed);
  }

  const int64_t width_ = PanelWidth(CurrentIsa());
  Problem problem_;
  std::vector<PixelClass> classes_;
  int64_t depth_, panels_, sets_;
  Region packed_, held_, sums_;
};

}  // namespace

std::unique_ptr<Kernel> PlanIndirect(const Problem& p, const Threads& threads) {
  const int64_t channels = p.result_channels();
  const bool fills_panels = 8 * RoundUp(channels, PanelWidth(CurrentIsa())) <= 9 * channels;
  const auto near = [](const Axis& axis) {
    return 0 <= axis.padding && axis.padding < axis.extent();
  };
  const bool fits = p.direction != Direction::kFilterGrad && p.dtype == DType::kF32 &&
                    p.groups == 1 && !p.pointwise() && (p.taps() > 1 || !p.forward()) &&
                    p.taps() <= kMostTaps && p.output_pixels() <= kLargestImage &&
                    p.input_pixels() <= 4 * kLargestImage && std::ranges::all_of(p.axes, near);
  // With fewer pixels the filter is best not packed at all.
  const bool repays = p.source_channels() >= 32 && p.batch * p.output_pixels() > 2 * kTilePixels;
  if (!fits || !fills_panels || !repays) return nullptr;
  auto kernel = std::make_unique<Indirect>(p, threads.count());
  if (p.method == Method::kOneDnn && !kernel->beats_onednn()) return nullptr;
  const bool balanced = 8 * RoundUp(kernel->tasks(), threads.count()) <= 9 * kernel->tasks();
  return balanced && kernel->occupancy() >= 0.9 ? std::move(kernel) : nullptr;
}

}  // namespace jax_mkl::conv
