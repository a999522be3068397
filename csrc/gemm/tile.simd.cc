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
  static JAX_MKL_INLINE F32 Add(F32 sum, F32 a, F32 b) { return AddProduct(sum, a, b); }
};

// Where a value of A meets only one vector, AVX-512 loads it within the multiplication.
struct NarrowFloats : Floats {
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

struct BFloat16Pairs : Floats {
  static JAX_MKL_INLINE F32 Add(F32 sum, F32 a, F32 b) { return AddPairProducts(sum, a, b); }
};
#else
// No machine that runs this build asks for these.
using BytesWithVnni = Bytes;
using BFloat16Pairs = Floats;
#endif

// The rows of a tile in A or in C. Addresses are numbers, since the one after the last step may lie
// outside the array.
struct TileRows {
  template <class Data>
  JAX_MKL_INLINE TileRows(const Rows<Data>& rows, int64_t first)
      : start(reinterpret_cast<uintptr_t>(rows.data) + (rows.indices ? 0 : first * rows.stride)),
        stride(rows.stride),
        indices(rows.indices ? rows.indices + first : kInOrder) {}

  JAX_MKL_INLINE uintptr_t operator[](int row) const { return start + indices[row] * stride; }

  static constexpr int64_t kInOrder[kMostTransposedRows] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  uintptr_t start, stride;
  const int64_t* indices;
};

template <int kRows, int kVectors, class Body>
JAX_MKL_INLINE void ForSums(const Body& body) {
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) body(r, v);
  }
}

template <class Kind, bool kTransposed, int kRows, int kVectors>
void Microkernel(const Product& product, int64_t row, int64_t column) {
  using Sum = typename Kind::Sum;
  constexpr int64_t kStepWork = kRows * kVectors * kLanes;
  Sum sums[kRows][kVectors];
  ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA { sums[r][v] = Sum{}; });
  const Factor factor = product.b;
  const uintptr_t panel = reinterpret_cast<uintptr_t>(factor.data) + factor.ColumnOffset(column);
  const int64_t a_step = kTransposed ? product.transposed_step : kStepBytes;
  const TileRows a_rows(product.a, row);
  uintptr_t a[kRows];
#pragma GCC unroll 12
  for (int r = 0; r < kRows; ++r) a[r] = kTransposed ? r * kStepBytes : a_rows[r];

  int64_t wait = product.lookahead.wait;
  for (const Segment& segment : product.segments) {
    uintptr_t at = segment.a_offset + (kTransposed ? a_rows.start : 0);
    uintptr_t b = panel + segment.b_row * factor.row_stride;
    const auto step = [&]() JAX_MKL_INLINE_LAMBDA {
      decltype(Kind::B(b)) line[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) line[v] = Kind::B(b + factor.ColumnOffset(v * kLanes));
      ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
        sums[r][v] = Kind::Add(sums[r][v], Kind::A(at + a[r]), line[v]);
      });
      at += a_step;
      b += factor.row_stride;
      // Keeps the compiler from giving each row and vector a pointer of its own to advance.
      asm("" : "+r"(at), "+r"(b));
    };
    int64_t left = segment.steps;
    // Whole tiles do nearly all the work, so only they are worth the code of an unrolled loop.
    // Widened bytes have no registers to spare for one.
    if constexpr (Kind::kArithmetic != Arithmetic::kBytes &&
                  kRows == MostRows(kIsa, kVectors, kTransposed, Kind::kArithmetic)) {
      for (; left >= 4; left -= 4) {
        if ((wait -= 4 * kStepWork) < 0) [[unlikely]]
          wait += product.lookahead.Fetch();
#pragma GCC unroll 4
        for (int turn = 0; turn < 4; ++turn) step();
      }
    }
#pragma GCC unroll 1
    for (; left > 0; --left) {
      if ((wait -= kStepWork) < 0) [[unlikely]]
        wait += product.lookahead.Fetch();
      step();
    }
  }
  while (wait < 0) wait += product.lookahead.Fetch();
  product.lookahead.wait = wait;

  using Number = std::remove_reference_t<decltype(sums[0][0][0])>;
  const TileRows c(product.c, row);
  const int last = static_cast<int>(
      std::min<int64_t>(product.columns - column - (kVectors - 1) * kLanes, kLanes));
  const auto place = [&](uintptr_t start, int v) JAX_MKL_INLINE_LAMBDA {
    return reinterpret_cast<void*>(start + column * kStepBytes + v * sizeof(Sum));
  };
  const auto add = [&](const auto& start) JAX_MKL_INLINE_LAMBDA {
    ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
      sums[r][v] += LoadRaw<Number>(place(start(r), v), v + 1 < kVectors ? kLanes : last);
    });
  };
  if (product.accumulates) add([&](int r) JAX_MKL_INLINE_LAMBDA { return c[r]; });
  if (!kTransposed && product.addend) {
    add([&](int) JAX_MKL_INLINE_LAMBDA { return reinterpret_cast<uintptr_t>(product.addend); });
  }
  uintptr_t to;
  ForSums<kRows, kVectors>([&](int r, int v) JAX_MKL_INLINE_LAMBDA {
    if (v == 0) to = c[r];
    StoreRaw<Number>(place(to, v), sums[r][v], v + 1 < kVectors ? kLanes : last);
  });
}

template <class Kind, bool kTransposed, int kRows, int kVectors>
constexpr auto MicrokernelUpTo() {
  constexpr int kMost = MostRows(kIsa, kVectors, kTransposed, Kind::kArithmetic);
  constexpr bool kNarrow = std::is_same_v<Kind, Floats> && kIsa == Isa::kAvx512 && kVectors == 1;
  return &Microkernel<std::conditional_t<kNarrow, NarrowFloats, Kind>, kTransposed,
                      std::min(kRows, kMost), kVectors>;
}

// With one or two rows, a panel has too few sums to hide the time that each addition takes. So
// these tiles span several. Gives how many vectors they have covered.
template <int kRows>
int MultiplyFlatTiles(const Product& product, int vectors) {
  constexpr int kVectors = 8 / kRows;
  int first = 0;
  if constexpr (kVectors > kMostVectors) {
    for (; first + kVectors <= vectors; first += kVectors) {
      Microkernel<Floats, false, kRows, kVectors>(product, 0, first * kLanes);
    }
  }
  return first;
}

// The rows of A stay in the first-level cache while the panels of B pass them.
template <class Kind, bool kTransposed>
void MultiplyTiles(const Product& product) {
  static constexpr auto kMicrokernels = []<int... kShape>(std::integer_sequence<int, kShape...>) {
    return std::array{MicrokernelUpTo<Kind, kTransposed, kShape / kMostVectors + 1,
                                      kShape % kMostVectors + 1>()...};
  }(std::make_integer_sequence<int, kMostTransposedRows * kMostVectors>());

  const int vectors = static_cast<int>(CeilDiv(product.columns, kLanes));
  int start = 0;
  if constexpr (std::is_same_v<Kind, Floats> && !kTransposed) {
    if (product.rows == 1) start = MultiplyFlatTiles<1>(product, vectors);
    if (product.rows == 2) start = MultiplyFlatTiles<2>(product, vectors);
    if (start == vectors) return;
  }
  const int panels = (vectors - start + kMostVectors - 1) / kMostVectors;
  const int width = (vectors - start + panels - 1) / panels;
  const int most = MostRows(kIsa, width, kTransposed, Kind::kArithmetic);
  for (int64_t row = 0, rows; row < product.rows; row += rows) {
    // Two short tiles take less time than a whole one and a remnant.
    const int64_t left = product.rows - row;
    rows = left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
    for (int first = start; first < vectors; first += width) {
      const int count = std::min(width, vectors - first);
      kMicrokernels[(rows - 1) * kMostVectors + count - 1](product, row, first * kLanes);
    }
  }
}

}  // namespace

template <Isa kTarget>
void TileLoops<kTarget>::Multiply(const Product& product) {
  if (product.arithmetic == Arithmetic::kBFloat16Pairs) {
    return MultiplyTiles<BFloat16Pairs, true>(product);
  }
  if (product.transposed_step) return MultiplyTiles<Floats, true>(product);
  if (product.arithmetic == Arithmetic::kFloat) return MultiplyTiles<Floats, false>(product);
  if (product.arithmetic == Arithmetic::kBytes) return MultiplyTiles<Bytes, false>(product);
  MultiplyTiles<BytesWithVnni, false>(product);
}

template struct TileLoops<kIsa>;

}  // namespace jax_mkl::gemm
