#include "gemm/tile.h"

#include <array>

#include "runtime/simd.h"

namespace jax_mkl::gemm {
namespace {

using namespace simd;

constexpr int kMostVectors = MostVectors(kIsa);

template <class T>
JAX_MKL_INLINE T Read(uintptr_t address) {
  T value;
  std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof(value));
  return value;
}

// Each kind of arithmetic says how to read a step of either factor, and how to add their product.
struct Floats {
  static constexpr Arithmetic kArithmetic = Arithmetic::kFloat;
  using Sum = F32;
  static JAX_MKL_INLINE F32 A(uintptr_t from) { return Splat(Read<float>(from)); }
  static JAX_MKL_INLINE F32 B(uintptr_t from) { return Read<F32>(from); }
  static JAX_MKL_INLINE F32 Add(F32 sum, F32 a, F32 b) { return sum + a * b; }
};

// Without VNNI, the instruction that multiplies bytes saturates. So they are widened to 16 bits.
struct Bytes {
  static constexpr Arithmetic kArithmetic = Arithmetic::kBytes;
  using Sum = U32;
  struct Halves {
    I16 even, odd;
  };

  static JAX_MKL_INLINE Halves A(uintptr_t from) {
    const U16 pairs = (U16)Splat(Read<uint32_t>(from));
    return {(I16)(pairs & 0xff), (I16)(pairs >> 8)};
  }
  static JAX_MKL_INLINE Halves B(uintptr_t from) {
    const U16 pairs = Read<U16>(from);
    return {(I16)(pairs << 8) >> 8, (I16)pairs >> 8};
  }
  static JAX_MKL_INLINE U32 Add(U32 sum, Halves a, Halves b) {
    return sum + (PairSums(a.even, b.even) + PairSums(a.odd, b.odd));
  }
};

#if JAX_MKL_ISA == 2
struct BytesWithVnni {
  static constexpr Arithmetic kArithmetic = Arithmetic::kBytesWithVnni;
  using Sum = U32;
  static JAX_MKL_INLINE U32 A(uintptr_t from) { return Splat(Read<uint32_t>(from)); }
  static JAX_MKL_INLINE U32 B(uintptr_t from) { return Read<U32>(from); }
  static JAX_MKL_INLINE U32 Add(U32 sum, U32 a, U32 b) { return AddByteProducts(sum, a, b); }
};
#else
using BytesWithVnni = Bytes;
#endif

// Addresses are numbers, since the one after the last step may lie outside the array.
struct Tile {
  uintptr_t a[kMostTransposedRows], c[kMostTransposedRows];
  uintptr_t b;
  int64_t column_bytes;
  std::span<const uintptr_t> fetches;
};

template <int kRows, int kVectors, class Body>
JAX_MKL_INLINE void ForSums(const Body& body) {
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) body(r, v);
  }
}

template <class Kind, bool kTransposed, int kRows, int kVectors>
void Microkernel(const Product& product, const Tile& tile) {
  using Sum = typename Kind::Sum;
  Sum sums[kRows][kVectors];
  ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA { sums[r][v] = Sum{}; });
  const Factor factor = product.b;
  const int64_t a_step = kTransposed ? product.transposed_step : kStepBytes;
  const uintptr_t *fetch = tile.fetches.data(), *const fetched = fetch + tile.fetches.size();
  for (const Segment& segment : product.segments) {
    uintptr_t at = segment.a_offset + (kTransposed ? tile.a[0] : 0);
    uintptr_t b = tile.b + segment.b_row * factor.row_stride;
    const auto step = [&]() JAX_MKL_INLINE_LAMBDA {
      decltype(Kind::B(b)) panel[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) panel[v] = Kind::B(b + factor.ColumnOffset(v * kLanes));
      ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
        const auto a = Kind::A(at + (kTransposed ? r * kStepBytes : tile.a[r]));
        sums[r][v] = Kind::Add(sums[r][v], a, panel[v]);
      });
      at += a_step;
      b += factor.row_stride;
      // Keeps the compiler from giving each row and vector a pointer of its own to advance.
      asm("" : "+r"(at), "+r"(b));
    };
    int64_t left = segment.steps;
    // Whole tiles do nearly all the work, so only they are worth the code of an unrolled loop.
    if constexpr (kRows == MostRows(kIsa, kVectors, kTransposed, Kind::kArithmetic)) {
      for (; left >= 4; left -= 4) {
        if (fetch != fetched) Lookahead::Fetch(*fetch++);
#pragma GCC unroll 4
        for (int turn = 0; turn < 4; ++turn) step();
      }
    }
#pragma GCC unroll 1
    for (; left > 0; --left) step();
  }
#pragma GCC unroll 1
  while (fetch != fetched) Lookahead::Fetch(*fetch++);

  const int64_t column = tile.column_bytes;
  if (product.accumulates) {
    ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
      sums[r][v] += Read<Sum>(tile.c[r] + column + v * sizeof(Sum));
    });
  }
  if (const auto addend = reinterpret_cast<uintptr_t>(product.addend); !kTransposed && addend) {
    ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
      sums[r][v] += Read<Sum>(addend + column + v * sizeof(Sum));
    });
  }
  typedef Sum Unaligned __attribute__((aligned(kStepBytes)));
  ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
    reinterpret_cast<Unaligned*>(tile.c[r] + column)[v] = sums[r][v];
  });
}

template <class Kind, bool kTransposed, int kRows, int kVectors>
constexpr auto MicrokernelUpTo() {
  constexpr int kMost = MostRows(kIsa, kVectors, kTransposed, Kind::kArithmetic);
  return &Microkernel<Kind, kTransposed, std::min(kRows, kMost), kVectors>;
}

template <class Data>
JAX_MKL_INLINE uintptr_t AddressOf(const Rows<Data>& rows, int64_t row) {
  return reinterpret_cast<uintptr_t>(rows.data) +
         (rows.indices ? rows.indices[row] : row) * rows.stride;
}

// The rows of A stay in the first-level cache while the panels of B pass them.
template <class Kind, bool kTransposed>
void MultiplyTiles(const Product& product) {
  static constexpr auto kMicrokernels = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{MicrokernelUpTo<Kind, kTransposed, kShape / kMostVectors + 1,
                                      kShape % kMostVectors + 1>()...};
  }(std::make_integer_sequence<int, kMostTransposedRows * kMostVectors>());

  const int vectors = static_cast<int>(CeilDiv(product.columns, kLanes));
  const int panels = (vectors + kMostVectors - 1) / kMostVectors;
  const int width = (vectors + panels - 1) / panels;
  const int most = MostRows(kIsa, width, kTransposed, Kind::kArithmetic);
  int64_t steps = 0;
  for (const Segment& segment : product.segments) steps += segment.steps;

  Tile tile;
  for (int64_t row = 0, rows; row < product.rows; row += rows) {
    // Two short tiles take less time than a whole one and a remnant.
    const int64_t left = product.rows - row;
    rows = left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
    for (int r = 0; r < rows; ++r) {
      tile.a[r] = AddressOf(product.a, row + r);
      tile.c[r] = AddressOf(product.c, row + r);
    }
    for (int first = 0; first < vectors; first += width) {
      const int count = std::min(width, vectors - first);
      tile.b = reinterpret_cast<uintptr_t>(product.b.data) + product.b.ColumnOffset(first * kLanes);
      tile.column_bytes = first * sizeof(F32);
      tile.fetches = product.lookahead.Take(
          rows * steps * std::min<int64_t>(count * kLanes, product.columns - first * kLanes));
      kMicrokernels[(rows - 1) * kMostVectors + count - 1](product, tile);
    }
  }
}

}  // namespace

template <Isa kTarget>
void TileLoops<kTarget>::Multiply(const Product& product) {
  if (product.transposed_step) return MultiplyTiles<Floats, true>(product);
  if (product.arithmetic == Arithmetic::kFloat) return MultiplyTiles<Floats, false>(product);
  if (product.arithmetic == Arithmetic::kBytes) return MultiplyTiles<Bytes, false>(product);
  MultiplyTiles<BytesWithVnni, false>(product);
}

template struct TileLoops<kIsa>;

}  // namespace jax_mkl::gemm
