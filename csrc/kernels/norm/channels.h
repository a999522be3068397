// The four passes that batch and group norm are made of. Each sees its arrays as
// [problems, rows, channels, inner], and has coefficients or sums of shape [problems, channels].
#pragma once

#include <cstdint>

#include "runtime/activation.h"
#include "runtime/array.h"
#include "runtime/isa.h"

namespace jax_mkl::norm {

struct ChannelShape {
  int64_t problems, rows, channels, inner;
};

// The most columns in a tile, and how many arrays of that many floats a worker needs.
inline constexpr int64_t kMostColumns = 1024;
inline constexpr int64_t kColumnArrays = 5;
// The most lines of a tile, which are few enough to sum in float32.
inline constexpr int64_t kMostLines = 256;
// This many lines are swept together, so that a column's coefficients and sums stay in registers.
inline constexpr int64_t kLinesTogether = 4;

// One task's part of one problem.
struct Tile {
  int64_t offset;       // Of its first element.
  int64_t origin;       // The offset of the problem's first element in the tile's first channel.
  int64_t coefficient;  // The index of its first channel in [problems, channels].
  int64_t row;          // The index of its first row in [problems, rows].
  int64_t rows, channels, inner;
  int64_t ahead;  // How many elements ahead to prefetch.
  // With 0, each run of `inner` elements is swept on its own. Otherwise the vectors lie across
  // channels, and this many whole rows are laid side by side to fill them.
  int64_t fold;
  float* columns;   // kColumnArrays * kMostColumns floats.
  double* sums[2];  // Zeros, to which each channel's sums are added.
};

// With centred = x - mean, the activation's input is centred * gain + bias (+ residual).
struct ChannelArrays {
  ChannelShape shape;
  DType dtype;
  Activation activation{};
  const void* x = nullptr;
  const void* dy = nullptr;
  const void* residual = nullptr;
  const void* y = nullptr;  // Tells where a clamp was active, in place of `residual`.
  const float* mean = nullptr;
  const float* gain = nullptr;
  const float* bias = nullptr;
  const float* constant = nullptr;
  const float* slope = nullptr;
  const void* addend = nullptr;
  void* out = nullptr;
  // How much longer the rows of these two are than those of x. Tiles must then have a fold of 1.
  int64_t addend_skew = 0, out_skew = 0;
};

// Moves the sums of `count` values and of their squares to an origin that is `distance` lower.
inline void AddMoments(double count, double distance, double sum, double squares, double& total,
                       double& total_squares) {
  total += sum + count * distance;
  total_squares += squares + distance * (2 * sum + count * distance);
}

// Below, g is dy times the activation's derivative.
template <Isa>
struct ChannelLoops {
  // The sums of x - origin and of its square. A channel's origin is its first element, or 0 if that
  // is not finite; it is written to `origins`, if given.
  static void Moments(const ChannelArrays& arrays, const Tile& tile, float* origins);
  // out = the activation's output.
  static void Affine(const ChannelArrays& arrays, const Tile& tile);
  // The sums of g and of g * centred, and out = g if there is an `out`.
  static void GradSums(const ChannelArrays& arrays, const Tile& tile);
  // out = g * gain (+ constant + slope * centred) (+ addend). The activation must be a clamp.
  static void InputGrad(const ChannelArrays& arrays, const Tile& tile);
};

}  // namespace jax_mkl::norm
