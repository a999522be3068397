// The direct kernel for bytes, with its products made by oneDNN's matmul, which brings AMX.
//
// oneDNN's convolutions choose a layout of their own, and so would reorder the weights at each
// call. Its matmul reads packed weights where they lie. Each worker gathers some windows into rows
// for it, and all that comes before and after the product stays ours.
#include <cstring>
#include <functional>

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
    const auto describe = [&](int64_t rows, const dnnl::memory::desc& weights) {
      return dnnl::matmul::primitive_desc(Engine(), {{rows, depth}, u8, ab}, weights,
                                          {{rows, columns}, s32, ab}, SharedAttributes(), true);
    };
    const auto is_fast = [](const dnnl::primitive_desc_base& descriptor) {
      return descriptor && !std::string_view(descriptor.impl_info_str()).starts_with("ref");
    };
    // With whole blocks of steps, this is the order of packed weights.
    dnnl::memory::desc weights({depth, columns}, s8, BA16a16b4a);
    if (steps % kAmxSteps != 0 || !is_fast(describe(kMostMatmulRows, weights))) {
      const auto chosen = describe(kMostMatmulRows, {{depth, columns}, s8, any});
      if (!is_fast(chosen)) return;
      weights = chosen.weights_desc();
      const dnnl::reorder::primitive_desc reorder(Engine(), {{depth, columns}, s8, BA16b4a},
                                                  Engine(), weights, SharedAttributes(), true);
      if (!reorder) return;
      reorder_ = {reorder, {DNNL_ARG_FROM, DNNL_ARG_TO}, "matmul_weights", DType::kI8};
      reordered_bytes_ = static_cast<int64_t>(weights.get_size());
    }
    for (int64_t rows = kMatmulRows; rows <= kMostMatmulRows; rows += kMatmulRows) {
      const auto descriptor = describe(rows, weights);
      if (!is_fast(descriptor)) return;
      by_rows_.push_back(
          {descriptor, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}, "matmul", DType::kU8});
    }
  }

  bool exists() const { return std::ssize(by_rows_) == kMostMatmulRows / kMatmulRows; }
  const std::string& name() const { return by_rows_.back().name(); }
  int64_t reordered_bytes() const { return reordered_bytes_; }

  int64_t scratch_bytes() const {
    int64_t most = reorder_.scratch_bytes();
    for (const Primitive& matmul : by_rows_) most = std::max(most, matmul.scratch_bytes());
    return most;
  }

  void Reorder(const void* packed, void* room, void* scratch) const {
    if (reorder_) reorder_.Run(Threads(), {{DNNL_ARG_FROM, packed}, {DNNL_ARG_TO, room}}, scratch);
  }

  // Reads and writes `rows` rounded up to a whole matmul.
  void Run(int64_t rows, const void* a, const void* packed, const void* reordered, void* sums,
           void* scratch) const {
    by_rows_[(rows - 1) / kMatmulRows].Run(Threads(),
                                           {{DNNL_ARG_SRC, a},
                                            {DNNL_ARG_WEIGHTS, reorder_ ? reordered : packed},
                                            {DNNL_ARG_DST, sums}},
                                           scratch);
  }

  bool IsTrusted(const Problem& problem, gemm::Arithmetic arithmetic) const {
    ByteMatmul tried = *this;
    tried.reorder_ = reorder_.ForTrial();
    for (Primitive& matmul : tried.by_rows_) matmul = matmul.ForTrial();
    int64_t rows = 0;
    return std::ranges::all_of(by_rows_, [&](const Primitive& matmul) {
      rows += kMatmulRows;
      const Usage& usage = matmul.usage();
      return MayRun(usage, HasKnownFault(usage, problem), [&] {
        return TryOnce(usage, {rows, steps_, columns_, static_cast<int64_t>(arithmetic)},
                       [&] { return tried.GivesOurSums(rows, arithmetic); });
      });
    });
  }

 private:
  // On the very shape that will run, with bytes as large as the layer's may be.
  bool GivesOurSums(int64_t rows, gemm::Arithmetic arithmetic) const {
    const int64_t row_bytes = steps_ * kStepBytes, sum_bytes = rows * columns_ * kStepBytes;
    const int64_t weight_bytes = row_bytes * RoundUp(columns_, kLineColumns);
    Trial trial;
    const std::byte* a = trial.RandomBytes(rows * row_bytes);
    auto* const b = reinterpret_cast<int8_t*>(trial.RandomBytes(weight_bytes));
    if (arithmetic != gemm::Arithmetic::kBytesWithVnni) {
      for (int64_t i = 0; i < weight_bytes; i += 2) {
        if (std::abs(b[i] + b[i + 1]) > 128) b[i + 1] = (b[i] < 0 ? -128 : 128) - b[i];
      }
    }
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
    own.arithmetic = arithmetic;
    gemm::Multiply(own);

    std::byte *const room = trial.Poisoned(reordered_bytes_), *const scratch =
                                                                  trial.Poisoned(scratch_bytes());
    Reorder(b, room, scratch);
    Run(rows, a, b, room, found, scratch);
    return trial.intact() && std::memcmp(found, expected, sum_bytes) == 0;
  }

  int64_t steps_, columns_, reordered_bytes_ = 0;
  Primitive reorder_;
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
    const auto most = [&](auto bytes) {
      return std::max(std::invoke(bytes, matmuls_.front()), std::invoke(bytes, matmuls_.back()));
    };
    outline_.name = matmuls_.front().name();
    rows_ = Reserve(kMostMatmulRows * row_bytes_, threads);
    products_ = ReserveFloats(kMostMatmulRows * widest, threads);
    reordered_ = Reserve(most(&ByteMatmul::reordered_bytes), threads);
    matmul_scratch_ = Reserve(most(&ByteMatmul::scratch_bytes), threads);
  }

  bool IsTrusted() const {
    const auto arithmetic = gemm::ArithmeticOf(p_.dtype, ThisMachine(), p_.bounded_pairs);
    return !matmuls_.empty() && std::ranges::all_of(matmuls_, [&](const ByteMatmul& matmul) {
      return matmul.IsTrusted(p_, arithmetic);
    });
  }

  bool UsesAmxInPlace() const {
    return std::ranges::all_of(matmuls_, [](const ByteMatmul& matmul) {
      return matmul.name().find("amx") != std::string::npos && matmul.reordered_bytes() == 0;
    });
  }

 private:
  const ByteMatmul& MatmulFor(int64_t columns) const {
    return columns == blocks_.columns[0].size() ? matmuls_.front() : matmuls_.back();
  }

  Panels Hold(Task& task, int64_t index) const override {
    const Panels panels = Direct::Hold(task, index);
    MatmulFor(blocks_[index].columns.size())
        .Reorder(panels.first.data, reordered_.in(task.scratch, task.worker),
                 matmul_scratch_.in(task.scratch, task.worker));
    return panels;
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
        .Run(product.rows, rows, product.b.data, reordered_.in(task.scratch, task.worker), sums,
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
  Region rows_, products_, reordered_, matmul_scratch_;
};

}  // namespace

Planned PlanOneDnnBytes(const Problem& p, const Threads& threads) {
  // Without VNNI, oneDNN adds pairs of products in 16 bits.
  const bool saturates = !ThisMachine().vnni && !p.bounded_pairs;
  if (saturates || p.groups > 1 || p.pixels() < kFewestMatmulRows) return nullptr;
  const bool is_asked_for = p.preference == Preference::kOneDnn;
  if (!is_asked_for && p.taps() * p.steps() % kAmxSteps != 0) return nullptr;
  auto kernel = std::make_unique<OneDnnBytes>(p, threads.count());
  const bool gains = is_asked_for || kernel->UsesAmxInPlace();
  return gains && kernel->IsTrusted() ? std::move(kernel) : nullptr;
}

}  // namespace jax_mkl::conv
