#include "kernels/reorder/trial.h"

#include <algorithm>
#include <numeric>

#include "runtime/trial.h"
#include "runtime/trust.h"

namespace jax_mkl::reorder {
namespace {

constexpr int64_t kSmallElements = 1 << 18;
// The blocks in which oneDNN transposes divide this.
constexpr int64_t kPeriod = 32;

using Distance = int64_t Step::*;

// How many elements a piece reaches over, in its source or in its target.
int64_t Span(const Piece& piece, Distance side) {
  int64_t span = 1;
  for (const Step& step : piece.steps) span += (step.count - 1) * step.*side;
  return span;
}

// Sets the distances of `small` on one side. A step that had no gap before it has none now.
void CloseUp(const Piece& piece, Piece& small, Distance side) {
  std::vector<size_t> order(piece.steps.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t index) { return piece.steps[index].*side; });
  int64_t covered = 1, small_covered = 1;
  for (size_t index : order) {
    const Step& step = piece.steps[index];
    Step& shorter = small.steps[index];
    const int64_t gap = std::max<int64_t>(step.*side - covered, 0);
    shorter.*side = small_covered + Shortened(gap, kPeriod, kPeriod);
    covered = step.count * step.*side;
    small_covered = shorter.count * shorter.*side;
  }
}

}  // namespace

Piece SmallPieceLike(const Piece& piece) {
  Piece small{0, 0, piece.steps};
  for (const bool innermost : {false, true}) {
    for (Step& step : small.steps) {
      if ((std::min(step.from, step.to) == 1) != innermost) continue;
      const int64_t fitting = kSmallElements / (small.size() / step.count);
      const int64_t period = innermost ? kPeriod : 1;
      step.count = Shortened(step.count, std::max(fitting, 2 * period), period);
    }
  }
  CloseUp(piece, small, &Step::from);
  CloseUp(piece, small, &Step::to);
  return small;
}

bool PassesTrial(const Primitive& primitive, const Piece& piece, const Threads& threads) {
  const int64_t size = SizeOf(primitive.usage().dtype);
  const int64_t read = Span(piece, &Step::from), written = Span(piece, &Step::to);
  if (std::max(read, written) > kLargestTrial) return false;
  std::vector<int64_t> numbers = {threads.count()};
  for (const Step& step : piece.steps)
    numbers.insert(numbers.end(), {step.count, step.from, step.to});
  return TryOnce(primitive.usage(), numbers, [&] {
    Trial trial;
    const std::byte* source = trial.RandomBytes(read * size);
    std::byte* const expected = trial.Poisoned(written * size);
    std::byte* const found = trial.Poisoned(written * size);
    CopyPiece({0, 0, piece.steps}, size, source, expected, threads);
    primitive.ForTrial().Run(threads, {{DNNL_ARG_FROM, source}, {DNNL_ARG_TO, found}});
    return trial.intact() && Agree(DType::kU8, found, expected, written * size);
  });
}

}  // namespace jax_mkl::reorder
