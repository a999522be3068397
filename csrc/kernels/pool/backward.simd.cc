// Each input element collects from the windows over it, instead of each window scattering. Tiles
// then never overlap, sums stay in float32, and a workspace's contents never become an address.
#include <numeric>

#include "kernels/pool/loops.h"
#include "kernels/pool/workspace_simd.h"

namespace jax_mkl::pool {
namespace {

using namespace simd;

// Which outputs of a row each input column of a tile collects from, worked out once per tile.
class Collector {
 public:
  Collector(const Problem& problem, Range columns, std::byte* scratch)
      : channels_(problem.channels),
        columns_(columns.size()),
        outputs_(problem.width.OutputsOver(columns)),
        by_lane_(channels_ < kLanes && problem.width.dilation == 1) {
    const Axis& axis = problem.width;
    const int64_t common = std::gcd(axis.stride, axis.dilation);
    output_step_ = axis.dilation / common * channels_;
    tap_step_ = static_cast<int32_t>(axis.stride / common);

    const int64_t staged = StagedLanes((BackwardSpan(axis, columns_) + 1) * channels_);
    const int64_t row = StagedLanes(columns_ * channels_);
    gradients = reinterpret_cast<float*>(scratch);
    shares = gradients + staged;
    sums = shares + staged;
    taps = reinterpret_cast<int32_t*>(sums + row);
    first_output_ = taps + staged;
    first_tap_ = first_output_ + row;
    output_count_ = first_tap_ + row;

    int64_t entry = 0;
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      Range over = axis.OutputsOver({column, column + 1});
      int64_t tap = column - axis.Start(over.begin), count = over.size();
      if (axis.dilation > 1) {
        for (; over.size() > 0 && tap % axis.dilation != 0; ++over.begin) tap -= axis.stride;
        tap /= axis.dilation;
        count = CeilDiv(over.size(), axis.dilation / common);
      }
      most_outputs_ = std::max(most_outputs_, static_cast<int32_t>(count));
      const int64_t first = over.begin - outputs_.begin;
      for (int64_t channel = 0; channel < (by_lane_ ? channels_ : 1); ++channel, ++entry) {
        first_output_[entry] = static_cast<int32_t>(by_lane_ ? first * channels_ + channel : first);
        first_tap_[entry] = count > 0 ? static_cast<int32_t>(tap) : 0;
        output_count_[entry] = static_cast<int32_t>(count);
      }
    }
  }

  Range outputs() const { return outputs_; }

  // Sets or adds to `row` what the staged gradients give it: with kSelects, only through the
  // staged taps.
  template <bool kSelects>
  void Collect(float* row, bool first) const {
    if (by_lane_) return CollectByLane<kSelects>(row, first);
    const Collector self = *this;  // A copy, which the compiler knows that no store changes.
    for (int64_t column = 0; column < self.columns_; ++column, row += self.channels_) {
      const int64_t start = self.first_output_[column] * self.channels_;
      const int32_t first_tap = self.first_tap_[column], outputs = self.output_count_[column];
      ForVectors(self.channels_, [&](int64_t channel, int count) JAX_MKL_INLINE_LAMBDA {
        F32 sum = first ? F32{} : Load(row + channel, count);
        int64_t at = start + channel;
        for (int32_t i = 0; i < outputs; ++i, at += self.output_step_) {
          const F32 more = sum + Load(self.gradients + at);
          sum = !kSelects                                                ? more
                : Load(self.taps + at) == first_tap - i * self.tap_step_ ? more
                                                                         : sum;
        }
        Store(row + channel, sum, count);
      });
    }
  }

  // Staged by the caller, for the elements of outputs().
  float* gradients;
  float* shares;
  int32_t* taps;
  float* sums;  // Room for one row of the tile.

 private:
  // With few channels a vector spans several columns, whose outputs lie within two vectors.
  template <bool kSelects>
  void CollectByLane(float* row, bool first) const {
    const Collector self = *this;
    const auto narrow = static_cast<int32_t>(channels_);
    const int32_t staged_size = static_cast<int32_t>(outputs_.size()) * narrow;
    const int32_t advance = kLanes % narrow;
    int32_t channel = 0;  // That of the vector's first lane.
    ForVectors(columns_ * narrow, [&](int64_t offset, int count) JAX_MKL_INLINE_LAMBDA {
      int32_t at = self.first_output_[offset] - channel;
      const I32 picks = (Load(self.first_output_ + offset, count) - at) & (2 * kLanes - 1);
      const I32 outputs = Load(self.output_count_ + offset, count);
      U32 tap = (U32)Load(self.first_tap_ + offset, count);
      F32 sum = first ? F32{} : Load(row + offset, count);
      for (int32_t i = 0; i < self.most_outputs_ && at < staged_size; ++i, at += narrow) {
        const auto read = [&](const auto* from) JAX_MKL_INLINE_LAMBDA {
          return Permute(Load(from + at), Load(from + at + kLanes), picks);
        };
        const F32 more = sum + read(self.gradients);
        if constexpr (kSelects) {
          sum = (outputs > i) & ((U32)read(self.taps) == tap) ? more : sum;
          tap -= static_cast<uint32_t>(self.tap_step_);
        } else {
          sum = outputs > i ? more : sum;
        }
      }
      Store(row + offset, sum, count);
      channel += channel + advance < narrow ? advance : advance - narrow;
    });
  }

  int64_t channels_, columns_;
  Range outputs_;
  bool by_lane_;
  int64_t output_step_;
  int32_t tap_step_, most_outputs_ = 0;
  int32_t *first_output_, *first_tap_, *output_count_;
};

// Calls body(output, tap) for each window along `axis` that has a tap on `input`.
template <class Body>
JAX_MKL_INLINE void ForWindowsOver(const Axis& axis, int64_t input, const Body& body) {
  const Range outputs = axis.OutputsOver({input, input + 1});
  for (int64_t output = outputs.begin; output < outputs.end; ++output) {
    const int64_t distance = input - axis.Start(output);
    if (axis.dilation > 1 && distance % axis.dilation != 0) continue;
    body(output, axis.dilation > 1 ? distance / axis.dilation : distance);
  }
}

template <class T, bool kSelects>
void SpreadTile(const Problem& problem, const Buffers& buffers, Tile tile, std::byte* scratch) {
  const Axis &depth = problem.depth, &height = problem.height;
  const int64_t channels = problem.channels, size = tile.columns.size() * channels;
  const Collector collector(problem, tile.columns, scratch);
  const Workspace workspace(problem, buffers);
  const Range outputs = collector.outputs();
  const int64_t staged_size = outputs.size() * channels;
  const T* const dy = static_cast<const T*>(buffers.small);
  float *const gradients = collector.gradients, *const shares = collector.shares;
  int32_t* const taps = collector.taps;
  for (int64_t output = outputs.begin; !kSelects && output < outputs.end; ++output) {
    std::fill_n(shares + (output - outputs.begin) * channels, channels,
                1.0f / static_cast<float>(problem.Divisor(problem.width, output)));
  }

  RowCursor at(tile.rows.begin, depth.input, height.input);
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row, at.Next()) {
    T* const dx = static_cast<T*>(buffers.large) + row * problem.input_row_size() +
                  tile.columns.begin * channels;
    float* const sums = std::is_same_v<T, float> ? reinterpret_cast<float*>(dx) : collector.sums;
    bool first = true;
    ForWindowsOver(depth, at.depth, [&](int64_t z, int64_t plane) JAX_MKL_INLINE_LAMBDA {
      ForWindowsOver(height, at.height, [&](int64_t y, int64_t line) JAX_MKL_INLINE_LAMBDA {
        const int64_t source =
            ((at.image * depth.output + z) * height.output + y) * problem.output_row_size() +
            outputs.begin * channels;
        if constexpr (kSelects) {
          const auto base =
              static_cast<uint32_t>((plane * height.window + line) * problem.width.window);
          ForVectors(staged_size, [=](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
            Store(gradients + i, Load(dy + source + i, count));
            Store(taps + i, (I32)((U32)workspace.Load(source + i, count) - base));
          });
          collector.Collect<true>(sums, first);
        } else {
          const float share =
              1.0f / static_cast<float>(problem.Divisor(depth, z) * problem.Divisor(height, y));
          ForVectors(staged_size, [=](int64_t i, int count) JAX_MKL_INLINE_LAMBDA {
            const F32 part = Load(dy + source + i, count) * (Load(shares + i) * share);
            Store(gradients + i, first ? part : part + Load(gradients + i));
          });
        }
        first = false;
      });
    });
    if (first) {
      std::memset(static_cast<void*>(dx), 0, size * sizeof(T));
      continue;
    }
    if (!kSelects) collector.Collect<false>(sums, true);
    if constexpr (!std::is_same_v<T, float>) {
      ForVectors(size, [=](int64_t i, int count)
                           JAX_MKL_INLINE_LAMBDA { Store(dx + i, Load(sums + i, count), count); });
    }
  }
}

template <class T>
void GatherTile(const Problem& problem, const Buffers& buffers, Tile tile) {
  const Axis &depth = problem.depth, &height = problem.height, &width = problem.width;
  const int64_t channels = problem.channels;
  const Workspace workspace(problem, buffers);
  const T* const input = static_cast<const T*>(buffers.large);
  T* const output = static_cast<T*>(buffers.small);
  // Trying every tap on a vector of channels beats decoding each offset, while the taps are few.
  const bool tries_all = problem.window_size() <= 8 * std::min<int64_t>(channels, kLanes);

  RowCursor at(tile.rows.begin, depth.output, height.output);
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row, at.Next()) {
    const Range planes = depth.Taps(at.depth), lines = height.Taps(at.height);
    for (int64_t column = tile.columns.begin; column < tile.columns.end; ++column) {
      const Range taps = width.Taps(column);
      const int64_t position = (row * width.output + column) * channels;
      const auto pixel = [&](int64_t plane, int64_t line, int64_t tap) {
        const int64_t z = at.image * depth.input + depth.Start(at.depth) + plane * depth.dilation;
        const int64_t y = z * height.input + height.Start(at.height) + line * height.dilation;
        return input + (y * width.input + width.Start(column) + tap * width.dilation) * channels;
      };
      if (tries_all) {
        ForVectors(channels, [&](int64_t channel, int count) JAX_MKL_INLINE_LAMBDA {
          const I32 offsets = workspace.Load(position + channel, count);
          F32 picked{};
          for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
            for (int64_t line = lines.begin; line < lines.end; ++line) {
              for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
                const auto offset =
                    static_cast<int32_t>((plane * height.window + line) * width.window + tap);
                picked =
                    offsets == offset ? Load(pixel(plane, line, tap) + channel, count) : picked;
              }
            }
          }
          Store(output + position + channel, picked, count);
        });
        continue;
      }
      for (int64_t channel = 0; channel < channels; ++channel) {
        const auto offset = static_cast<uint32_t>(workspace[position + channel]);
        const auto wide = static_cast<uint32_t>(width.window);
        const auto tall = static_cast<uint32_t>(height.window);
        const int64_t tap = offset % wide, line = offset / wide % tall,
                      plane = offset / wide / tall;
        const bool real = planes.contains(plane) && lines.contains(line) && taps.contains(tap);
        output[position + channel] = real ? pixel(plane, line, tap)[channel] : T{};
      }
    }
  }
}

}  // namespace

template <Isa kFor>
void BackwardLoops<kFor>::Spread(const Problem& problem, const Buffers& buffers, Tile tile,
                                 std::byte* scratch) {
  WithFloatType(problem.dtype, [&]<class T>(T) {
    (problem.selects() ? SpreadTile<T, true> : SpreadTile<T, false>)(problem, buffers, tile,
                                                                     scratch);
  });
}

template <Isa kFor>
void BackwardLoops<kFor>::Gather(const Problem& problem, const Buffers& buffers, Tile tile) {
  WithFloatType(problem.dtype, [&]<class T>(T) { GatherTile<T>(problem, buffers, tile); });
}

template struct BackwardLoops<simd::kIsa>;

}  // namespace jax_mkl::pool
