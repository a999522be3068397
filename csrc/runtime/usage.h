// What an implementation is asked to do, in the terms by which it is trusted and counted.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/array.h"

namespace jax_mkl {

// The kinds of shape that implementations have separate code for. A problem is a set of them.
using ShapeKinds = uint32_t;
inline constexpr ShapeKinds k1d = 1 << 0;
inline constexpr ShapeKinds k2d = 1 << 1;
inline constexpr ShapeKinds k3d = 1 << 2;
inline constexpr ShapeKinds kStrided = 1 << 3;
inline constexpr ShapeKinds kSkipping = 1 << 4;  // A stride is longer than the window.
inline constexpr ShapeKinds kDilated = 1 << 5;
inline constexpr ShapeKinds kPadded = 1 << 6;
inline constexpr ShapeKinds kShortAxis = 1 << 7;  // The input is shorter than the window.
inline constexpr ShapeKinds kOneColumn = 1 << 8;
inline constexpr ShapeKinds kThin = 1 << 9;     // The channels do not fill a vector.
inline constexpr ShapeKinds kRagged = 1 << 10;  // They end in part of one.
inline constexpr ShapeKinds kGrouped = 1 << 11;
inline constexpr ShapeKinds kDepthwise = 1 << 12;

ShapeKinds KindsOfRank(int64_t spatial_rank);
ShapeKinds KindsOfAxis(int64_t input, int64_t taps, int64_t stride, int64_t dilation, bool padded);
ShapeKinds KindsOfChannels(int64_t channels);
std::vector<std::string> NamesOf(ShapeKinds kinds);

// Whether a kernel is ours and not oneDNN's, by the name that its target describes it with.
inline bool IsOwnKernel(std::string_view name) { return name.find("loops") != name.npos; }

struct Usage {
  std::string_view operation;  // Such as "conv_filter_grad". A literal, or part of one.
  std::string implementation;  // Such as "jit_1x1:avx2".
  DType dtype = DType::kOther;
  ShapeKinds kinds = 0;
};

// One operation, implementation and dtype, with all the kinds of shape that it ran on.
struct Runs {
  Usage usage;
  int64_t count = 0;
};

// Runs are counted only under JAX_MKL_GUARD=1.
void CountRun(const Usage& usage);
// Gives the counts, and starts them again.
std::vector<Runs> TakeRuns();

}  // namespace jax_mkl
