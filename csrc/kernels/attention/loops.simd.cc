#include "kernels/attention/loops.h"

#include <numeric>
#include <utility>

#include "runtime/activation_simd.h"
#include "runtime/transpose_simd.h"

namespace jax_mkl::attention {
namespace {

using namespace simd;

// Only a guess at what is meant as a mask: whether a score counts is settled against its row's
// peak.
constexpr float kNegligibleBias = -2000;

// A NaN may be missed here: it reaches the whole row through the sum.
constexpr auto kLarger = [](auto a, auto b) JAX_MKL_INLINE_LAMBDA { return a > b ? a : b; };
constexpr auto kSum = [](F32 a, F32 b) JAX_MKL_INLINE_LAMBDA { return a + b; };

// For x <= 0.
JAX_MKL_INLINE F32 Power(F32 x) {
  const ExpParts parts = SplitExp(x);
  return x < kExpLowest ? F32{} : parts.fraction * parts.power + parts.power;
}

// A row of a bias or a mask, from some key on.
template <class T>
struct Line {
  JAX_MKL_INLINE Line(const T* row, const PerScore& array, int64_t key)
      : first(row ? row + key * array.key_stride : nullptr), shared(array.key_stride == 0) {}

  JAX_MKL_INLINE Vector<Lane<T>> At(int64_t at, int count) const {
    return shared ? Splat<Lane<T>>(*first) : Load(first + at, count);
  }

  const T* first;
  bool shared;
};

// The scores of one row at some keys, which are counted from the first of them. A plain row has no
// bias, no dropout and no hidden key.
template <bool kPlain>
struct Scores {
  JAX_MKL_INLINE Scores(const Problem& problem, const Row& row, Range keys)
      : bias(row.bias, problem.bias, keys.begin),
        mask(row.mask, problem.mask, keys.begin),
        keep(row.keep, problem.keep, keys.begin),
        begin(static_cast<int32_t>(row.visible.begin - keys.begin)),
        end(static_cast<int32_t>(row.visible.end - keys.begin)),
        limited(begin > 0 || end < keys.size()),
        bias_last(problem.bias_last),
        scale(problem.scale),
        fill(problem.fill),
        keep_scale(problem.keep_scale) {}

  JAX_MKL_INLINE I32 Visible(int64_t at, int count) const {
    I32 visible = Splat(-1);
    if (kPlain) return visible;
    if (limited) {
      const I32 key = Iota() + static_cast<int32_t>(at);
      visible = (key >= begin) & (key < end);
    }
    return mask.first ? visible & (mask.At(at, count) > 0) : visible;
  }

  JAX_MKL_INLINE F32 Bias(int64_t at, int count) const {
    return !kPlain && bias.first ? bias.At(at, count) : F32{};
  }

  // Both directions must round this alike, or a large score would not cancel its own peak.
  JAX_MKL_INLINE F32 Of(F32 product, I32 visible, int64_t at, int count) const {
    const F32 added = Bias(at, count), score = MultiplyAdd(product, Splat(scale), added);
    const F32 hidden = bias_last ? added + fill : Splat(fill);
    const F32 filled = kPlain ? score : visible < 0 ? score : hidden;
    return count == kLanes ? filled : Iota() < count ? filled : Splat(-INFINITY);
  }

  JAX_MKL_INLINE F32 Kept(F32 weight, int64_t at, int count) const {
    if (kPlain || !keep.first) return weight;
    return keep.At(at, count) > 0 ? weight * keep_scale : F32{};
  }

  Line<float> bias;
  Line<uint8_t> mask, keep;
  int32_t begin, end;
  bool limited, bias_last;
  float scale, fill, keep_scale;
};

template <class Body>
JAX_MKL_INLINE void WithScores(const Problem& problem, const Row& row, Range keys,
                               const Body& body) {
  if (row.bias || row.mask || row.keep || row.visible.begin > keys.begin ||
      row.visible.end < keys.end) {
    return body(Scores<false>(problem, row, keys));
  }
  body(Scores<true>(problem, row, keys));
}

JAX_MKL_INLINE void ScaleRow(float* row, int64_t columns, F32 factor) {
  for (int64_t at = 0; at < columns; at += kLanes) Store(row + at, Load(row + at) * factor);
}

Range InWholeLines(Range part, Range keys) {
  if (part.size() <= 0) return {keys.begin, keys.begin};
  return {part.begin / gemm::kLineColumns * gemm::kLineColumns,
          std::min(RoundUp(part.end, gemm::kLineColumns), keys.end)};
}

}  // namespace

template <Isa kSet>
Survey Loops<kSet>::Inspect(const Problem& problem, std::span<const Row> rows, Range keys) {
  Range reach{keys.end, keys.begin};
  for (const Row& row : rows) {
    if (row.visible.end <= keys.begin || row.visible.begin >= keys.end) continue;
    reach = {std::min(reach.begin, row.visible.begin), std::max(reach.end, row.visible.end)};
  }
  reach = InWholeLines({std::max(reach.begin, keys.begin), std::min(reach.end, keys.end)}, keys);
  if (!problem.bias.given && !problem.mask.given) return {reach, true, -INFINITY};

  // Each row is read from both ends, only as far as the keys that are already known to be live.
  Range live{reach.size(), 0};
  I32 seen{};
  F32 highest = Splat(-INFINITY);
  const int64_t last = (reach.size() - 1) / kLanes * kLanes;
  for (const Row& row : rows) {
    if (live.begin == 0 && live.end >= reach.size()) break;
    const Scores<false> scores(problem, row, reach);
    const auto is_live = [&](int64_t at) JAX_MKL_INLINE_LAMBDA {
      const int count = static_cast<int>(std::min<int64_t>(reach.size() - at, kLanes));
      const I32 visible = scores.Visible(at, count) & (Iota() < count);
      const F32 bias = scores.Bias(at, count);
      if (Any(visible & ~(bias < kNegligibleBias))) {
        live = {std::min(live.begin, at), std::max(live.end, at + kLanes)};
        return true;
      }
      seen |= visible;
      highest = visible < 0 ? kLarger(bias, highest) : highest;
      return false;
    };
    for (int64_t at = 0; at < live.begin && !is_live(at);) at += kLanes;
    for (int64_t at = last; live.size() > 0 && at >= live.end && !is_live(at);) at -= kLanes;
  }
  return {InWholeLines({reach.begin + live.begin, reach.begin + live.end}, keys), !Any(seen),
          FoldLanes(highest, kLarger)};
}

template <Isa kSet>
float Loops<kSet>::HighestBias(const Problem& problem, std::span<const Row> rows, Range keys) {
  F32 highest = Splat(-INFINITY);
  I32 has_nan{};
  const float* previous = nullptr;
  for (const Row& row : rows) {
    if (std::exchange(previous, row.bias) == row.bias) continue;
    const Line<float> line(row.bias, problem.bias, keys.begin);
    ForVectors(keys.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      const F32 bias = Iota() < count ? line.At(at, count) : highest;
      highest = kLarger(bias, highest);
      has_nan |= bias != bias;
    });
  }
  return Any(has_nan) ? NAN : FoldLanes(highest, kLarger);
}

template <Isa kSet>
float Loops<kSet>::Magnitude(const gemm::View& view) {
  // As integers, magnitudes keep their order, and NaN is the largest.
  I32 largest{};
  const auto [outer, inner] = view.rows;
  WithFloatType(view.dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = 0; j < inner.count; ++j) {
        const T* row =
            static_cast<const T*>(view.array) + view.offset + i * outer.stride + j * inner.stride;
        ForVectors(view.columns.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
          largest = kLarger((I32)Load(row + at, count) & INT32_MAX, largest);
        });
      }
    }
  });
  return std::bit_cast<float>(FoldLanes(largest, kLarger));
}

template <Isa kSet>
void Loops<kSet>::Dots(Matrix left, int64_t rows, const gemm::View& right, Matrix to) {
  const auto [keys, stride] = right.rows.inner;
  WithFloatType(right.dtype, [&]<class T>(T) {
    const T* data = static_cast<const T*>(right.array) + right.offset;
    for (int64_t first = 0; first < keys; first += kLanes) {
      for (int64_t r = 0; r < rows; ++r) {
        std::array<F32, kLanes> sums{};
        ForVectors(left.columns, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
          const F32 factor = Load(left[r] + at);
#pragma GCC unroll 16
          for (int lane = 0; lane < kLanes; ++lane) {
            const T* from = data + std::min(first + lane, keys - 1) * stride + at;
            Prefetch(from, 2 * kLanes * stride * sizeof(T));
            sums[lane] += factor * Load(from, count);
          }
        });
        Transpose(sums);
        Store(to[r] + first, std::accumulate(sums.begin() + 1, sums.end(), sums[0], kSum));
      }
    }
  });
}

template <Isa kSet>
void Loops<kSet>::Exponentiate(const Problem& problem, std::span<Row> rows, Range keys,
                               Matrix scores, Matrix sums) {
  // A few rows take each pass together, so that none waits for its own peak.
  for (int64_t first = 0; first < std::ssize(rows); first += kLanes) {
    const int64_t end = std::min<int64_t>(first + kLanes, std::ssize(rows));
    float before[kLanes] = {}, bases[kLanes] = {}, factors[kLanes];
    for (int64_t r = first; r < end; ++r) {
      float* line = scores[r];
      F32 peak = Splat(before[r - first] = rows[r].peak);
      WithScores(problem, rows[r], keys, [&](const auto row) JAX_MKL_INLINE_LAMBDA {
        ForVectors(keys.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
          const F32 score = row.Of(Load(line + at), row.Visible(at, count), at, count);
          Store(line + at, score);
          peak = kLarger(score, peak);
        });
      });
      rows[r].peak = FoldLanes(peak, kLarger);
      // While a row has only -inf, its powers must be 0 and not NaN: a later tile may have more.
      bases[r - first] = rows[r].peak == -INFINITY ? 0 : rows[r].peak;
    }
    Store(factors, Power(Load(before) - Load(bases)));
    for (int64_t r = first; r < end; ++r) {
      float* line = scores[r];
      const F32 base = Splat(bases[r - first]);
      F32 total{};
      for (int64_t at = 0; at < keys.size(); at += kLanes) {
        const F32 power = Power(Load(line + at) - base);
        Store(line + at, power);
        total += power;
      }
      rows[r].total = rows[r].total * factors[r - first] + FoldLanes(total, kSum);
      if (sums.data) ScaleRow(sums[r], sums.columns, Splat(factors[r - first]));
      if (!rows[r].keep) continue;
      const Scores<false> row(problem, rows[r], keys);
      ForVectors(keys.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        Store(line + at, row.Kept(Load(line + at), at, count));
      });
    }
  }
}

template <Isa kSet>
void Loops<kSet>::Normalize(const Problem& problem, std::span<Row> rows, Matrix sums) {
  const int64_t flags = problem.keep.key_stride ? problem.key.length : 1;
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    rows[r].share = 1 / rows[r].total;
    // The weights of a row of -inf are NaN, unless all are dropped, as by softmax(where=...).
    bool is_dropped = rows[r].keep && !(rows[r].total > 0);
    for (int64_t key = 0; is_dropped && key < flags; ++key) is_dropped = !rows[r].keep[key];
    if (!is_dropped) ScaleRow(sums[r], sums.columns, Splat(rows[r].share));
  }
}

template <Isa kSet>
void Loops<kSet>::SetDeltas(std::span<Row> rows, Matrix result, Matrix cotangent) {
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    F32 sum{};
    for (int64_t at = 0; at < result.columns; at += kLanes) {
      sum += Load(result[r] + at) * Load(cotangent[r] + at);
    }
    rows[r].delta = FoldLanes(sum, kSum);
  }
}

template <Isa kSet>
void Loops<kSet>::Differentiate(const Problem& problem, std::span<const Row> rows, Range keys,
                                Matrix scores, Matrix cotangents) {
  for (int64_t r = 0; r < std::ssize(rows); ++r) {
    float *weights = scores[r], *gradients = cotangents[r];
    const float peak = rows[r].peak, share = rows[r].share, delta = rows[r].delta;
    float* const of_bias = rows[r].bias_gradient;
    const auto body = [&]<bool kPlain>(const Scores<kPlain> row) JAX_MKL_INLINE_LAMBDA {
      F32 total{};
      ForVectors(keys.size(), [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
        const I32 visible = row.Visible(at, count);
        const F32 weight = Power(row.Of(Load(weights + at), visible, at, count) - peak) * share;
        F32 gradient = weight * (row.Kept(Load(gradients + at), at, count) - delta);
        const F32 of_product = (F32)((I32)gradient & visible);
        Store(weights + at, row.Kept(weight, at, count));
        Store(gradients + at, of_product * row.scale);
        if (kPlain || !of_bias) return;
        if (!row.bias_last) gradient = of_product;
        if (row.bias.shared) {
          total += Iota() < count ? gradient : F32{};
        } else {
          float* to = of_bias + keys.begin + at;
          Store(to, Load(to, count) + gradient, count);
        }
      });
      if (!kPlain && of_bias && row.bias.shared) *of_bias += FoldLanes(total, kSum);
    };
    WithScores(problem, rows[r], keys, body);
  }
}

template struct Loops<simd::kIsa>;

}  // namespace jax_mkl::attention
