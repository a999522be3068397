// Where the windows of a problem lie in its input. Nothing is gathered: pixels whose windows have
// the same taps inside the input form a class, and a class is one matrix product.
#pragma once

#include "kernels/conv/blocks.h"

namespace jax_mkl::conv {

// A longer spread has too many classes.
inline constexpr int64_t kLongestSpread = 64;

class Windows {
 public:
  // Output positions along one axis, a spread apart, that have the same taps inside the input.
  struct Span {
    int64_t first, count;
    int64_t first_tap, taps;
    int64_t source, source_step;  // What the first tap reads for the first position, and the next.
  };

  struct Class {
    std::array<const Span*, 3> spans;
    Range rows;  // Of Sorted's lists.
  };

  // For each pixel of a stretch: its place in the stretch, and the pixel that its first tap reads.
  struct Sorted {
    std::vector<Class> classes;
    std::vector<int64_t> places, sources;
  };

  explicit Windows(const Problem& problem);

  // In the input as the microkernel reads it, where a step is four bytes.
  int64_t pixel_bytes() const { return block_ * gemm::kStepBytes; }
  int64_t StepOffset(int64_t step) const {
    return (step / block_ * problem_.input_pixels() * block_ + step % block_) * gemm::kStepBytes;
  }

  int64_t Classes(int axis) const { return std::ssize(spans_[axis]); }
  int64_t classes() const { return Classes(0) * Classes(1) * Classes(2); }
  // The share of all taps that read the input.
  double inside() const { return inside_; }

  void Sort(Range pixels, Sorted& sorted) const;
  // The rows of `block` that a class multiplies, with offsets from its first tap's first step.
  void FindSegments(const Class& some, const Block& block, int64_t tap_rows,
                    std::vector<gemm::Segment>& segments) const;

  // Some bytes of each pixel of `input` that the windows of `pixels` are the first to read.
  void Fetch(Range pixels, const void* input, int64_t pixel_bytes, Range bytes,
             gemm::Lookahead& lookahead) const;

 private:
  int64_t Frontier(int64_t pixel) const;

  Problem problem_;
  int64_t block_, image_stride_;
  double inside_ = 1;
  std::array<std::vector<Span>, 3> spans_;
  // Between the taps of a span, and between the positions that they read.
  std::array<int64_t, 3> tap_step_, gap_;
};

}  // namespace jax_mkl::conv
