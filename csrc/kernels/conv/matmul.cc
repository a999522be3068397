#include "kernels/conv/matmul.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "kernels/conv/epilogue.h"
#include "kernels/conv/pointwise.h"

namespace jax_mkl::conv {
namespace {

// The columns of a product that one gathered tile is multiplied into.
constexpr int64_t kBlockColumns = 512;
// What a task keeps adding to should stay in the second-level cache.
constexpr int64_t kSumsBytes = 384 << 10;
constexpr int64_t kTasksPerThread = 4;

class MatmulKernel : public Kernel {
 public:
  std::string name() const override { return "matmul_" + LoopsName(); }

 protected:
  MatmulKernel(const Problem& problem, const Panels& panels, int threads)
      : problem_(problem),
        panels_(panels),
        pixels_(problem.batch * problem.output_pixels()),
        block_columns_(PieceSize(panels.span_columns, kBlockColumns / panels.width * panels.width,
                                 panels.width)),
        blocks_(CeilDiv(panels.span_columns, block_columns_)),
        tile_(ReserveFloats(kTilePixels * kTileStride, threads)) {}

  static Panels FilterPanels(const Problem& p) {
    return ForwardPanels(p, p.groups, WidthFor(p.outputs), WidthFor(p.outputs));
  }

  Windows InputWindows(int64_t group) const {
    return {problem_.axes, problem_.groups, problem_.inputs, group};
  }

  Windows OutputPixels(int64_t group) const {
    return {{Axis{}, Axis{}, Axis{pixels_, pixels_}}, problem_.groups, problem_.outputs, group};
  }

  Range Block(int64_t index) const {
    return Range::Piece(panels_.span_columns, block_columns_, index);
  }

  int64_t PanelOffset(int64_t group, int64_t column) const {
    return (group * panels_.per_span() + column / panels_.width) * panels_.panel_size();
  }

  void Gather(const Windows& windows, const void* image, Range pixels, Range columns, float* tile,
              int64_t stride = kTileStride) const {
    JAX_MKL_DISPATCH(MatmulLoops, Gather)
    (windows, problem_.dtype, image, pixels, columns, tile, stride);
  }

  // The part of an array that the windows of `pixels` read and those of earlier pixels do not.
  Upcoming NewlyRead(const Windows& windows, const void* image, Range pixels) const {
    const auto frontier = [&](int64_t pixel) {
      int64_t rest = std::min(pixel, pixels_ - 1), position = 0, scale = 1;
      for (const Axis& axis : windows.axes | std::views::reverse) {
        const int64_t last = rest % axis.output * axis.stride + axis.extent() - 1 - axis.padding;
        position += std::clamp<int64_t>(last, 0, axis.input - 1) * scale;
        rest /= axis.output;
        scale *= axis.input;
      }
      const int64_t elements = (position + rest * scale) * windows.groups * windows.channels;
      return static_cast<const std::byte*>(Advance(image, elements, problem_.dtype));
    };
    const std::byte* begin = frontier(pixels.begin);
    return {begin, windows.groups > 1 ? begin : std::max(begin, frontier(pixels.end))};
  }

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

  static Range After(Range pixels) { return {pixels.end, pixels.end + pixels.size()}; }

  // The matrix that windows are multiplied by, from some column on.
  struct Factor {
    const float* data;
    int64_t row_stride, panel_stride;
  };

  Factor Packed(const float* packed, int64_t group, Range columns) const {
    return {packed + PanelOffset(group, columns.begin), panels_.width, panels_.panel_size()};
  }

  void Multiply(const Windows& windows, const void* image, Range pixels, Factor factor,
                int64_t columns, Upcoming written, float* tile, float* product) const {
    Lookahead lookahead{{written, NewlyRead(windows, image, After(pixels))}};
    const int64_t depth = PieceSize(panels_.rows, kTileDepth, 1);
    for (int64_t first = 0; first < panels_.rows; first += depth) {
      const Range rows{first, std::min(first + depth, panels_.rows)};
      Gather(windows, image, pixels, rows, tile);
      JAX_MKL_DISPATCH(MatmulLoops, Multiply)
      ({tile, false, pixels.size(), rows.size(), columns, factor.data + first * factor.row_stride,
        panels_.width, factor.row_stride, factor.panel_stride, product, product_stride(),
        panels_.width, first > 0, lookahead});
    }
  }

  // Not a power of two, which would crowd the rows into a few sets of the cache.
  int64_t product_stride() const { return block_columns_ | 16; }

  Problem problem_;
  Panels panels_;
  int64_t pixels_, block_columns_, blocks_;
  Region tile_;
};

class Forward final : public MatmulKernel {
 public:
  Forward(const Problem& p, int threads)
      : MatmulKernel(p, FilterPanels(p), threads),
        // Packing costs a pass over the filter, which few pixels do not repay.
        packs_(pixels_ > 2 * kTilePixels || p.dtype != DType::kF32 || p.filter_first ||
               p.outputs % LanesOf(CurrentIsa()) != 0) {
    // Threads share the columns before they share a tile, so that each reads less of the filter.
    const int64_t tiles = CeilDiv(pixels_, kTilePixels);
    if (tiles < kTasksPerThread * threads && tiles % threads != 0) {
      const int64_t blocks = RoundUp(blocks_, threads / std::gcd(p.groups, threads));
      block_columns_ = RoundUp(CeilDiv(p.outputs, blocks), panels_.width);
      blocks_ = CeilDiv(p.outputs, block_columns_);
    }
    const int64_t even_tiles = RoundUp(tiles, threads / std::gcd(p.groups * blocks_, threads));
    tile_pixels_ = RoundUp(CeilDiv(pixels_, even_tiles), kRowMultiple / 2);
    packed_ = ReserveFloats(packs_ * panels_.size());
    product_ = ReserveFloats(kTilePixels * product_stride(), threads);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    if (packs_) PackFilter(threads, panels_, problem_.dtype, buffers.factor, packed_.in(scratch));
    const int64_t per_tile = problem_.groups * blocks_;
    threads.For(CeilDiv(pixels_, tile_pixels_) * per_tile, [&](int64_t task, int worker) {
      const Range pixels = Range::Piece(pixels_, tile_pixels_, task / per_tile);
      const int64_t group = task % per_tile / blocks_;
      const Range columns = Block(task % blocks_);
      const int64_t first = group * problem_.outputs + columns.begin;
      const Factor factor = packs_ ? Packed(packed_.in(scratch), group, columns)
                                   : Factor{static_cast<const float*>(buffers.factor) + first,
                                            problem_.output_channels(), panels_.width};
      const Upcoming written =
          per_tile == 1 ? NewlyRead(OutputPixels(0), buffers.result, pixels) : Upcoming{};
      float* product = product_.in(scratch, worker);
      Multiply(InputWindows(group), buffers.source, pixels, factor, columns.size(), written,
               tile_.in(scratch, worker), product);
      Finish(problem_, buffers,
             {product, product_stride(), pixels, {first, first + columns.size()}});
    });
  }

 private:
  bool packs_;
  int64_t tile_pixels_;
  Region packed_, product_;
};

// A task owns a stretch of the result: some whole images, or a band of one. It scatters every
// window that touches the stretch, so neighbouring bands repeat a little of each other's work.
class InputGrad final : public MatmulKernel {
 public:
  InputGrad(const Problem& p, int threads)
      : MatmulKernel(p, AdjointPanels(p), threads),
        outer_(*std::find_if_not(p.axes.begin(), p.axes.end() - 1, std::mem_fn(&Axis::trivial))),
        packed_(ReserveFloats(panels_.size())),
        product_(ReserveFloats(kTilePixels * product_stride(), threads)) {
    const int64_t image_size = p.input_pixels() * p.input_channels();
    const int64_t overlap = std::max<int64_t>(outer_.extent() - outer_.stride, 0);
    const int64_t for_cache =
        std::min({image_size * 4 / kSumsBytes, outer_.input / (16 * overlap + 1),
                  p.output_pixels() / kTilePixels});
    const int64_t for_threads = p.batch >= 4 * threads ? 1 : threads / std::gcd(p.batch, threads);
    bands_ = std::min(RoundUp(std::max<int64_t>(for_cache, 1), for_threads), outer_.input);
    const int64_t images = std::min(CeilDiv(kTasksPerThread * kTilePixels, p.output_pixels()),
                                    std::max<int64_t>(p.batch / threads, 1));
    image_sets_ =
        bands_ > 1 ? p.batch : std::min(RoundUp(CeilDiv(p.batch, images), threads), p.batch);
    const int64_t largest =
        CeilDiv(p.batch, image_sets_) * CeilDiv(outer_.input, bands_) * (image_size / outer_.input);
    sums_ = ReserveFloats(p.dtype == DType::kF32 ? 0 : largest, threads);
  }

  void Run(const Threads& threads, const Buffers& buffers, std::byte* scratch) const override {
    PackFilter(threads, panels_, problem_.dtype, buffers.factor, packed_.in(scratch));
    threads.For(image_sets_ * bands_, [&](int64_t task, int worker) {
      const Range images = Range::Part(problem_.batch, image_sets_, task / bands_);
      const Range band = Range::Part(outer_.input, bands_, task % bands_);
      const Range owned = Pixels(images, band, outer_.input, problem_.input_pixels());
      const Range sources = Pixels(images, Touching(band), outer_.output, problem_.output_pixels());
      RunTask(buffers, owned, sources, scratch, worker);
    });
  }

 private:
  // A row for each output channel, and a column for each tap and input channel.
  static Panels AdjointPanels(const Problem& p) {
    const int64_t columns = p.taps() * p.inputs, width = WidthFor(columns);
    return {p.outputs,
            p.outputs,
            p.groups,
            columns,
            width,
            width,
            {p.output_stride()},
            {p.outputs * p.output_stride(), p.taps(), p.tap_stride(), p.inputs, p.input_stride()}};
  }

  static Range Pixels(Range images, Range band, int64_t axis_size, int64_t image_pixels) {
    const int64_t slice = image_pixels / axis_size;
    return {images.begin * image_pixels + band.begin * slice,
            (images.end - 1) * image_pixels + band.end * slice};
  }

  // The output positions whose windows reach into a band.
  Range Touching(Range band) const {
    const auto first_from = [&](int64_t start) {
      const int64_t padded = std::max<int64_t>(start + outer_.padding, 0);
      return std::min(CeilDiv(padded, outer_.stride), outer_.output);
    };
    return {first_from(band.begin - outer_.extent() + 1), first_from(band.end)};
  }

  void RunTask(const Buffers& buffers, Range owned, Range sources, std::byte* scratch,
               int worker) const {
    const int64_t channels = problem_.input_channels();
    const Range kept{owned.begin * channels, owned.end * channels};
    float* sums = problem_.dtype == DType::kF32 ? static_cast<float*>(buffers.result) + kept.begin
                                                : sums_.in(scratch, worker);
    std::fill_n(sums, kept.size(), 0.0f);
    float* product = product_.in(scratch, worker);
    for (int64_t first = sources.begin; first < sources.end; first += kTilePixels) {
      const Range pixels{first, std::min(first + kTilePixels, sources.end)};
      for (int64_t group = 0; group < problem_.groups; ++group) {
        for (int64_t block = 0; block < blocks_; ++block) {
          Multiply(OutputPixels(group), buffers.source, pixels,
                   Packed(packed_.in(scratch), group, Block(block)), Block(block).size(), {},
                   tile_.in(scratch, worker), product);
          JAX_MKL_DISPATCH(MatmulLoops, Scatter)
          (InputWindows(group), product, product_stride(), pixels, Block(block), sums, kept);
        }
      }
    }
    if (NeedsFinish(problem_, buffers))
      Finish(problem_, buffers, {sums, channels, owned, {0, channels}});
  }

  Axis outer_;
  Region packed_, product_, sums_;
  int64_t bands_, image_sets_;
};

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

std::unique_ptr<Kernel> PlanMatmul(const Problem& problem, const Threads& threads) {
  if (problem.direction == Direction::kFilterGrad) {
    return std::make_unique<FilterGrad>(problem, threads.count());
  }
  if (auto kernel = PlanPointwise(problem, threads)) return kernel;
  if (problem.forward()) return std::make_unique<Forward>(problem, threads.count());
  return std::make_unique<InputGrad>(problem, threads.count());
}

}  // namespace jax_mkl::conv
