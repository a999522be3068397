// The filter's gradient as a matrix product: the windows' transpose times dy.
#include <algorithm>
#include <numeric>

#include "kernels/conv/matmul_kernel.h"

namespace jax_mkl::conv {
namespace {

bool IsWorthSkippingPadding(const Problem& p) {
  if (p.taps() > Reached::kMostTaps || p.inputs < 32 || p.outputs < 32) return false;
  double share = 1;
  for (const Axis& axis : p.axes) {
    if (axis.dilation > 1 || axis.output > 4096) return false;
    int64_t inside = 0;
    for (int64_t at = 0; at < axis.output; ++at)
      inside += std::max<int64_t>(axis.TapsInside(at).size(), 0);
    share *= static_cast<double>(inside) / (axis.output * axis.taps);
  }
  // Looking up each pixel costs nearly a tenth more than stepping to it.
  return share < 0.88;
}

// A task sums one part of the pixels into one block of rows and columns of that part's gradient.
class FilterGrad final : public MatmulKernel {
 public:
  FilterGrad(const Problem& p, int threads) : MatmulKernel(p, FilterPanels(p), threads) {
    const int64_t rows = panels_.rows, tiles = CeilDiv(pixels_, kTilePixels);
    panels_.padded_rows = RoundUp(rows, kRowMultiple) + 1;
    const int64_t most_rows = std::max(kSumsBytes / 4 / block_columns_, kTileDepth);
    task_rows_ = PieceSize(rows, most_rows, kRowMultiple);
    row_blocks_ = CeilDiv(rows, task_rows_);
    const int64_t per_part = p.groups * blocks_ * row_blocks_;
    const int64_t for_threads =
        per_part >= kTasksPerThread * threads ? 1 : threads / std::gcd(per_part, threads);
    // More parts even out the threads' load, where they cost little to add up.
    const int64_t rounds = std::min(CeilDiv(kTasksPerThread * threads, per_part * for_threads),
                                    tiles / (16 * for_threads));
    parts_ = std::min(for_threads * std::max<int64_t>(rounds, 1), tiles);
    // Tasks that make whole sums write them out themselves, from memory that stays in cache.
    whole_ = parts_ == 1 && (!p.filter_first || p.taps() == 1);
    if (whole_) {
      panels_.padded_rows = task_rows_ + 1;
      gradients_ = ReserveFloats(panels_.padded_rows * block_columns_, threads);
    } else {
      gradients_ = ReserveFloats(panels_.size(), parts_);
    }
    dy_ = ReserveFloats(kTilePixels * block_columns_, threads);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    const int64_t per_group = blocks_ * row_blocks_, per_part = problem_.groups * per_group;
    threads.For(parts_ * per_part, [&](int64_t task, int worker) {
      const int64_t part = task / per_part, group = task % per_part / per_group;
      const Range columns = Block(task % per_group / row_blocks_);
      const Range rows = Range::Piece(panels_.rows, task_rows_, task % row_blocks_);
      float* gradient = whole_ ? gradients_.in(scratch, worker)
                               : gradients_.in(scratch, part) + PanelOffset(group, columns.begin) +
                                     rows.begin * panels_.width;
      const Range all = Range::Part(pixels_, parts_, part);
      for (int64_t first = all.begin; first < all.end; first += kTilePixels) {
        const Range pixels{first, std::min(first + kTilePixels, all.end)};
        const Share share{group, pixels, rows, columns, first > all.begin, gradient};
        AddTile(buffers, share, tile_.in(scratch, worker), dy_.in(scratch, worker));
      }
      if (whole_) WriteOut(buffers, group, rows, columns, gradient);
    });
    if (!whole_)
      UnpackGradient(threads, panels_, problem_.dtype, gradients_, parts_, scratch, buffers);
  }

 private:
  struct Share {
    int64_t group;
    Range pixels, rows, columns;
    bool accumulate;
    float* gradient;  // Where these rows start in the first panel of these columns.
  };

  // Some of the channels of an array with one pixel for each of the output's.
  Upcoming Columns(const void* image, int64_t channels, Range pixels, Range columns) const {
    const int64_t count = std::min(pixels.end, pixels_) - pixels.begin;
    if (count <= 0) return {};
    const int64_t size = SizeOf(problem_.dtype), length = columns.size() * size;
    const auto* first =
        static_cast<const std::byte*>(image) + (pixels.begin * channels + columns.begin) * size;
    if (columns.size() == channels) return {first, first + count * length};
    return {first, first + length, count - 1, length, channels * size};
  }

  Lookahead NextTile(const Buffers& buffers, const Share& share) const {
    if (problem_.groups > 1) return {};
    const Range pixels = After(share.pixels);
    const Upcoming dy = Columns(buffers.factor, problem_.outputs, pixels, share.columns);
    const Upcoming x = problem_.pointwise()
                           ? Columns(buffers.source, problem_.inputs, pixels, share.rows)
                           : NewlyRead(InputWindows(0), buffers.source, pixels);
    // A step multiplies two dozen vectors, or fewer.
    const int64_t steps =
        CeilDiv(share.rows.size() * share.columns.size(), 24 * LanesOf(CurrentIsa()));
    return {{dy, x},
            std::clamp<int64_t>(2 * (dy.bytes() + x.bytes()) / (steps * kTilePixels), 24, 64)};
  }

  void FindReached(Range pixels, Reached& reached) const {
    reached.taps = problem_.taps();
    reached.channels = problem_.inputs;
    std::fill_n(reached.counts, reached.taps, 0);
    const auto& [depth, height, width] = problem_.axes;
    for (int64_t row = 0; row < pixels.size(); ++row) {
      const int64_t pixel = pixels.begin + row, line = pixel / width.output;
      const Range ws = width.TapsInside(pixel % width.output),
                  hs = height.TapsInside(line % height.output);
      const Range ds = depth.TapsInside(line / height.output % depth.output);
      const Reached::Step step{static_cast<uint32_t>(row * kTileStride * 4),
                               static_cast<uint32_t>(row * panels_.width * 4)};
      for (int64_t d = ds.begin; d < ds.end; ++d) {
        for (int64_t h = hs.begin; h < hs.end; ++h) {
          const int64_t first = (d * height.taps + h) * width.taps;
          for (int64_t tap = first + ws.begin; tap < first + ws.end; ++tap)
            reached.steps[tap][reached.counts[tap]++] = step;
        }
      }
    }
  }

  void AddTile(const Buffers& buffers, const Share& share, float* tile, float* dy) const {
    const int64_t width = panels_.width, depth = share.pixels.size();
    for (int64_t panel = 0; panel * width < share.columns.size(); ++panel) {
      const int64_t first = share.columns.begin + panel * width;
      const Range columns{first, std::min(first + width, share.columns.end)};
      float* gathered = dy + panel * kTilePixels * width;
      Gather(OutputPixels(share.group), buffers.factor, share.pixels, columns, gathered, width);
      if (!buffers.bias_grad || share.rows.begin > 0) continue;
      float* total = share.gradient + (panel + 1) * panels_.panel_size() - width;
      if (!share.accumulate) std::fill_n(total, width, 0.0f);
      JAX_MKL_DISPATCH(MatmulLoops, AddRows)(gathered, depth, width, columns.size(), total);
    }
    Lookahead lookahead = NextTile(buffers, share);
    Reached reached;
    if (skips_padding_) FindReached(share.pixels, reached);
    const int64_t step = PieceSize(share.rows.size(), kTileDepth, kRowMultiple);
    for (int64_t first = share.rows.begin; first < share.rows.end; first += step) {
      const Range rows{first, std::min(first + step, share.rows.end)};
      Gather(InputWindows(share.group), buffers.source, share.pixels, rows, tile);
      reached.first_column = first;
      JAX_MKL_DISPATCH(MatmulLoops, Multiply)
      ({tile, true, rows.size(), depth, share.columns.size(), dy, width, width, kTilePixels * width,
        share.gradient + (first - share.rows.begin) * width, width, panels_.panel_size(),
        share.accumulate, lookahead, skips_padding_ ? &reached : nullptr});
    }
  }

  void WriteOut(const Buffers& buffers, int64_t group, Range rows, Range columns,
                const float* gradient) const {
    const int64_t first = group * panels_.per_span() + columns.begin / panels_.width;
    // A few rows of every panel at a time, so that the result is written in long stretches.
    constexpr int64_t kRows = 32;
    for (int64_t row = rows.begin; row < rows.end; row += kRows) {
      for (int64_t panel = 0; panel * panels_.width < columns.size(); ++panel) {
        JAX_MKL_DISPATCH(PanelLoops, Unpack)
        (panels_, problem_.dtype, {gradient + panel * panels_.panel_size(), rows.begin},
         first + panel, {row, std::min(row + kRows, rows.end)}, buffers);
      }
    }
  }

  const bool skips_padding_ = IsWorthSkippingPadding(problem_);
  bool whole_;
  int64_t task_rows_, row_blocks_, parts_;
  Region gradients_, dy_;
};

}  // namespace

std::unique_ptr<Kernel> PlanMatmulFilterGrad(const Problem& problem, const Threads& threads) {
  return std::make_unique<FilterGrad>(problem, threads.count());
}

}  // namespace jax_mkl::conv
