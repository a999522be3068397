// The direct kernel for bytes, with its products made by oneDNN's matmul, which brings AMX.
//
// oneDNN's convolutions choose a layout of their own, and so would reorder the weights at each
// call. Its matmul reads packed weights where they lie. Each worker gathers some windows into rows
// for it, and all that comes before and after the product stays ours.
#include <cstring>

#include "kernels/conv/direct.h"
#include "kernels/conv/onednn_faults.h"
#include "runtime/onednn.h"
#include "runtime/trial.h"
#include "runtime/trust.h"

namespace jax_mkl::conv {
namespace {

using gemm::kStepBytes, gemm::kLineColumns;

// A matmul has a fixed number of rows: one, two or three times this.
constexpr int64_t kMatmulRows = 32, kMostMatmulRows = 3 * kMatmulRows;
// With fewer rows than this, most of the smallest matmul would be wasted.
constexpr int64_t kFewestMatmulRows = 12;
// AMX takes this many steps at a time.
constexpr int64_t kAmxSteps = 16;
// oneDNN may pass its sums through float32, which holds every integer below this.
constexpr uint32_t kExactSums = 1 << 24;

// The products with a block of one width.
class ByteMatmul {
 public:
  ByteMatmul(int64_t steps, int64_t columns) : steps_(steps), columns_(columns) {
    using enum dnnl::memory::format_tag;
    const auto u8 = ToOneDnn(DType::kU8), s8 = ToOneDnn(DType::kI8), s32 = ToOneDnn(DType::kI32);
    const OneDnnThreads planned(1);
    const int64_t depth = steps * kStepBytes;
    // With whole blocks of steps, this is the order of packed weights.
    const dnnl::memory::desc weights({depth, columns}, s8, BA16a16b4a);
    for (int64_t rows = kMatmulRows; rows <= kMostMatmulRows; rows += kMatmulRows) {
      const dnnl::matmul::primitive_desc descriptor(Engine(), {{rows, depth}, u8, ab}, weights,
                                                    {{rows, columns}, s32, ab}, SharedAttributes(),
                                                    true);
      if (!descriptor) return;
      by_rows_.push_back(
          {descriptor, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}, "matmul", DType::kU8});
    }
  }

  bool exists() const { return std::ssize(by_rows_) == kMostMatmulRows / kMatmulRows; }
  const std::string& name() const { return by_rows_.back().name(); }

  int64_t scratch_bytes() const {
    int64_t most = 0;
    for (const Primitive& matmul : by_rows_) most = std::max(most, matmul.scratch_bytes());
    return most;
  }

  // Reads and writes `rows` rounded up to a whole matmul.
  void Run(int64_t rows, const void* a, const void* packed, void* sums, void* scratch) const {
    by_rows_[(rows - 1) / kMatmulRows].Run(
        Threads(), {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DST, sums}}, scratch);
  }

  bool IsTrusted(const Problem& problem) const {
    ByteMatmul tried = *this;
    for (Primitive& matmul : tried.by_rows_) matmul = matmul.ForTrial();
    int64_t rows = 0;
    return std::ranges::all_of(by_rows_, [&](const Primitive& matmul) {
      rows += kMatmulRows;
      const Usage& usage = matmul.usage();
      // Without VNNI, generated kernels saturate and the reference kernel is very slow. Tests can
      // have that one tried all the same.
      const bool is_sound = ThisMachine().vnni && usage.implementation.starts_with("brg");
      return MayRun(usage, !is_sound || HasKnownFault(usage, problem), [&] {
        return TryOnce(usage, {rows, steps_, columns_}, [&] { return tried.GivesOurSums(rows); });
      });
    });
  }

 private:
  // On the very shape that will run, with bytes that would saturate 16 bits.
  bool GivesOurSums(int64_t rows) const {
    const int64_t row_bytes = steps_ * kStepBytes, sum_bytes = rows * columns_ * kStepBytes;
    const int64_t weight_bytes = row_bytes * RoundUp(columns_, kLineColumns);
    Trial trial;
    const std::byte* a = trial.RandomBytes(rows * row_bytes);
    const std::byte* b = trial.RandomBytes(weight_bytes);
    std::byte *const expected = trial.Poisoned(sum_bytes), *const found = trial.Poisoned(sum_bytes);
    const gemm::Segment all{0, 0, steps_};
    gemm::Lookahead idle;
    gemm::Product own{rows,
                      columns_,
                      {a, row_bytes},
                      {&all, 1},
                      {b, kCacheLineBytes, steps_ * kCacheLineBytes},
                      {expected, columns_ * kStepBytes},
                      idle};
    own.arithmetic = gemm::ArithmeticOf(DType::kU8, ThisMachine(), /*bounded_pairs=*/false);
    gemm::Multiply(own);

    Run(rows, a, b, found, trial.Poisoned(scratch_bytes()));
    return trial.intact() && std::memcmp(found, expected, sum_bytes) == 0;
  }

  int64_t steps_, columns_;
  std::vector<Primitive> by_rows_;
};

class OneDnnBytes final : public Direct {
 public:
  OneDnnBytes(const Problem& problem, int threads)
      : Direct(problem, ThisMachine(), threads, 2 * kMostMatmulRows),
        row_bytes_(p_.taps() * p_.steps() * kStepBytes) {
    // A chunk of packed weights is no matrix that oneDNN can describe.
    if (blocks_.chunks() > 1) return;
    const int64_t widest = blocks_.columns[0].size();
    matmuls_.emplace_back(row_bytes_ / kStepBytes, widest);
    const int64_t last = blocks_.columns[blocks_.columns.count - 1].size();
    if (last != widest) matmuls_.emplace_back(row_bytes_ / kStepBytes, last);
    if (!std::ranges::all_of(matmuls_, &ByteMatmul::exists)) {
      matmuls_.clear();
      return;
    }
    outline_.name = matmuls_.front().name();
    rows_ = Reserve(kMostMatmulRows * row_bytes_, threads);
    products_ = ReserveFloats(kMostMatmulRows * widest, threads);
    matmul_scratch_ = Reserve(
        std::max(matmuls_.front().scratch_bytes(), matmuls_.back().scratch_bytes()), threads);
  }

  bool IsTrusted() const {
    return !matmuls_.empty() && std::ranges::all_of(matmuls_, [&](const ByteMatmul& matmul) {
      return matmul.IsTrusted(p_);
    });
  }

  bool UsesAmx() const {
    return std::ranges::all_of(matmuls_, [](const ByteMatmul& matmul) {
      return matmul.name().find("amx") != std::string::npos;
    });
  }

 private:
  const ByteMatmul& MatmulFor(int64_t columns) const {
    return columns == blocks_.columns[0].size() ? matmuls_.front() : matmuls_.back();
  }

  void MultiplyRows(Task& task, const gemm::Product& product) const override {
    for (int64_t first = 0; first < product.rows; first += kMostMatmulRows) {
      gemm::Product some = product;
      some.rows = std::min(product.rows - first, kMostMatmulRows);
      some.a.indices += first;
      some.c.indices += first;
      if (some.rows < kFewestMatmulRows || !MultipliesExactly(task, some)) gemm::Multiply(some);
    }
  }

  bool MultipliesExactly(const Task& task, const gemm::Product& product) const {
    std::byte* const rows = rows_.in<std::byte>(task.scratch, task.worker);
    uint32_t* const sums = products_.in<uint32_t>(task.scratch, task.worker);
    Gather(product, rows);
    MatmulFor(product.columns)
        .Run(product.rows, rows, product.b.data, sums,
             matmul_scratch_.in(task.scratch, task.worker));
    const int64_t columns = product.columns;
    const auto* const addend = static_cast<const uint32_t*>(product.addend);
    uint32_t bits = 0;
    for (int64_t row = 0; row < product.rows; ++row) {
      const uint32_t* from = sums + row * columns;
      auto* to = static_cast<uint32_t*>(product.c.data) + product.c.indices[row] * stride_;
      for (int64_t i = 0; i < columns; ++i) {
        // Both are below twice the bound only if the sum lies within it, either way.
        bits |= (from[i] + kExactSums) | (kExactSums - from[i]);
        to[i] = from[i] + (addend ? addend[i] : 0);
      }
    }
    return bits < 2 * kExactSums;
  }

  // Taps in the padding become zeros. Rows that only fill a matmul keep what they hold.
  void Gather(const gemm::Product& product, std::byte* to) const {
    for (int64_t row = 0; row < product.rows; ++row, to += row_bytes_) {
      const std::byte* from = Advance(product.a.data, product.a.indices[row] * product.a.stride);
      int64_t filled = 0;
      for (const auto [a_offset, b_row, steps] : product.segments) {
        std::fill(to + filled, to + b_row * kStepBytes, std::byte{0});
        std::memcpy(to + b_row * kStepBytes, Advance(from, a_offset), steps * kStepBytes);
        filled = (b_row + steps) * kStepBytes;
      }
      std::fill(to + filled, to + row_bytes_, std::byte{0});
    }
  }

  int64_t row_bytes_;
  std::vector<ByteMatmul> matmuls_;  // For the first block of columns, and a narrower last one.
  Region rows_, products_, matmul_scratch_;
};

}  // namespace

Planned PlanOneDnnBytes(const Problem& p, const Threads& threads) {
  if (p.groups > 1 || p.pixels() < kFewestMatmulRows || p.taps() * p.steps() % kAmxSteps != 0) {
    return nullptr;
  }
  auto kernel = std::make_unique<OneDnnBytes>(p, threads.count());
  const bool gains = p.preference == Preference::kOneDnn || kernel->UsesAmx();
  return gains && kernel->IsTrusted() ? std::move(kernel) : nullptr;
}

}  // namespace jax_mkl::conv
