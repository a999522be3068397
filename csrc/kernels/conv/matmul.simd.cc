#include "kernels/conv/matmul.h"

#include <algorithm>

#include "runtime/simd.h"

namespace jax_mkl::conv {
namespace {

using namespace simd;

// Takes the bytes that the next `steps` steps are to fetch, and gives how many each covers.
JAX_MKL_INLINE int64_t TakeUpcoming(Lookahead& lookahead, int64_t steps, const void*& first) {
  Upcoming& upcoming = lookahead.arrays[lookahead.arrays[0].next >= lookahead.arrays[0].end];
  const int64_t bytes = std::min<int64_t>(lookahead.pace * steps, upcoming.end - upcoming.next);
  if (bytes <= 0) return 0;
  first = upcoming.next;
  upcoming.next += bytes;
  if (upcoming.next == upcoming.end && upcoming.repeats-- > 0) {
    upcoming.end += upcoming.stride;
    upcoming.next = upcoming.end - upcoming.length;
  }
  return CeilDiv(bytes, steps);
}

// The tap that all of these columns of a tile belong to, or -1.
JAX_MKL_INLINE int64_t SoleTap(const Reached* reached, int64_t column, int64_t count) {
  if (!reached) return -1;
  const int64_t first = reached->first_column + column, tap = first / reached->channels;
  return first + count <= (tap + 1) * reached->channels && tap < reached->taps ? tap : -1;
}

JAX_MKL_INLINE const float* After(const float* start, uint32_t bytes) {
  return reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(start) + bytes);
}

template <int kRows, int kVectors, bool kTransposed>
[[gnu::noinline]] void MultiplyPanel(const MatrixProduct& product, const float* panel, float* c) {
  constexpr int64_t kRowStep = kTransposed ? 1 : kTileStride;
  constexpr int64_t kDepthStep = kTransposed ? kTileStride : 1;
  const int64_t depth = product.depth, width = product.b_row_stride, stride = product.c_row_stride;
  for (int64_t row = 0; row < product.rows; row += kRows, c += kRows * stride) {
    F32 sums[kRows][kVectors] = {};
    const float *a = product.a + row * kRowStep, *b = panel;
    const void* fetched = a;
    const int64_t tap = kTransposed ? SoleTap(product.reached, row, kRows) : -1;
    const int64_t count = tap < 0 ? depth : product.reached->counts[tap];
    const int64_t step = TakeUpcoming(product.lookahead, count, fetched);
    const auto add = [&](int64_t k, const float* a, const float* b) JAX_MKL_INLINE_LAMBDA {
      Prefetch(fetched, k * step);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kVectors; ++v) sums[r][v] += a[r * kRowStep] * Load(b + v * kLanes);
      }
    };
    if (tap < 0) {
      for (int64_t k = 0; k < depth; ++k, a += kDepthStep, b += width) add(k, a, b);
    } else {
      const Reached::Step* steps = product.reached->steps[tap];
      for (int64_t k = 0; k < count; ++k) add(k, After(a, steps[k].tile), After(b, steps[k].panel));
    }
    const bool accumulate = product.accumulate;
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        float* to = c + r * stride + v * kLanes;
        Store(to, accumulate ? Load(to) + sums[r][v] : sums[r][v]);
      }
    }
  }
}

// As many rows as the registers hold.
template <bool kTransposed>
void MultiplyPanel(const MatrixProduct& product, int64_t vectors, const float* panel, float* c) {
  if constexpr (kIsa == Isa::kAvx512) {
    if (vectors == 4) return MultiplyPanel<6, 4, kTransposed>(product, panel, c);
    if (vectors == 3) return MultiplyPanel<8, 3, kTransposed>(product, panel, c);
    if (vectors == 2) return MultiplyPanel<12, 2, kTransposed>(product, panel, c);
  } else {
    if (vectors == 2) return MultiplyPanel<6, 2, kTransposed>(product, panel, c);
  }
  MultiplyPanel<12, 1, kTransposed>(product, panel, c);
}

// Columns of a window that lie together in the image, relative to the window's corner.
struct Stretch {
  int64_t column, length;
  int64_t depth, height, element;  // The last counts within a row of the image.
  int64_t offset;
};

// Calls body(rows, column, offset, length) for each stretch of each window, cut to the image.
// `rows` are up to kLongestRun neighbouring windows that are cut alike, and `offset` is the first
// one's. `begin_border(rows, columns)` comes first for windows that need cutting.
template <int64_t kLongestRun, class Border, class Body>
JAX_MKL_INLINE void ForStretches(const Windows& windows, Range pixels, Range columns,
                                 const Border& begin_border, const Body& body) {
  const auto [depth, height, width] = windows.axes;
  const int64_t pixel_size = windows.groups * windows.channels, row_size = width.input * pixel_size;
  const int64_t joined_taps = windows.groups == 1 && width.dilation == 1 ? width.taps : 1;
  const int64_t full_length = joined_taps * windows.channels;
  // The windows of a row that end inside it.
  const int64_t slack = width.input + width.padding - width.extent();
  const int64_t fitting = slack < 0 ? 0 : std::min(slack / width.stride + 1, width.output);
  // Unsigned, since a window far out in the padding may have an offset that wraps. It is not used.
  const auto offset_of = [&](uint64_t d, uint64_t h, uint64_t element) {
    return static_cast<int64_t>((d * height.input + h) * row_size + element);
  };

  for (int64_t column = columns.begin; column < columns.end;) {
    Stretch stretches[kTileDepth];
    int count = 0;
    for (; count < kTileDepth && column < columns.end; column += stretches[count++].length) {
      const int64_t tap = column / full_length * joined_taps, skipped = column % full_length;
      const int64_t tap_row = tap / width.taps;
      const int64_t d = tap_row / height.taps * depth.dilation;
      const int64_t h = tap_row % height.taps * height.dilation;
      const int64_t element = tap % width.taps * width.dilation * pixel_size +
                              windows.group * windows.channels + skipped;
      stretches[count] = {column - columns.begin,
                          std::min(full_length - skipped, columns.end - column),
                          d,
                          h,
                          element,
                          offset_of(d, h, element)};
    }
    const Range covered{stretches[0].column, column - columns.begin};

    int64_t at_width = pixels.begin % width.output, rest = pixels.begin / width.output;
    int64_t at_height = rest % height.output;
    int64_t at_depth = rest / height.output % depth.output;
    int64_t image = rest / height.output / depth.output;
    for (Range rows; rows.end < pixels.size();) {
      const int64_t d = at_depth * depth.stride - depth.padding;
      const int64_t h = at_height * height.stride - height.padding;
      const int64_t w = at_width * width.stride - width.padding;
      const int64_t corner = offset_of(image * depth.input + d, h, w * pixel_size);
      const bool fits_width = w >= 0 && at_width < fitting;
      const int64_t run =
          fits_width ? std::min({fitting - at_width, pixels.size() - rows.end, kLongestRun}) : 1;
      rows = {rows.end, rows.end + run};
      if (fits_width && (d | h) >= 0 && d + depth.extent() <= depth.input &&
          h + height.extent() <= height.input) {
        for (const Stretch& s : std::span(stretches, count)) {
          body(rows, s.column, corner + s.offset, s.length);
        }
      } else {
        begin_border(rows, covered);
        for (const Stretch& s : std::span(stretches, count)) {
          if (d + s.depth < 0 || d + s.depth >= depth.input) continue;
          if (h + s.height < 0 || h + s.height >= height.input) continue;
          const int64_t start = w * pixel_size + s.element;
          const int64_t skip = std::max<int64_t>(-start, 0),
                        end = std::min(s.length, row_size - start);
          if (skip >= end) continue;
          body(rows, s.column + skip,
               offset_of(image * depth.input + d + s.depth, h + s.height, start + skip),
               end - skip);
        }
      }
      if ((at_width += run) < width.output) continue;
      at_width = 0;
      if (++at_height < height.output) continue;
      at_height = 0;
      if (++at_depth < depth.output) continue;
      at_depth = 0;
      ++image;
    }
  }
}

}  // namespace

template <Isa kTarget>
void MatmulLoops<kTarget>::Multiply(const MatrixProduct& product) {
  const float* b = product.b;
  float* c = product.c;
  for (int64_t left = product.columns; left > 0; left -= product.width) {
    const int64_t vectors = CeilDiv(std::min(left, product.width), kLanes);
    (product.transposed ? MultiplyPanel<true> : MultiplyPanel<false>)(product, vectors, b, c);
    b += product.b_panel_stride;
    c += product.c_panel_stride;
  }
}

template <Isa kTarget>
void MatmulLoops<kTarget>::Gather(const Windows& windows, DType dtype, const void* image,
                                  Range pixels, Range columns, float* tile, int64_t tile_stride) {
  // Whole vectors are stored from left to right, so a stretch overwrites the zeros that the one
  // before it spilled.
  const auto clear = [=](Range rows, Range covered) JAX_MKL_INLINE_LAMBDA {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t at = covered.begin; at < covered.end; at += kLanes) {
        Store(tile + row * tile_stride + at, F32{});
      }
    }
  };
  const int64_t pixel_size = windows.groups * windows.channels;
  const int64_t step = windows.axes[2].stride * pixel_size;
  WithFloatType(dtype, [&]<class T>(T) {
    const auto copy = [=](Range rows, int64_t column, int64_t offset,
                          int64_t length) JAX_MKL_INLINE_LAMBDA {
      const T* from = static_cast<const T*>(image) + offset;
      float* to = tile + rows.begin * tile_stride + column;
      const auto copy_vector = [=](int64_t row, int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        Store(to + row * tile_stride + at, Load(from + row * step + at, count));
      };
      if (length <= 2 * kLanes) {
        ForVectors(length, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
          for (int64_t row = 0; row < rows.size(); ++row) copy_vector(row, at, count);
        });
        return;
      }
      for (int64_t row = 0; row < rows.size(); ++row) {
        ForVectors(length, [=](int64_t at, int count)
                               JAX_MKL_INLINE_LAMBDA { copy_vector(row, at, count); });
      }
    };
    if (std::ranges::all_of(windows.axes, &Axis::pointwise)) {
      const int64_t first = pixels.begin * pixel_size + windows.group * windows.channels;
      return copy({0, pixels.size()}, 0, first + columns.begin, columns.size());
    }
    ForStretches<kTilePixels>(windows, pixels, columns, clear, copy);
  });
}

template <Isa kTarget>
void MatmulLoops<kTarget>::Scatter(const Windows& windows, const float* tile, int64_t tile_stride,
                                   Range pixels, Range columns, float* sums, Range kept) {
  // One window at a time: its neighbour would have to wait for the sums that it has just stored.
  ForStretches<1>(
      windows, pixels, columns, [](Range, Range) {},
      [=](Range rows, int64_t column, int64_t offset, int64_t length) JAX_MKL_INLINE_LAMBDA {
        const int64_t begin = std::max(offset, kept.begin),
                      end = std::min(offset + length, kept.end);
        if (begin >= end) return;
        const float* from = tile + rows.begin * tile_stride + column + (begin - offset);
        float* to = sums + (begin - kept.begin);
        ForVectors(end - begin, [=](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
          Store(to + at, Load(to + at, count) + Load(from + at, count), count);
        });
      });
}

template <Isa kTarget>
void MatmulLoops<kTarget>::AddRows(const float* panel, int64_t rows, int64_t width, int64_t columns,
                                   float* total) {
  for (int64_t at = 0; at < columns; at += kLanes) {
    F32 sum{};
    for (int64_t row = 0; row < rows; ++row) sum += Load(panel + row * width + at);
    Store(total + at, Load(total + at) + sum);
  }
}

template struct MatmulLoops<kIsa>;

}  // namespace jax_mkl::conv
