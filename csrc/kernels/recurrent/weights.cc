#include "kernels/recurrent/weights.h"

#include "gemm/pack.h"

namespace jax_mkl::recurrent {
namespace {

constexpr int64_t kRowsPerTask = 64;

}  // namespace

Weights::Weights(const Problem& problem, Direction direction, const Pieces& parts,
                 const Threads& threads)
    : problem_(problem),
      parts_(parts),
      depth_(direction == Direction::kForward ? problem.hidden : problem.width()),
      runs_(direction == Direction::kForward ? problem.gates : 1),
      line_stride_((depth_ | 1) * kCacheLineBytes),  // Odd, to spread lines over the cache's sets.
      packed_(CeilDiv(Columns(0), gemm::kLineColumns) * line_stride_,
              problem.packed ? 0 : problem.instances * parts.count) {
  if (problem.packed) {
    line_stride_ = depth_ * kCacheLineBytes;
    return;
  }
  const int64_t hidden = problem.hidden, width = problem.width();
  const Pieces pieces({0, depth_}, kRowsPerTask, kMostLanes);
  const int64_t tasks = problem.instances * parts.count * pieces.count;
  threads.ForBytes(2 * problem.w.bytes()).For(tasks, [&](int64_t task, int) {
    const int64_t part = task / pieces.count % parts.count;
    const int64_t instance = task / pieces.count / parts.count;
    const Range rows = pieces[task % pieces.count], units = parts[part];
    const auto pack = [&](int64_t start, int64_t stride, gemm::Index columns, int64_t column) {
      const int64_t offset = instance * hidden * width + rows.begin * stride + start;
      gemm::Pack({problem.dtype, problem.w.data, offset, {rows.size(), stride}, columns},
                 At(instance, part, rows.begin, column));
    };
    if (direction == Direction::kBackward) {
      return pack(units.begin * width, 1, {units.size(), width}, 0);
    }
    if (parts.count == 1) return pack(0, width, {width, 1}, 0);
    for (int64_t gate = 0; gate < runs_; ++gate) {
      pack(gate * hidden + units.begin, width, {units.size(), 1}, gate * GateStride(part));
    }
  });
}

gemm::Factor Weights::At(int64_t instance, int64_t part, int64_t row, int64_t column) const {
  gemm::Factor factor{nullptr, kCacheLineBytes, line_stride_};
  const std::byte* start = packed_.get(instance * parts_.count + part);
  if (problem_.packed) {
    const int64_t gate = column / GateStride(part);
    start = problem_.w.as<std::byte>();
    column += (instance * runs_ + gate) * depth_ + parts_[part].begin - gate * GateStride(part);
  }
  factor.data = start + row * factor.row_stride + factor.ColumnOffset(column);
  return factor;
}

void Weights::Multiply(int64_t instance, int64_t part, std::span<const int64_t> rows,
                       const float* a, int64_t a_stride, float* c, int64_t c_stride,
                       bool upwards) const {
  if (rows.empty()) return;
  const gemm::Blocking blocking(ThisMachine());
  // A tile's rows stay in the first-level cache, and two blocks in the second.
  const Pieces depths({0, depth_}, blocking.l1_size / gemm::kMostRows / 2);
  // In weights that come packed, the other parts' columns lie between a part's gates.
  const int64_t stretches = problem_.packed && parts_.count > 1 ? runs_ : 1;
  const Pieces columns({0, Columns(part) / stretches}, blocking.stream_size / depths.length,
                       std::max(blocking.panel_width, gemm::kLineColumns));
  const int64_t across = stretches * columns.count, blocks = depths.count * across;
  const auto block = [&](int64_t turn) {
    const int64_t index = upwards ? turn : blocks - 1 - turn;
    const int64_t shift = index % across / columns.count * columns.all.size();
    const Range span = columns[index % columns.count];
    return std::pair(depths[index / across], Range{shift + span.begin, shift + span.end});
  };
  const bool is_cached = depth_ * Columns(part) <= blocking.block_size;
  gemm::Lookahead lookahead;
  for (int64_t turn = 0; turn < blocks; ++turn) {
    const auto [depth, span] = block(turn);
    lookahead.Restart(1.0 * rows.size() * depth.size() * span.size());
    if (!is_cached && turn + 1 < blocks && std::ssize(rows) > 2) {
      const auto [next_depth, next_span] = block(turn + 1);
      lookahead.Add(At(instance, part, next_depth.begin, next_span.begin).data, 0,
                    next_depth.size() * kCacheLineBytes,
                    CeilDiv(next_span.size(), gemm::kLineColumns), line_stride_);
    }
    const gemm::Segment segment{0, 0, depth.size()};
    gemm::Multiply({.rows = std::ssize(rows),
                    .columns = span.size(),
                    .a = {a + depth.begin, a_stride * gemm::kStepBytes, rows.data()},
                    .segments = {&segment, 1},
                    .b = At(instance, part, depth.begin, span.begin),
                    .c = {c + span.begin, c_stride * gemm::kStepBytes, rows.data()},
                    .lookahead = lookahead,
                    .accumulates = turn >= across});
  }
}

}  // namespace jax_mkl::recurrent
