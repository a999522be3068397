#include "kernels/resize/loops.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/machine.h"
#include "runtime/transpose_simd.h"

namespace jax_mkl::resize {
namespace {

using namespace simd;

constexpr int kMostVectors = 4;
// From this length on, memset is the quickest way to clear a line.
constexpr int64_t kLongLine = 512;

// A line is taken kVectors vectors at a time. Its last vectors overlap those before them, since a
// masked store is slow on some processors. With kVectors = 0 it is shorter than one vector.
template <int kVectors, bool kStreams, class In, class Out>
void Sum(const Matrix& matrix, const Block& block, const Lines& from, const Lines& to,
         int64_t length) {
  constexpr int kCount = std::max(kVectors, 1);
  const int lanes = kVectors ? kLanes : static_cast<int>(length) & (kLanes - 1);
  const int64_t width = std::min<int64_t>(kCount * kLanes, length);
  const auto offset = [=](int v) { return v == kCount - 1 ? width - lanes : v * kLanes; };
  const int64_t* starts = matrix.starts();
  const Tap* taps = matrix.taps();
  const In* in = reinterpret_cast<const In*>(from.data);
  Out* out = reinterpret_cast<Out*>(to.data);
  const int64_t in_stride = from.stride, out_stride = to.stride, origin = block.inputs.begin;

  const auto sum = [=](int64_t output, int64_t at, Out* line) JAX_MKL_INLINE_LAMBDA {
    std::array<F32, kCount> sums{};
    const Tap *tap = taps + starts[output], *end = taps + starts[output + 1];
    if (tap != end) {
      const In* source = in + (tap->input - origin) * in_stride + at;
      for (int v = 0; v < kCount; ++v) sums[v] = Load(source + offset(v), lanes);
      // A copy keeps denormal numbers, which XLA's threads flush in arithmetic.
      if (std::bit_cast<uint32_t>(tap->weight) != std::bit_cast<uint32_t>(1.0f)) {
        asm volatile("");  // Keeps the branch, which Clang would replace with a product with 1.
        for (int v = 0; v < kCount; ++v) sums[v] *= tap->weight;
      }
      while (++tap != end) {
        source = in + (tap->input - origin) * in_stride + at;
        const F32 weight = Splat(tap->weight);
        for (int v = 0; v < kCount; ++v) {
          sums[v] = MultiplyAdd(Load(source + offset(v), lanes), weight, sums[v]);
        }
      }
    }
    for (int v = 0; v < kCount; ++v) {
      if constexpr (kStreams) {
        native::Stream(line + at + offset(v), sums[v]);
      } else {
        Store(line + at + offset(v), sums[v], lanes);
      }
    }
  };

  const Range outputs = block.outputs;
  if (length == width) {
    for (int64_t i = outputs.begin; i < outputs.end; ++i, out += out_stride) sum(i, 0, out);
    return;
  }
  for (int64_t i = outputs.begin; i < outputs.end; ++i, out += out_stride) {
    if (!kStreams && starts[i] == starts[i + 1] && length >= kLongLine) {
      std::memset(static_cast<void*>(out), 0, length * sizeof(Out));
      continue;
    }
    for (int64_t at = 0; at < length; at += width) sum(i, std::min(at, length - width), out);
  }
}

using SumFunction = decltype(&Sum<0, false, float, float>);

SumFunction SumFor(const Lines& from, const Lines& to, int64_t length, bool streams) {
  constexpr int64_t kLine = kCacheLineBytes / sizeof(float);
  const bool writes_whole_lines = reinterpret_cast<uintptr_t>(to.data) % kCacheLineBytes == 0 &&
                                  to.stride % kLine == 0 && length % kLine == 0;
  if (native::kCanStream && streams && writes_whole_lines && length >= kMostVectors * kLanes &&
      from.dtype == DType::kF32 && to.dtype == DType::kF32) {
    return Sum<kMostVectors, true, float, float>;
  }
  const int64_t vectors = length < kLanes ? 0 : EvenPart(CeilDiv(length, kLanes), kMostVectors);
  SumFunction function = nullptr;
  WithFloatType(from.dtype, [&]<class In>(In) {
    WithFloatType(to.dtype, [&]<class Out>(Out) {
      // No call has both half types.
      if constexpr (std::is_same_v<In, Out> || sizeof(In) + sizeof(Out) > 4) {
        constexpr std::array<SumFunction, kMostVectors + 1> kFunctions = {
            Sum<0, false, In, Out>, Sum<1, false, In, Out>, Sum<2, false, In, Out>,
            Sum<3, false, In, Out>, Sum<4, false, In, Out>};
        function = kFunctions[vectors];
      }
    });
  });
  return function;
}

// Calls body(offset, count) over [0, length). Only a length below one vector gives a partial one.
template <class Body>
JAX_MKL_INLINE void ForOverlappingVectors(int64_t length, const Body& body) {
  if (length < kLanes) return body(0, static_cast<int>(length) & (kLanes - 1));
  for (int64_t at = 0; at < length; at += kLanes) body(std::min(at, length - kLanes), kLanes);
}

// Up to kLanes rows become the lanes of one vector for each of their elements.
template <class T>
void Interleave(const T* data, int64_t stride, std::span<const int64_t> rows, int64_t length,
                float* vectors, int64_t pitch) {
  std::array<const T*, kLanes> lines;
  for (size_t i = 0; i < kLanes; ++i) lines[i] = data + rows[std::min(i, rows.size() - 1)] * stride;
  ForOverlappingVectors(length, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    std::array<F32, kLanes> square;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = Load(lines[i] + at, count);
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) Store(vectors + (at + i) * pitch, square[i]);
    }
  });
}

template <class T>
void Deinterleave(const float* vectors, int64_t pitch, T* data, int64_t stride, int64_t rows,
                  int64_t length) {
  ForOverlappingVectors(length, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
    std::array<F32, kLanes> square;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < count ? Load(vectors + (at + i) * pitch) : F32{};
    }
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < rows) Store(data + i * stride + at, square[i], count);
    }
  });
}

}  // namespace

template <Isa kTarget>
void Loops<kTarget>::SumLines(const Matrix& matrix, const Block& block, const Lines& from,
                              const Lines& to, int64_t length, bool streams) {
  SumFor(from, to, length, streams)(matrix, block, from, to, length);
  if (streams) native::FinishStreaming();
}

template <Isa kTarget>
void Loops<kTarget>::SumPixels(const Matrix& matrix, const Block& block, const Lines& from,
                               std::span<const int64_t> rows, const Lines& to, int64_t channels,
                               float* scratch, bool streams) {
  if (channels >= kLanes) {
    const Lines in{from.dtype, from.data, channels}, out{to.dtype, to.data, channels};
    const SumFunction sum = SumFor(in, out, channels, streams);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      sum(matrix, block, in.From(0, rows[i] * from.stride), out.From(0, i * to.stride), channels);
    }
    if (streams) native::FinishStreaming();
    return;
  }
  const int64_t in_length = block.inputs.size() * channels;
  const int64_t out_length = block.outputs.size() * channels;
  // Enough that each tap is applied to several vectors.
  const int64_t most_rows =
      std::clamp<int64_t>(kMostVectors / channels * kLanes, kLanes, kRowsAtOnce);
  for (const Range some : Pieces({0, std::ssize(rows)}, most_rows, kLanes)) {
    const int64_t pitch = RoundUp(some.size(), kLanes), pixel = pitch * channels;
    float *inputs = scratch, *outputs = scratch + in_length * pitch;
    for (int64_t lane = 0; lane < pitch; lane += kLanes) {
      WithFloatType(from.dtype, [&]<class T>(T) {
        Interleave(reinterpret_cast<const T*>(from.data), from.stride,
                   rows.first(some.end).subspan(some.begin + lane), in_length, inputs + lane,
                   pitch);
      });
    }
    SumLines(matrix, block, Lines::Of(inputs, pixel), Lines::Of(outputs, pixel), pixel, false);
    for (int64_t lane = 0; lane < pitch; lane += kLanes) {
      WithFloatType(to.dtype, [&]<class T>(T) {
        Deinterleave(outputs + lane, pitch, reinterpret_cast<T*>(to.From(some.begin + lane).data),
                     to.stride, some.size() - lane, out_length);
      });
    }
  }
}

template struct Loops<simd::kIsa>;

}  // namespace jax_mkl::resize
