#include "kernels/conv/depthwise.h"

#include "gemm/epilogue_simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

constexpr int kRun = RunLength(kIsa);

// One tap of the window: what it reads for each pixel of a run. Padding points at zeros.
struct RunTap {
  const void* pixels[kRun];
  int64_t index;
};

// Whether neighbouring pixels of a run read the same inputs through a window of a common width.
// Each input is then loaded once, for all the taps that read it.
bool Slides(const Problem& p) {
  const Axis& width = p.axes[2];
  return !p.filter_grad() && p.dtype == DType::kF32 && p.inputs * p.outputs == 1 &&
         p.groups % kLanes == 0 && (width.taps == 3 || width.taps == 5) && width.stride <= 2 &&
         width.dilation * width.spread == 1;
}

constexpr int SpanOf(int taps, int stride) { return (kRun - 1) * stride + taps; }

// One row of a sliding window: all that it reads for a run.
struct RunLine {
  uintptr_t pixels[SpanOf(5, 2)];
  int64_t first_tap;
};

// Pixels of one row that use the same taps: of the result, or of dy for the filter's gradient.
struct PixelRun {
  int64_t first_pixel, step;
  int length;
  std::span<const RunTap> taps;
  std::span<const RunLine> lines;  // In place of the taps, if the window slides.
  int64_t shift = 0;               // In bytes, from the lines' pixels to those of this run.
};

// Cuts stints into runs, and finds what each tap reads for them.
class Walker {
 public:
  Walker(const Problem& p, const void* source, int64_t ring, const void* zeros)
      : axes_(p.axes),
        per_row_(StintsPerRow(p, kIsa)),
        ring_(ring ? ring : INT64_MAX),
        pixel_bytes_(p.input_channels() * SizeOf(p.dtype)),
        source_(reinterpret_cast<uintptr_t>(source)),
        zeros_(reinterpret_cast<uintptr_t>(zeros)),
        taps_(Slides(p) ? 0 : p.taps()),
        lines_(Slides(p) ? p.taps() / axes_[2].taps : 0) {}

  template <class Body>
  void ForRuns(Range stints, const Body& body) {
    const int64_t length = axes_[2].output, step = axes_[2].spread;
    int64_t row = stints.begin / per_row_, start = stints.begin % per_row_ * kRun * step;
    for (int64_t left = stints.size(); left > 0; ++row, start = 0) {
      FindRows(row);
      for (; left > 0 && start < length; --left, start += kRun * step) {
        for (int64_t first = start; first < std::min(start + step, length); ++first) {
          const int count = static_cast<int>(CountBelow(length, first, step, kRun));
          PixelRun run{row * length + first, step, count, {}, {}};
          if (lines_.empty()) {
            run.taps = FindTaps(first, count);
          } else {
            FindLines(first, run);
          }
          body(run);
        }
      }
    }
  }

 private:
  static constexpr int64_t kBetweenPixels = INT64_MIN / 2;

  // One row of the window that lies inside the input.
  struct WindowRow {
    int64_t first_pixel, first_tap;
  };

  // The position that `tap` reads for the output position `at`. It may lie outside the input.
  static int64_t Position(const Axis& axis, int64_t at, int64_t tap) {
    const int64_t reach = at * axis.stride + tap * axis.dilation - axis.padding;
    if (axis.spread == 1) return reach;
    if (axis.spread == 2) return reach & 1 ? kBetweenPixels : reach >> 1;
    return reach % axis.spread ? kBetweenPixels : reach / axis.spread;
  }

  void FindRows(int64_t row) {
    const auto& [depth, height, width] = axes_;
    const int64_t plane = row / height.output, at_height = row % height.output;
    const int64_t image = plane / depth.output, at_depth = plane % depth.output;
    rows_.clear();
    inner_lines_ = -1;
    for (int64_t i = 0; i < depth.taps; ++i) {
      const int64_t d = Position(depth, at_depth, i);
      for (int64_t j = 0; 0 <= d && d < depth.input && j < height.taps; ++j) {
        const int64_t h = Position(height, at_height, j);
        if (h < 0 || h >= height.input) continue;
        rows_.push_back({((image * depth.input + d) * height.input + h) % ring_ * width.input,
                         (i * height.taps + j) * width.taps});
      }
    }
  }

  std::span<const RunTap> FindTaps(int64_t first, int count) {
    // Unsigned, so that one comparison covers both ends and addresses may wrap.
    typedef uint64_t Words __attribute__((vector_size(kRun * sizeof(uint64_t))));
    const Axis& width = axes_[2];
    const uint64_t size = width.input, step = width.stride;
    Words lanes{};
    for (int lane = 0; lane < kRun; ++lane) lanes[lane] = lane;
    const Words steps = lanes * step, byte_steps = steps * pixel_bytes_, zeros = Words{} + zeros_;
    const Words limits = lanes < static_cast<uint64_t>(count) ? Words{} + size : Words{};
    RunTap* next = taps_.data();
    for (int64_t tap = 0; tap < width.taps; ++tap) {
      const int64_t position = Position(width, first, tap);
      if (position >= width.input || position + (count - 1) * width.stride < 0) continue;
      const auto inside = steps + static_cast<uint64_t>(position) < limits;
      for (const WindowRow& row : rows_) {
        const uint64_t start = source_ + (row.first_pixel + position) * pixel_bytes_;
        const Words addresses = inside ? byte_steps + start : zeros;
        std::memcpy(next->pixels, &addresses, sizeof(addresses));
        next++->index = row.first_tap + tap;
      }
    }
    return {taps_.data(), next};
  }

  void FindLines(int64_t first, PixelRun& run) {
    const Axis& width = axes_[2];
    const int64_t start = Position(width, first, 0), span = SpanOf(width.taps, width.stride);
    const bool inner = start >= 0 && start + span <= width.input;
    run.lines = {lines_.data(), rows_.size()};
    if (inner && inner_lines_ >= 0) {
      run.shift = (start - inner_lines_) * pixel_bytes_;
      return;
    }
    inner_lines_ = inner ? start : -1;
    const uint64_t size = width.input, bytes = pixel_bytes_, zeros = zeros_;
    RunLine* next = lines_.data();
    for (const WindowRow& row : rows_) {
      uint64_t address = source_ + (row.first_pixel + start) * bytes;
      for (int64_t i = 0; i < span; ++i, address += bytes) {
        next->pixels[i] = static_cast<uint64_t>(start + i) < size ? address : zeros;
      }
      next++->first_tap = row.first_tap;
    }
  }

  const std::array<Axis, 3> axes_;
  const int64_t per_row_, ring_;
  const uint64_t pixel_bytes_, source_, zeros_;
  std::vector<RunTap> taps_;
  std::vector<RunLine> lines_;
  int64_t inner_lines_ = -1;  // Where the lines start in this row, if they meet no padding.
  std::vector<WindowRow> rows_;
};

// The channels that one pass over a run's taps covers.
struct Pass {
  float* matrix;
  int64_t input, output;
  int inputs, outputs;  // In each vector.
};

// With kMixes, a lane sums over its group's channels, which are picked from one loaded vector.
template <class T>
class Runner {
 public:
  Runner(const DepthwiseTask& task, const void* zeros)
      : task_(task),
        p_(task.problem),
        epilogue_(EpilogueOf(p_, task.buffers)),
        zeros_(zeros),
        channels_(p_.output_channels()),
        per_vector_(kLanes / std::max(p_.inputs, p_.outputs)),
        fetched_rows_(std::min<int64_t>(p_.axes[1].stride, 2)),
        fetched_pixels_(kRun * std::min<int64_t>(p_.axes[2].stride, 2)) {
    for (int lane = 0; lane < per_vector_ * p_.outputs; ++lane) {
      group_starts_[lane] = static_cast<int32_t>(lane / p_.outputs * p_.inputs);
    }
  }

  template <bool kGradient>
  [[gnu::noinline]] void Run(const PixelRun& run) const {
    const auto [begin, end] = task_.groups;
    int64_t wait = task_.lookahead.wait;
    const auto pass = [&]<int kVectors, bool kMixes>(int64_t group, int64_t groups, int64_t inputs,
                                                     int64_t outputs) JAX_MKL_INLINE_LAMBDA {
      const Pass some{task_.matrix + (group - begin) * outputs, group * inputs, group * outputs,
                      static_cast<int>(groups * inputs), static_cast<int>(groups * outputs)};
      if (!task_.ring) FetchNextRun<kVectors>(run, some);
      for (wait -= kRun * kVectors * some.outputs; wait < 0;) wait += task_.lookahead.Fetch();
      kGradient ? Accumulate<kVectors, kMixes>(run, some) : Apply<kVectors, kMixes>(run, some);
    };
    int64_t at = begin;
    if (per_vector_ == kLanes) {
      for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
        pass.template operator()<2, false>(at, kLanes, 1, 1);
      }
      for (; at < end; at += kLanes) {
        pass.template operator()<1, false>(at, std::min<int64_t>(end - at, kLanes), 1, 1);
      }
    }
    for (; at < end; at += per_vector_) {
      pass.template operator()<1, true>(at, std::min(end - at, per_vector_), p_.inputs, p_.outputs);
    }
    task_.lookahead.wait = wait;
  }

  template <int kTaps, int kStride>
  [[gnu::noinline]] void Slide(const PixelRun& run) const {
    // Copies, which no store can change.
    const auto [begin, end] = task_.groups;
    const std::span lines = run.lines;
    const std::span fetched =
        lines.last(task_.ring ? 0 : std::min(fetched_rows_, std::ssize(lines)));
    const int64_t stride = task_.stride, channels = channels_, shift = run.shift;
    const float* const matrix = task_.matrix;
    float* const result = static_cast<float*>(epilogue_.result) + run.first_pixel * channels;
    const F32 low = Splat(epilogue_.activation.low), high = Splat(epilogue_.activation.high);
    const bool only_clamps = p_.activation.is_clamp() && !epilogue_.residual;
    const int length = run.length;

    const auto pass = [&]<int kVectors>(int64_t channel) JAX_MKL_INLINE_LAMBDA {
      F32 sums[kVectors][kRun];
      Begin(sums, channel, kLanes);
      const int64_t offset = shift + channel * sizeof(float);
      for (const RunLine& line : lines) {
        const float* weights = matrix + line.first_tap * stride + (channel - begin);
        AddLine<kTaps, kStride>(line, offset, weights, stride, sums);
      }
      // As in FetchNextRun.
      for (const RunLine& line : fetched) {
        const auto* next = reinterpret_cast<const float*>(line.pixels[kTaps - 1] + offset);
#pragma GCC unroll 16
        for (int r = kRun * kStride; r < 2 * kRun * kStride; ++r) {
          for (int lane = 0; lane < kVectors * kLanes; lane += gemm::kLineColumns) {
            Prefetch(next, (r * channels + lane) * sizeof(float));
          }
        }
      }
      if (!only_clamps) return End(sums, run, channel, kLanes);
      float* to = result + channel;
#pragma GCC unroll 8
      for (int r = 0; r < kRun; ++r, to += channels) {
        if (r == length) break;
        for (int v = 0; v < kVectors; ++v) {
          if (v * kLanes % gemm::kLineColumns == 0)
            Prefetch(to + v * kLanes, kRun * channels * sizeof(float));
          Store(to + v * kLanes, Limit(sums[v][r], low, high));
        }
      }
    };
    int64_t at = begin;
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) pass.template operator()<2>(at);
    if (at < end) pass.template operator()<1>(at);
    int64_t& wait = task_.lookahead.wait;
    for (wait -= kRun * (end - begin); wait < 0;) wait += task_.lookahead.Fetch();
  }

 private:
  template <int kTaps, int kStride, int kVectors>
  JAX_MKL_INLINE static void AddLine(const RunLine& line, int64_t offset, const float* weights,
                                     int64_t stride, F32 (&sums)[kVectors][kRun]) {
    constexpr int kSpan = SpanOf(kTaps, kStride);
    // Few registers hold the weights of only one vector of a wide window.
    constexpr int kTogether = kVectors * (kRun + kTaps) < RegistersOf(kIsa) ? kVectors : 1;
#pragma GCC unroll 2
    for (int first = 0; first < kVectors; first += kTogether) {
      F32 factors[kTogether][kTaps];
#pragma GCC unroll 5
      for (int tap = 0; tap < kTaps; ++tap) {
        for (int v = 0; v < kTogether; ++v)
          factors[v][tap] = Load(weights + tap * stride + (first + v) * kLanes);
      }
#pragma GCC unroll 20
      for (int i = 0; i < kSpan; ++i) {
#pragma GCC unroll 2
        for (int v = 0; v < kTogether; ++v) {
          const F32 x =
              Load(reinterpret_cast<const float*>(line.pixels[i] + offset) + (first + v) * kLanes);
#pragma GCC unroll 5
          for (int tap = 0; tap < kTaps; ++tap) {
            const int r = (i - tap) / kStride;
            if (r * kStride + tap != i || r < 0 || r >= kRun) continue;
            sums[first + v][r] = AddProduct(sums[first + v][r], x, factors[v][tap]);
          }
        }
      }
    }
  }

  JAX_MKL_INLINE static F32 Read(const void* pixel, int64_t channel, int count) {
    return Load(static_cast<const T*>(pixel) + channel, count);
  }

  // Passes read pixels side by side, a pattern that the processor does not follow. Only the
  // window's lowest rows are new to the cache.
  template <int kVectors>
  JAX_MKL_INLINE void FetchNextRun(const PixelRun& run, const Pass& pass) const {
    const int64_t stride = p_.input_channels();
    for (int64_t i = 0; i < fetched_rows_ && i < std::ssize(run.taps); ++i) {
      const T* first = static_cast<const T*>(run.taps.end()[-1 - i].pixels[0]) + pass.input;
      for (int64_t r = fetched_pixels_; r < 2 * fetched_pixels_; ++r) {
        for (int v = 0; v < kVectors; ++v) Prefetch(first, (r * stride + v * kLanes) * sizeof(T));
      }
    }
  }

  template <int kVectors, bool kMixes>
  JAX_MKL_INLINE void Apply(const PixelRun& run, const Pass& pass) const {
    const int64_t inputs = kMixes ? p_.inputs : 1, stride = task_.stride;
    F32 sums[kVectors][kRun];
    Begin(sums, pass.output, pass.outputs);
    for (const RunTap& tap : run.taps) {
      const float* weights = pass.matrix + tap.index * inputs * stride;
      if constexpr (kMixes) {
        F32 values[kRun];
#pragma GCC unroll 8
        for (int r = 0; r < kRun; ++r) values[r] = Read(tap.pixels[r], pass.input, pass.inputs);
        I32 index = group_starts_;
        for (int64_t j = 0; j < inputs; ++j, index += 1) {
          const F32 weight = Load(weights + j * stride);
          for (int r = 0; r < kRun; ++r) sums[0][r] += Pick(values[r], index) * weight;
        }
      } else {
#pragma GCC unroll 8
        for (int r = 0; r < kRun; ++r) {
          for (int v = 0; v < kVectors; ++v) {
            sums[v][r] += Read(tap.pixels[r], pass.input + v * kLanes, pass.inputs) *
                          Load(weights + v * kLanes);
          }
        }
      }
    }
    End(sums, run, pass.output, pass.outputs);
  }

  template <int kVectors>
  JAX_MKL_INLINE void Begin(F32 (&sums)[kVectors][kRun], int64_t output, int count) const {
    for (int v = 0; v < kVectors; ++v) {
      const F32 bias = gemm::Finisher<T>(epilogue_).Bias(output + v * kLanes, count);
      for (int r = 0; r < kRun; ++r) sums[v][r] = bias;
    }
  }

  template <int kVectors>
  JAX_MKL_INLINE void End(const F32 (&sums)[kVectors][kRun], const PixelRun& run, int64_t output,
                          int count) const {
    const gemm::Finisher<T> finisher(epilogue_);
    // Through a copy, since indexing `sums` by a variable would keep it out of registers.
    F32 done[kRun][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kRun; ++r) {
      for (int v = 0; v < kVectors; ++v) done[r][v] = sums[v][r];
    }
    int64_t offset = run.first_pixel * channels_ + output;
    const int64_t step = run.step * channels_;
#pragma GCC unroll 1
    for (int r = 0, length = run.length; r < length; ++r, offset += step) {
      for (int v = 0; v < kVectors; ++v) {
        finisher.Prefetch(offset + v * kLanes + kRun * step);
        finisher.Store(done[r][v], offset + v * kLanes, count);
      }
    }
  }

  template <int kVectors, bool kMixes>
  JAX_MKL_INLINE void Accumulate(const PixelRun& run, const Pass& pass) const {
    const int64_t inputs = kMixes ? p_.inputs : 1, stride = task_.stride;
    const T* first = static_cast<const T*>(task_.buffers.factor) + run.first_pixel * channels_;
    F32 dy[kVectors][kRun];
#pragma GCC unroll 8
    for (int r = 0; r < kRun; ++r) {
      const void* pixel = r < run.length ? first + r * channels_ : zeros_;
      for (int v = 0; v < kVectors; ++v) {
        Prefetch(pixel, (kRun * channels_ + pass.output + v * kLanes) * sizeof(T));
        dy[v][r] = Read(pixel, pass.output + v * kLanes, pass.outputs);
      }
    }
    // The run is summed before it meets the running total, in two chains that overlap.
    const auto add = [&](float* total, const auto& term) JAX_MKL_INLINE_LAMBDA {
      F32 sums[2] = {term(0), term(1)};
#pragma GCC unroll 8
      for (int r = 2; r < kRun; ++r) sums[r % 2] += term(r);
      Store(total, Load(total, pass.outputs) + (sums[0] + sums[1]), pass.outputs);
    };
    for (int v = 0; v < kVectors && p_.has_bias; ++v) {
      add(pass.matrix + p_.taps() * inputs * stride + v * kLanes,
          [&](int r) JAX_MKL_INLINE_LAMBDA { return dy[v][r]; });
    }
    for (const RunTap& tap : run.taps) {
      F32 values[kVectors][kRun];
#pragma GCC unroll 8
      for (int r = 0; r < kRun; ++r) {
        for (int v = 0; v < kVectors; ++v) {
          values[v][r] = Read(tap.pixels[r], pass.input + v * kLanes, pass.inputs);
        }
      }
      float* totals = pass.matrix + tap.index * inputs * stride;
      I32 index = group_starts_;
      for (int64_t j = 0; j < inputs; ++j, index += 1) {
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          add(totals + j * stride + v * kLanes, [&](int r) JAX_MKL_INLINE_LAMBDA {
            return (kMixes ? Pick(values[v][r], index) : values[v][r]) * dy[v][r];
          });
        }
      }
    }
  }

  const DepthwiseTask task_;
  const Problem& p_;
  const gemm::Epilogue epilogue_;
  const void* const zeros_;
  const int64_t channels_, per_vector_, fetched_rows_, fetched_pixels_;
  I32 group_starts_{};
};

}  // namespace

template <Isa kTarget>
void DepthwiseLoops<kTarget>::Run(const DepthwiseTask& task) {
  const Problem& p = task.problem;
  const std::vector<float> zeros(std::max(p.input_channels(), p.output_channels()));
  Walker walker(p, task.buffers.source, task.ring, zeros.data());
  if (Slides(p)) {
    using Floats = Runner<float>;
    const Floats runner(task, zeros.data());
    const Axis& width = p.axes[2];
    const auto slide = width.taps == 3
                           ? width.stride == 1 ? &Floats::Slide<3, 1> : &Floats::Slide<3, 2>
                       : width.stride == 1 ? &Floats::Slide<5, 1>
                                           : &Floats::Slide<5, 2>;
    return walker.ForRuns(task.stints, [&](const PixelRun& run) { (runner.*slide)(run); });
  }
  WithFloatType(p.dtype, [&]<class T>(T) {
    const Runner<T> runner(task, zeros.data());
    walker.ForRuns(task.stints, [&](const PixelRun& run) {
      p.filter_grad() ? runner.template Run<true>(run) : runner.template Run<false>(run);
    });
  });
}

template struct DepthwiseLoops<kIsa>;

}  // namespace jax_mkl::conv
