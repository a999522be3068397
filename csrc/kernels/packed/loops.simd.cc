#include "kernels/packed/loops.h"

#include <algorithm>

#include "runtime/activation_simd.h"

namespace jax_mkl::packed {
namespace {

using namespace simd;

constexpr int kBlockVectors = kBlockOutputs / kLanes;
constexpr int kTileBlocks = kIsa == Isa::kAvx512 ? kPanelBlocks : 1;

template <class T>
JAX_MKL_INLINE T Read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

// Each kind of arithmetic says how many rows its registers hold, and how a step is added to a sum.
struct Floats {
  static constexpr int kRows = kIsa == Isa::kBaseline ? 3 : 6;
  using Sum = F32;
  static JAX_MKL_INLINE F32 Weights(const std::byte* from) { return Read<F32>(from); }
  static JAX_MKL_INLINE F32 Input(const std::byte* from) { return Splat(Read<float>(from)); }
  static JAX_MKL_INLINE F32 Add(F32 sum, F32 x, F32 w) { return sum + x * w; }
};

// Without VNNI, the instruction that multiplies bytes saturates. So they are widened to 16 bits.
struct Bytes {
  static constexpr int kRows = kIsa == Isa::kBaseline ? 2 : 4;
  using Sum = U32;
  typedef int16_t I16 __attribute__((vector_size(sizeof(U32))));
  typedef uint16_t U16 __attribute__((vector_size(sizeof(U32))));
  struct Halves {
    I16 even, odd;
  };

  static JAX_MKL_INLINE Halves Weights(const std::byte* from) {
    const U16 pairs = Read<U16>(from);
    return {(I16)(pairs << 8) >> 8, (I16)pairs >> 8};
  }
  static JAX_MKL_INLINE Halves Input(const std::byte* from) {
    const U16 pairs = (U16)Splat(Read<uint32_t>(from));
    return {(I16)(pairs & 0xff), (I16)(pairs >> 8)};
  }
  static JAX_MKL_INLINE U32 PairSums(I16 x, I16 w) {
#if JAX_MKL_ISA == 2
    return (U32)_mm512_madd_epi16((__m512i)x, (__m512i)w);
#elif JAX_MKL_ISA == 1
    return (U32)_mm256_madd_epi16((__m256i)x, (__m256i)w);
#else
    const U32 products = (U32)(x * w);  // Each fits 16 bits.
    return (U32)(((I32)(products << 16) >> 16) + ((I32)products >> 16));
#endif
  }
  static JAX_MKL_INLINE U32 Add(U32 sum, Halves x, Halves w) {
    return sum + (PairSums(x.even, w.even) + PairSums(x.odd, w.odd));
  }
};

#if JAX_MKL_ISA == 2
struct BytesWithVnni {
  static constexpr int kRows = 6;
  using Sum = U32;
  static JAX_MKL_INLINE U32 Weights(const std::byte* from) { return Read<U32>(from); }
  static JAX_MKL_INLINE U32 Input(const std::byte* from) { return Splat(Read<uint32_t>(from)); }
  static JAX_MKL_INLINE U32 Add(U32 sum, U32 x, U32 w) {
    // Not an intrinsic, since the rest of this file must run on processors without VNNI.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    return sum;
  }
};
#else
using BytesWithVnni = Bytes;
#endif

struct Tile {
  int64_t row, block;
  const std::byte* fetched;
  int64_t fetch_step;
};

template <class Kind, int kRows, int kBlocks>
[[gnu::noinline]] void MultiplyTile(const ChunkProduct& product, const Tile& tile) {
  using Sum = typename Kind::Sum;
  constexpr int kVectors = kBlocks * kBlockVectors;
  const auto stored = [&](int row) JAX_MKL_INLINE_LAMBDA {
    const int64_t line = product.slots[tile.row + row] * kPanelBlocks + tile.block;
    return reinterpret_cast<Sum*>(product.sums + line * kLineBytes);
  };
  Sum sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = product.accumulate ? stored(r)[v] : Sum{};
  }

  const int64_t block_bytes = product.block_bytes, fetch_step = tile.fetch_step;
  const std::byte* weights = product.weights + tile.block * block_bytes;
  const std::byte* const* sources = product.sources + tile.row;
  int64_t fetched = reinterpret_cast<intptr_t>(tile.fetched);
  const int64_t *steps = product.run_steps.data(), *last = &product.run_steps.back();
  do {
    const std::byte* rows[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) rows[r] = sources[r];
    int64_t at = 0;
    const int64_t end = *steps * kStepBytes;
    do {
      Prefetch(nullptr, fetched);
      decltype(Kind::Weights(weights)) w[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        w[v] = Kind::Weights(weights + v / kBlockVectors * block_bytes +
                             v % kBlockVectors * sizeof(Sum));
      }
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) {
        const auto x = Kind::Input(rows[r] + at);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Kind::Add(sums[r][v], x, w[v]);
      }
      weights += kLineBytes;
      fetched += fetch_step;
    } while ((at += kStepBytes) != end);
    sources += kMostRows;
  } while (steps++ != last);

#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    Sum* to = stored(r);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) to[v] = sums[r][v];
  }
}

template <class Kind, int kRows = Kind::kRows, int kBlocks = kTileBlocks>
JAX_MKL_INLINE void MultiplyTileOf(int64_t rows, int64_t blocks, const ChunkProduct& product,
                                   const Tile& tile) {
  if constexpr (kBlocks > 1) {
    if (blocks < kBlocks) {
      return MultiplyTileOf<Kind, kRows, kBlocks - 1>(rows, blocks, product, tile);
    }
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyTileOf<Kind, kRows - 1, kBlocks>(rows, kBlocks, product, tile);
  }
  MultiplyTile<Kind, kRows, kBlocks>(product, tile);
}

template <class Kind>
void MultiplyChunk(const ChunkProduct& product) {
  const int tiles = CeilDiv(product.rows, Kind::kRows);
  if (tiles == 0) return;
  // Tiles are nearly equal, since a short one cannot keep the arithmetic units busy.
  const int rows = static_cast<int>(product.rows) / tiles, longer = product.rows - rows * tiles;
  const int turns = tiles * CeilDiv(product.blocks, kTileBlocks);
  const int turns_each = std::max<int>(turns / std::max<int>(product.upcoming.size(), 1), 1);
  auto upcoming = product.upcoming.begin();
  Tile tile{};
  int turns_left = 0;
  for (; tile.block < product.blocks; tile.block += kTileBlocks) {
    tile.row = 0;
    for (int index = 0; index < tiles; ++index) {
      if (turns_left-- == 0) {
        const Upcoming next =
            upcoming == product.upcoming.end() ? Upcoming{product.sums, 0} : *upcoming++;
        tile.fetched = next.start;
        tile.fetch_step = std::min(CeilDiv(next.bytes, turns_each * product.steps), kLineBytes);
        turns_left = turns_each - 1;
      }
      const int count = rows + (index < longer);
      MultiplyTileOf<Kind>(count, product.blocks - tile.block, product, tile);
      tile.row += count;
      tile.fetched += tile.fetch_step * product.steps;
    }
  }
}

// Finishes one vector of channels for each pixel. Of its `count` lanes, those from `real` on only
// fill a block.
template <bool kQuantized, class Residual, class Result>
void FinishChannels(const Problem& problem, const Operands& operands, const PanelSums& panel,
                    int64_t channel, int count, int real) {
  constexpr bool kRounds = !std::is_same_v<Result, float>;
  constexpr float kRounder = 0x1.8p23f;  // Floats of this size are spaced 1 apart.
  const int64_t column = (channel - panel.channels.begin) * kStepBytes;
  const int64_t start = problem.y.Offset(channel);
  const F32 bias = Load(operands.bias + channel, real);
  const F32 scale = kQuantized ? Load(operands.w_scale + channel, real) * operands.x_scale : F32{};
  const U32 excess = panel.excess ? Read<U32>(panel.excess + column) : U32{};
  const auto* residual = reinterpret_cast<const Residual*>(operands.residual);
  const F32 residual_scale = Splat(operands.residual_scale), per_unit = Splat(1 / operands.y_scale);
  const I32 residual_zero = Splat(operands.residual_zero), y_zero = Splat(operands.y_zero);
  const Activation::Kind kind = problem.activation.kind;
  F32 low = Splat(problem.activation.low), high = Splat(problem.activation.high);
  if constexpr (kRounds) {
    // One clamp serves both the activation and the range of a byte.
    const F32 least = ToFloat((problem.y_dtype == DType::kI8 ? -128 : 0) - y_zero);
    low = Limit(low * per_unit, least, least + 255.0f);
    high = Limit(high * per_unit, least, least + 255.0f);
  }
  auto* result = reinterpret_cast<Result*>(operands.y);

  const auto finish = [&](int lanes, auto ordinary) JAX_MKL_INLINE_LAMBDA {
    const std::byte* sums = panel.sums + column;
    for (const int64_t pixel : panel.pixel_offsets) {
      const int64_t at = start + pixel;
      F32 y = kQuantized ? ToFloat((I32)(Read<U32>(sums) - excess)) * scale + bias
                         : Read<F32>(sums) + bias;
      sums += kPanelOutputs * kStepBytes;
      if constexpr (std::is_same_v<Residual, float>) {
        if (residual) y += Load(residual + at, lanes);
      } else {
        y += ToFloat(Load(residual + at, lanes) - residual_zero) * residual_scale;
      }
      if (!ordinary && kind != Activation::Kind::kClamp) y = NamedValue(kind, y);
      y = Limit(kRounds ? y * per_unit : y, low, high);
      if constexpr (kRounds) {
        // The low byte of the sum with kRounder is the rounded value.
        Store(result + at, y == y ? (I32)(y + kRounder) + y_zero : y_zero, lanes);
      } else {
        Store(result + at, ordinary ? y : (Iota() < real ? y : F32{}), lanes);
      }
    }
  };
  if (real == kLanes && kind == Activation::Kind::kClamp) return finish(kLanes, std::true_type());
  finish(count, std::false_type());
}

template <class Result>
auto QuantizedFinisher(DType residual) {
  if (residual == DType::kI8) return FinishChannels<true, int8_t, Result>;
  if (residual == DType::kU8) return FinishChannels<true, uint8_t, Result>;
  return FinishChannels<true, float, Result>;
}

}  // namespace

template <Isa kTarget>
void Loops<kTarget>::Multiply(Arithmetic arithmetic, const ChunkProduct& product) {
  if (arithmetic == Arithmetic::kFloat) return MultiplyChunk<Floats>(product);
  if (arithmetic == Arithmetic::kBytes) return MultiplyChunk<Bytes>(product);
  MultiplyChunk<BytesWithVnni>(product);
}

template <Isa kTarget>
void Loops<kTarget>::Finish(const Problem& problem, const Operands& operands,
                            const PanelSums& panel) {
  const DType residual = operands.residual ? problem.residual_dtype : DType::kF32;
  const auto finish = !problem.quantized        ? FinishChannels<false, float, float>
                      : IsByte(problem.y_dtype) ? QuantizedFinisher<uint8_t>(residual)
                                                : QuantizedFinisher<float>(residual);
  const int64_t width = problem.blocked ? std::min<int64_t>(problem.y.block, kLanes) : kLanes;
  const int64_t end =
      problem.blocked ? RoundUp(panel.channels.end, problem.y.block) : panel.channels.end;
  for (int64_t channel = panel.channels.begin; channel < end; channel += width) {
    finish(problem, operands, panel, channel, std::min(end - channel, width),
           std::clamp<int64_t>(panel.channels.end - channel, 0, width));
  }
}

template <Isa kTarget>
void Loops<kTarget>::Stage(const Problem& problem, const Operands& operands, Range groups,
                           std::byte* to) {
  const uint32_t signs = problem.x_dtype == DType::kI8 ? 0x80808080 : 0;
  const int64_t inputs = problem.inputs, whole = inputs / kStepBytes, rest = inputs % kStepBytes;
  const std::byte* from = operands.x + groups.begin * inputs;
  auto* words = reinterpret_cast<uint32_t*>(to) + groups.begin * problem.steps;
  const auto copy = [&](int64_t steps) JAX_MKL_INLINE_LAMBDA {
    ForVectors(steps, [&](int64_t at, int count) JAX_MKL_INLINE_LAMBDA {
      StoreRaw<uint32_t>(words + at, LoadRaw<uint32_t>(from + at * kStepBytes, count) ^ signs,
                         count);
    });
    words += steps;
    from += steps * kStepBytes;
  };
  if (rest == 0) return copy(groups.size() * whole);

  const uint32_t kept = (1u << 8 * rest) - 1, filling = operands.x_zero * 0x01010101u & ~kept;
  for (int64_t left = groups.size(); left > 0; --left, from += rest) {
    if (whole > 0) copy(whole);
    uint32_t word = 0;
    if (left >= kStepBytes) {
      word = Read<uint32_t>(from);
    } else {
      std::memcpy(&word, from, rest);
    }
    *words++ = ((word ^ signs) & kept) | filling;
  }
}

template struct Loops<kIsa>;

}  // namespace jax_mkl::packed
