#include "kernels/attention/block.h"

namespace jax_mkl::attention {
namespace {

// The power of a score this far below its row's peak is 0 in float32.
constexpr float kVanishingGap = 104;
// For so few rows, as in decoding, to transpose the keys would take longer than to multiply them.
constexpr int64_t kMostUnpackedRows = 8;

template <class T>
const T* RowOf(const PerScore& array, int64_t offset, int64_t member, int64_t position) {
  if (!array.given) return nullptr;
  return static_cast<const T*>(array.data) + offset + member * array.head_stride +
         position * array.query_stride;
}

}  // namespace

Matrix Arena::Take(int64_t rows, int64_t columns) {
  const Matrix matrix{memory_ ? memory_ + used_ : nullptr, gemm::SkewedStride(columns), columns};
  used_ += rows * matrix.stride;
  return matrix;
}

gemm::Factor AsFactor(Matrix matrix) { return {matrix.data, matrix.stride * gemm::kStepBytes}; }

void Load(const gemm::View& from, Matrix to) { gemm::Pack(from, AsFactor(to)); }

void Store(Matrix from, const gemm::View& to) {
  JAX_MKL_DISPATCH(gemm::PackLoops, Unpack)(from.data, from.stride, to);
}

Panels::Panels(const Sequences& source, const Plan& plan, bool transposed, Arena& arena)
    : source_(source),
      tiles_(plan.tiles),
      transposed_(transposed),
      // An odd number of lines keeps a wide panel's columns apart in the cache.
      line_bytes_(((transposed ? source.size : tiles_.length) | 1) * kCacheLineBytes),
      // A single block reads each tile once, so they can share a place that stays in cache.
      held_(plan.blocks.count > plan.parts ? tiles_.count : 1),
      memory_(arena.Take(std::ssize(held_),
                         CeilDiv(transposed ? tiles_.length : source.size, gemm::kLineColumns) *
                             line_bytes_ / gemm::kStepBytes)),
      magnitudes_(tiles_.count) {}

void Panels::Restart(Head head) {
  head_ = head;
  std::ranges::fill(held_, -1);
  std::ranges::fill(magnitudes_, std::nullopt);
}

gemm::Factor Panels::operator[](Range keys) {
  const int64_t tile = keys.begin / tiles_.length, place = tile % std::ssize(held_);
  gemm::Factor factor{memory_[place], kCacheLineBytes, line_bytes_};
  if (std::exchange(held_[place], tile) != tile) {
    gemm::View view = Unpacked(tiles_[tile]);
    if (transposed_) std::swap(view.rows, view.columns);
    gemm::Pack(view, factor);
  }
  const int64_t skipped = keys.begin - tiles_[tile].begin;
  factor.data = static_cast<const std::byte*>(factor.data) +
                (transposed_ ? factor.ColumnOffset(skipped) : skipped * factor.row_stride);
  return factor;
}

float Panels::Magnitude(int64_t tile) {
  if (!magnitudes_[tile]) {
    magnitudes_[tile] = JAX_MKL_DISPATCH(Loops, Magnitude)(Unpacked(tiles_[tile]));
  }
  return *magnitudes_[tile];
}

Block::Block(const Problem& problem, const Plan& plan, Arena& arena)
    : queries(arena.Take(plan.rows, problem.query.size)),
      scores(arena.Take(plan.rows, plan.tiles.length)),
      key_columns(problem.key, plan, true, arena),
      problem_(problem),
      plan_(plan),
      surveys_(plan.tiles.count) {}

void Block::BeginHead(Head next) { key_columns.Restart(head = next); }

void Block::Begin(Range positions) {
  const Problem& p = problem_;
  positions_ = positions;
  query_magnitude_.reset();
  Load(p.query.View(head, positions), queries);
  const auto offset = [&](const PerScore& array) {
    return array.Offset(p.batch, head.example, head.index * p.query.group);
  };
  const int64_t bias = offset(p.bias), mask = offset(p.mask), keep = offset(p.keep);
  rows.resize(positions.size() * p.query.group);
  auto row = rows.begin();
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    const Range visible = p.Visible(head.example, position);
    for (int64_t member = 0; member < p.query.group; ++member) {
      *row++ = {visible, RowOf<float>(p.bias, bias, member, position),
                RowOf<uint8_t>(p.mask, mask, member, position),
                RowOf<uint8_t>(p.keep, keep, member, position)};
    }
  }
}

void Block::FetchAhead(int64_t next, std::optional<Head> next_head,
                       std::initializer_list<const Sequences*> by_query, int products) {
  const Problem& p = problem_;
  const int64_t keys = rows.back().visible.size();
  lookahead_.Restart(0.4 * products * std::ssize(rows) * keys * (p.key.size + p.value.size));
  const bool stays = next < plan_.blocks.count;
  if (!stays && !next_head) return;
  for (const Sequences* array : by_query) {
    gemm::Fetch(array->View(stays ? head : *next_head, plan_.blocks[stays ? next : 0]), lookahead_);
  }
  if (stays) return;
  for (const Sequences* array : {&p.key, &p.value}) {
    gemm::Fetch(array->View(*next_head, {0, std::min(array->length, 2 * plan_.tiles.length)}),
                lookahead_);
  }
}

float Block::Reach(int64_t tile) {
  if (!query_magnitude_) {
    query_magnitude_ = JAX_MKL_DISPATCH(Loops, Magnitude)(problem_.query.View(head, positions_));
  }
  // Twice the exact bound leaves room for rounding.
  return *query_magnitude_ * key_columns.Magnitude(tile) * (2 * problem_.key.size) *
         std::abs(problem_.scale);
}

bool Block::OthersAreWeightless(int64_t tile, float lowest_peak) {
  const float limit = lowest_peak - kVanishingGap;
  const Survey& survey = surveys_[tile];
  float fill = problem_.fill;
  if (problem_.bias_last) {
    fill += JAX_MKL_DISPATCH(Loops, HighestBias)(problem_, rows, plan_.tiles[tile]);
  }
  return (!problem_.hides() || fill < limit) &&
         (survey.others_hidden || survey.highest_other_bias + Reach(tile) < limit);
}

void Block::Multiply(gemm::Shape shape, int64_t depth, Matrix a, gemm::Factor b, Matrix c,
                     bool accumulates) {
  const gemm::Segment all{0, 0, depth};
  const int64_t a_bytes = a.stride * gemm::kStepBytes;
  // Whole vectors are quicker to store, and every matrix here has room for them.
  gemm::Multiply({.rows = shape.rows,
                  .columns = RoundUp(shape.columns, ThisMachine().lanes()),
                  .a = {a.data, shape.transposed ? gemm::kStepBytes : a_bytes},
                  .segments = {&all, 1},
                  .b = b,
                  .c = {c.data, c.stride * gemm::kStepBytes},
                  .lookahead = lookahead_,
                  .accumulates = accumulates,
                  .transposed_step = shape.transposed ? a_bytes : 0});
}

void Block::MultiplyByKeys(Matrix left, Panels& right, Range keys, bool hidden, Matrix to) {
  if (hidden) return to.Clear(std::ssize(rows));
  if (plan_.rows <= kMostUnpackedRows) {
    return JAX_MKL_DISPATCH(Loops, Dots)(left, std::ssize(rows), right.Unpacked(keys), to);
  }
  Multiply({std::ssize(rows), keys.size()}, left.columns, left, right[keys], to, false);
}

void Block::SumOverKeys(Matrix tile, Panels& right, Range keys, Matrix to, bool accumulates) {
  Multiply({std::ssize(rows), to.columns}, keys.size(), tile, right[keys], to, accumulates);
}

void Block::SumOverRows(Matrix tile, Matrix right, Range keys, Matrix to) {
  Multiply({keys.size(), to.columns, true}, std::ssize(rows), tile, AsFactor(right),
           to.From(keys.begin), true);
}

}  // namespace jax_mkl::attention
