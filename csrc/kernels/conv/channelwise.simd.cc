#include "kernels/conv/channelwise.h"

#include <span>

#include "kernels/conv/epilogue_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

constexpr int kRun = RunLength(kIsa);

// Pixels of one row that use the same taps: of the result, or of dy for the filter's gradient.
struct PixelRun {
  int64_t first_pixel, step;
  int length;
  std::span<const RunTap> taps;
};

// Cuts segments into runs, and finds what each tap reads for them.
class Walker {
 public:
  Walker(const ChannelwisePlan& plan, const void* source, const ChannelwiseScratch& scratch)
      : plan_(plan),
        axes_(plan.problem.axes),
        adjoint_(plan.problem.direction == Direction::kInputGrad),
        pixel_bytes_(plan.reads * plan.problem.groups * SizeOf(plan.problem.dtype)),
        source_(reinterpret_cast<uintptr_t>(source)),
        scratch_(scratch) {}

  template <class Body>
  void ForRuns(Range segments, const Body& body) {
    const int64_t length = Written(axes_[2]), step = adjoint_ ? axes_[2].stride : 1;
    for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
      const int64_t row = segment / plan_.segments_per_row;
      const int64_t begin = segment % plan_.segments_per_row * plan_.segment_length;
      const int64_t end = std::min(begin + plan_.segment_length, length);
      FindRows(row);
      for (int64_t start = begin; start < end; start += kRun * step) {
        for (int64_t first = start; first < std::min(start + step, end); ++first) {
          const bool whole = first + (kRun - 1) * step < end;
          const int count = whole ? kRun : static_cast<int>(CeilDiv(end - first, step));
          body(PixelRun{row * length + first, step, count, FindTaps(first, count)});
        }
      }
    }
  }

 private:
  static constexpr int64_t kBetweenPixels = INT64_MIN / 2;

  int64_t Written(const Axis& axis) const { return adjoint_ ? axis.input : axis.output; }
  int64_t Read(const Axis& axis) const { return adjoint_ ? axis.output : axis.input; }

  // The position that `tap` reads for the written position `at`. It may lie outside the source.
  int64_t Position(const Axis& axis, int64_t at, int64_t tap) const {
    const int64_t shift = tap * axis.dilation - axis.padding;
    if (!adjoint_) return at * axis.stride + shift;
    if (axis.stride == 1) return at - shift;
    if (axis.stride == 2) return (at - shift) & 1 ? kBetweenPixels : (at - shift) >> 1;
    return (at - shift) % axis.stride ? kBetweenPixels : (at - shift) / axis.stride;
  }

  void FindRows(int64_t row) {
    const auto& [depth, height, width] = axes_;
    const int64_t plane = row / Written(height), at_height = row % Written(height);
    const int64_t image = plane / Written(depth), at_depth = plane % Written(depth);
    row_count_ = 0;
    for (int64_t i = 0; i < depth.taps; ++i) {
      const int64_t d = Position(depth, at_depth, i);
      if (d < 0 || d >= Read(depth)) continue;
      for (int64_t j = 0; j < height.taps; ++j) {
        const int64_t h = Position(height, at_height, j);
        if (h < 0 || h >= Read(height)) continue;
        scratch_.rows[row_count_++] = {((image * Read(depth) + d) * Read(height) + h) * Read(width),
                                       (i * height.taps + j) * width.taps};
      }
    }
  }

  std::span<const RunTap> FindTaps(int64_t first, int count) const {
    // Unsigned, so that one comparison covers both ends and addresses may wrap.
    typedef uint64_t Words __attribute__((vector_size(kRun * sizeof(uint64_t))));
    const Axis& width = axes_[2];
    const uint64_t size = Read(width), step = adjoint_ ? 1 : width.stride;
    Words lanes{};
    for (int lane = 0; lane < kRun; ++lane) lanes[lane] = lane;
    const Words steps = lanes * step, byte_steps = steps * pixel_bytes_;
    const Words zeros = Words{} + reinterpret_cast<uintptr_t>(scratch_.zeros);
    const Words limits = lanes < static_cast<uint64_t>(count) ? Words{} + size : Words{};
    RunTap* next = scratch_.taps;
    for (int64_t tap = 0; tap < width.taps; ++tap) {
      const int64_t position = Position(width, first, tap);
      if (position >= Read(width) || position + (count - 1) * static_cast<int64_t>(step) < 0)
        continue;
      const auto inside = steps + static_cast<uint64_t>(position) < limits;
      for (const WindowRow& row : std::span(scratch_.rows, row_count_)) {
        const uint64_t start = source_ + (row.first_pixel + position) * pixel_bytes_;
        const Words addresses = inside ? byte_steps + start : zeros;
        std::memcpy(next->pixels, &addresses, sizeof(addresses));
        next++->index = row.first_tap + tap;
      }
    }
    return {scratch_.taps, next};
  }

  const ChannelwisePlan& plan_;
  const std::array<Axis, 3> axes_;
  const bool adjoint_;
  const uint64_t pixel_bytes_, source_;
  const ChannelwiseScratch scratch_;
  int64_t row_count_ = 0;
};

// The channels that one pass over a run's taps covers.
struct Block {
  float* panel;
  int64_t first_read, first_written;
  int read_count, written_count;  // In each vector.
};

// With kMixes, a lane sums over its group's channels, which are picked from one loaded vector.
template <class T>
class Runner {
 public:
  Runner(const ChannelwisePlan& plan, const Buffers& buffers, const ChannelwiseScratch& scratch)
      : plan_(plan),
        buffers_(buffers),
        scratch_(scratch),
        channels_(plan.panels.span_columns),
        read_channels_(plan.problem.groups * plan.reads),
        panel_size_(plan.panels.panel_size()) {
    for (int lane = 0; lane < plan.panels.columns && lane < kLanes; ++lane) {
      group_starts_[lane] = static_cast<int32_t>(lane / plan.writes * plan.reads);
    }
    if (!adjoint_) {
      fetched_rows_ = std::min<int64_t>(plan.problem.axes[1].stride, 2);
      fetched_pixels_ *= std::min<int64_t>(plan.problem.axes[2].stride, 2);
    }
    const int64_t groups_per_vector = plan.panels.columns / plan.writes;
    reads_per_vector_ = static_cast<int>(groups_per_vector * plan.reads);
  }

  template <bool kGradient>
  [[gnu::noinline]] void Run(const PixelRun& run) const {
    const auto pass = [&]<int kVectors, bool kMixes>(const Block& block) JAX_MKL_INLINE_LAMBDA {
      FetchNextRun<kVectors>(run, block);
      if constexpr (kGradient) {
        Accumulate<kVectors, kMixes>(run, block);
      } else {
        Apply<kVectors, kMixes>(run, block);
      }
    };
    float* panel = scratch_.panels;
    int64_t at = 0;
    if (plan_.depthwise()) {
      for (; at + 2 * kLanes <= channels_; at += 2 * kLanes, panel += panel_size_) {
        pass.template operator()<2, false>({panel, at, at, kLanes, kLanes});
      }
      for (; at < channels_; at += kLanes, panel += kLanes) {
        const int count = static_cast<int>(std::min<int64_t>(channels_ - at, kLanes));
        pass.template operator()<1, false>({panel, at, at, count, count});
      }
      return;
    }
    const int64_t columns = plan_.panels.columns;
    for (int64_t read = 0; at < channels_; at += columns, read += reads_per_vector_) {
      pass.template operator()<1, true>(
          {panel, read, at, static_cast<int>(std::min<int64_t>(read_channels_ - read, kLanes)),
           static_cast<int>(std::min(channels_ - at, columns))});
      panel += panel_size_;
    }
  }

 private:
  JAX_MKL_INLINE static F32 Read(const void* pixel, int64_t channel, int count) {
    return Load(static_cast<const T*>(pixel) + channel, count);
  }

  // Passes read pixels side by side, a pattern that the processor does not follow. Only the
  // window's lowest rows are new to the cache.
  template <int kVectors>
  JAX_MKL_INLINE void FetchNextRun(const PixelRun& run, const Block& block) const {
    for (int64_t i = 0; i < fetched_rows_ && i < std::ssize(run.taps); ++i) {
      const RunTap& tap = adjoint_ ? run.taps[i] : run.taps.end()[-1 - i];
      const T* first = static_cast<const T*>(tap.pixels[0]) + block.first_read;
      for (int64_t r = fetched_pixels_; r < 2 * fetched_pixels_; ++r) {
        for (int v = 0; v < kVectors; ++v)
          Prefetch(first, (r * read_channels_ + v * kLanes) * sizeof(T));
      }
    }
  }

  template <int kVectors, bool kMixes>
  JAX_MKL_INLINE void Apply(const PixelRun& run, const Block& block) const {
    const Finisher<T> finisher(plan_.problem, buffers_);
    const int64_t reads = plan_.reads;
    F32 sums[kVectors][kRun];
    for (int v = 0; v < kVectors; ++v) {
      const F32 bias = finisher.Bias(block.first_written + v * kLanes, block.written_count);
      for (int r = 0; r < kRun; ++r) sums[v][r] = bias;
    }
    for (const RunTap& tap : run.taps) {
      if constexpr (kMixes) {
        F32 values[kRun];
#pragma GCC unroll 8
        for (int r = 0; r < kRun; ++r) {
          values[r] = Read(tap.pixels[r], block.first_read, block.read_count);
        }
        const float* weights = block.panel + tap.index * reads * kLanes;
        I32 index = group_starts_;
        for (int64_t j = 0; j < reads; ++j, index += 1) {
          const F32 weight = Load(weights + j * kLanes);
          for (int r = 0; r < kRun; ++r) sums[0][r] += Pick(values[r], index) * weight;
        }
      } else {
        const float* weights = block.panel + tap.index * 2 * kLanes;
#pragma GCC unroll 8
        for (int r = 0; r < kRun; ++r) {
          for (int v = 0; v < kVectors; ++v) {
            sums[v][r] += Read(tap.pixels[r], block.first_read + v * kLanes, block.read_count) *
                          Load(weights + v * kLanes);
          }
        }
      }
    }
    // Through a copy, since indexing `sums` by a variable would keep it out of registers.
    F32 done[kRun][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kRun; ++r) {
      for (int v = 0; v < kVectors; ++v) done[r][v] = sums[v][r];
    }
    int64_t offset = run.first_pixel * channels_ + block.first_written;
    const int64_t step = run.step * channels_;
#pragma GCC unroll 1
    for (int r = 0, length = run.length; r < length; ++r, offset += step) {
      for (int v = 0; v < kVectors; ++v) {
        finisher.Prefetch(offset + v * kLanes + kRun * step);
        finisher.Store(done[r][v], offset + v * kLanes, block.written_count);
      }
    }
  }

  template <int kVectors, bool kMixes>
  JAX_MKL_INLINE void Accumulate(const PixelRun& run, const Block& block) const {
    constexpr int kWidth = kMixes ? kLanes : 2 * kLanes;
    const int64_t reads = plan_.reads;
    const T* first = static_cast<const T*>(buffers_.factor) + run.first_pixel * channels_;
    F32 dy[kVectors][kRun];
#pragma GCC unroll 8
    for (int r = 0; r < kRun; ++r) {
      const void* pixel = r < run.length ? first + r * channels_ : scratch_.zeros;
      for (int v = 0; v < kVectors; ++v) {
        Prefetch(pixel, (kRun * channels_ + block.first_written + v * kLanes) * sizeof(T));
        dy[v][r] = Read(pixel, block.first_written + v * kLanes, block.written_count);
      }
    }
    // The run is summed before it meets the running total, in two chains that overlap.
    const auto add = [](float* total, const auto& term) JAX_MKL_INLINE_LAMBDA {
      F32 sums[2] = {term(0), term(1)};
#pragma GCC unroll 8
      for (int r = 2; r < kRun; ++r) sums[r % 2] += term(r);
      Store(total, Load(total) + (sums[0] + sums[1]));
    };
    for (int v = 0; v < kVectors && buffers_.bias_grad; ++v) {
      add(block.panel + panel_size_ - kWidth + v * kLanes,
          [&](int r) JAX_MKL_INLINE_LAMBDA { return dy[v][r]; });
    }
    for (const RunTap& tap : run.taps) {
      F32 values[kVectors][kRun];
#pragma GCC unroll 8
      for (int r = 0; r < kRun; ++r) {
        for (int v = 0; v < kVectors; ++v) {
          values[v][r] = Read(tap.pixels[r], block.first_read + v * kLanes, block.read_count);
        }
      }
      if constexpr (kMixes) {
        float* totals = block.panel + tap.index * reads * kWidth;
        I32 index = group_starts_;
        for (int64_t j = 0; j < reads; ++j, index += 1) {
          add(totals + j * kWidth,
              [&](int r) JAX_MKL_INLINE_LAMBDA { return Pick(values[0][r], index) * dy[0][r]; });
        }
      } else {
        float* totals = block.panel + tap.index * kWidth;
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          add(totals + v * kLanes,
              [&](int r) JAX_MKL_INLINE_LAMBDA { return values[v][r] * dy[v][r]; });
        }
      }
    }
  }

  const ChannelwisePlan& plan_;
  const Buffers buffers_;
  const ChannelwiseScratch scratch_;
  const int64_t channels_, read_channels_, panel_size_;
  const bool adjoint_ = plan_.problem.direction == Direction::kInputGrad;
  int64_t fetched_rows_ = 1, fetched_pixels_ = kRun;
  int reads_per_vector_;
  I32 group_starts_{};
};

template <class T>
void RunSegments(const ChannelwisePlan& plan, const Buffers& buffers,
                 const ChannelwiseScratch& scratch, Range segments) {
  const bool gradient = plan.problem.direction == Direction::kFilterGrad;
  const Runner<T> runner(plan, buffers, scratch);
  Walker(plan, buffers.source, scratch).ForRuns(segments, [&](const PixelRun& run) {
    gradient ? runner.template Run<true>(run) : runner.template Run<false>(run);
  });
}

}  // namespace

template <Isa kTarget>
void ChannelwiseLoops<kTarget>::Run(const ChannelwisePlan& plan, const Buffers& buffers,
                                    const ChannelwiseScratch& scratch, Range segments) {
  WithFloatType(plan.problem.dtype,
                [&]<class T>(T) { RunSegments<T>(plan, buffers, scratch, segments); });
}

template struct ChannelwiseLoops<kIsa>;

}  // namespace jax_mkl::conv
