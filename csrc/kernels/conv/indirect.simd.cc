#include "kernels/conv/indirect.h"

#include <algorithm>

#include "kernels/conv/matmul.h"
#include "runtime/simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

constexpr int kMostRows = 6, kFewestRows = 4;
constexpr int kWidth = PanelWidth(kIsa), kVectors = kWidth / kLanes;
constexpr int64_t kLineFloats = 16;

// Pixels of one class, as offsets into the source and the sums. Spare rows repeat the first.
struct Block {
  int count;
  int64_t sources[kMostRows], sums[kMostRows];
};

template <int kRows>
[[gnu::noinline]] void MultiplyBlock(const IndirectProduct& product,
                                     std::span<const PixelClass::Tap> taps, const Block& block,
                                     const Block& next) {
  const int64_t depth = product.depth, channels = product.problem.source_channels();
  F32 sums[kRows][kVectors] = {};
  for (size_t turn = 0; turn < taps.size(); ++turn) {
    const float* rows[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
      rows[r] = product.source + (block.sources[r] + taps[turn].shift * channels);
    const float* weights = product.panel + taps[turn].index * depth * kWidth;
    for (int64_t k = 0; k < depth;) {
      // What the next block reads for this tap.
#pragma GCC unroll 6
      for (int r = 0; r < kMostRows; ++r) {
        Prefetch(product.source,
                 (next.sources[r] + taps[turn].shift * channels + k) * sizeof(float));
      }
      for (const int64_t end = std::min(k + kLineFloats, depth); k < end; ++k, weights += kWidth) {
#pragma GCC unroll 6
        for (int r = 0; r < kRows; ++r) {
          for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][k] * Load(weights + v * kLanes);
        }
      }
    }
  }
  const bool accumulate = product.accumulate;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    if (r >= block.count) break;
    float* to = product.sums + block.sums[r];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Store(to + v * kLanes, accumulate ? Load(to + v * kLanes) + sums[r][v] : sums[r][v]);
    }
  }
}

// Deals out a class's pixels, image by image.
class Dealer {
 public:
  Dealer(const IndirectProduct& product, std::span<const PixelClass::Pixel> pixels)
      : pixels_(pixels),
        channels_(product.problem.source_channels()),
        source_pixels_(product.problem.source_pixels()),
        result_pixels_(product.problem.result_pixels()),
        left_(product.images * std::ssize(pixels)) {}

  Block Next() {
    // Two short blocks take less time than a whole one and a remnant.
    const bool splits = left_ > kMostRows && left_ <= 2 * kFewestRows;
    Block block{
        static_cast<int>(std::min<int64_t>(left_, splits ? kFewestRows : kMostRows)), {}, {}};
    for (int r = 0; r < block.count; ++r) {
      block.sources[r] = (image_ * source_pixels_ + pixels_[index_].source) * channels_;
      block.sums[r] = (image_ * result_pixels_ + pixels_[index_].result) * kWidth;
      if (++index_ < pixels_.size()) continue;
      index_ = 0;
      ++image_;
    }
    for (int r = block.count; r < kMostRows; ++r) block.sources[r] = block.sources[0];
    left_ -= block.count;
    return block;
  }

 private:
  std::span<const PixelClass::Pixel> pixels_;
  int64_t channels_, source_pixels_, result_pixels_, left_, image_ = 0;
  size_t index_ = 0;
};

}  // namespace

template <Isa kTarget>
void IndirectLoops<kTarget>::Multiply(const IndirectProduct& product) {
  for (const PixelClass& some : product.classes) {
    Dealer dealer(product, some.pixels);
    for (Block block = dealer.Next(), next; block.count > 0; block = next) {
      next = dealer.Next();
      (block.count > kFewestRows ? MultiplyBlock<kMostRows>
                                 : MultiplyBlock<kFewestRows>)(product, some.taps, block, next);
    }
  }
}

template struct IndirectLoops<kIsa>;

}  // namespace jax_mkl::conv
