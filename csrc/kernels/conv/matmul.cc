// The forward direction and the input's gradient as matrix products.
#include <algorithm>
#include <functional>
#include <numeric>

#include "kernels/conv/epilogue.h"
#include "kernels/conv/matmul_kernel.h"
#include "kernels/conv/pointwise.h"

namespace jax_mkl::conv {
namespace {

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

}  // namespace

std::unique_ptr<Kernel> PlanMatmul(const Problem& problem, const Threads& threads) {
  if (problem.direction == Direction::kFilterGrad) return PlanMatmulFilterGrad(problem, threads);
  if (auto kernel = PlanPointwise(problem, threads)) return kernel;
  if (problem.forward()) return std::make_unique<Forward>(problem, threads.count());
  return std::make_unique<InputGrad>(problem, threads.count());
}

}  // namespace jax_mkl::conv
