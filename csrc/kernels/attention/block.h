// What both directions do with a block of queries: find its rows, and take it past the keys.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "kernels/attention/loops.h"
#include "kernels/attention/plan.h"

namespace jax_mkl::attention {

// Hands out a worker's scratch memory. Without any, it only counts.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  Matrix Take(int64_t rows, int64_t columns);
  int64_t bytes() const { return used_ * sizeof(float); }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// The scratch memory of a T that is made from these arguments and an Arena.
template <class T, class... Arguments>
int64_t BytesOf(const Arguments&... arguments) {
  Arena arena;
  T(arguments..., arena);
  return arena.bytes();
}

void Load(const gemm::View& from, Matrix to);
void Store(Matrix from, const gemm::View& to);
gemm::Factor AsFactor(Matrix matrix);

// A head's keys or values as the right factor of a product. Each tile is packed when first needed.
class Panels {
 public:
  // If `transposed`, the factor has a column for each key, and otherwise a row.
  Panels(const Sequences& source, const Plan& plan, bool transposed, Arena& arena);

  void Restart(Head head);
  // `keys` lie in one tile.
  gemm::Factor operator[](Range keys);
  gemm::View Unpacked(Range keys) const { return source_.View(head_, keys); }
  float Magnitude(int64_t tile);

 private:
  const Sequences& source_;
  const Pieces& tiles_;
  bool transposed_;
  int64_t line_bytes_;
  Head head_{};
  std::vector<int64_t> held_;  // The tile in each row of `memory_`.
  Matrix memory_;
  std::vector<std::optional<float>> magnitudes_;
};

class Block {
 public:
  Block(const Problem& problem, const Plan& plan, Arena& arena);

  void BeginHead(Head head);
  // Loads the queries, and points each row to its bias and masks.
  void Begin(Range positions);
  // Has the products of this block fetch what the next one reads: that is the block `next` of this
  // head, or else the first of `next_head`. `by_query` has the arrays that are read for each query.
  void FetchAhead(int64_t next, std::optional<Head> next_head,
                  std::initializer_list<const Sequences*> by_query, int products);

  // Calls visit(keys, hidden) on every key that can have weight. `hidden` says that no row sees any
  // of them. Even with no weight, a NaN or an infinity spreads, so keys are left out only from
  // tiles for which is_finite(tile) holds.
  template <class Finite, class Visit>
  void ForKeys(const Finite& is_finite, const Visit& visit) {
    const Pieces& tiles = plan_.tiles;
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      surveys_[tile] = JAX_MKL_DISPATCH(Loops, Inspect)(problem_, rows, tiles[tile]);
      if (surveys_[tile].live.size() > 0) visit(surveys_[tile].live, false);
    }
    const float lowest_peak = std::ranges::min(rows, {}, &Row::peak).peak;
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      const Range all = tiles[tile], live = surveys_[tile].live;
      if (live.size() == all.size()) continue;
      if (OthersAreWeightless(tile, lowest_peak) && is_finite(tile)) continue;
      for (const Range others : {Range{all.begin, live.begin}, Range{live.end, all.end}}) {
        if (others.size() > 0) visit(others, surveys_[tile].others_hidden);
      }
    }
  }

  // Calls body(row, its two floats in the workspace) for each row.
  template <class Body>
  void ForStatistics(const Body& body) {
    const int64_t group = problem_.query.group;
    auto row = rows.begin();
    for (int64_t position = positions_.begin; position < positions_.end; ++position) {
      for (int64_t member = 0; member < group; ++member) {
        body(*row++, problem_.Statistics(head.example, head.index * group + member, position));
      }
    }
  }

  // Where the head's part of the bias starts.
  const float* bias() const { return rows[0].bias - positions_.begin * problem_.bias.query_stride; }

  // A bound on the magnitude of the tile's scaled products.
  float Reach(int64_t tile);

  // Sets `to` to the product of `left` with the columns `keys` of `right`, or to 0 if `hidden`.
  void MultiplyByKeys(Matrix left, Panels& right, Range keys, bool hidden, Matrix to);
  // The product of a tile of scores with the rows `keys` of `right`.
  void SumOverKeys(Matrix scores, Panels& right, Range keys, Matrix to, bool accumulates);
  // Adds the product of a transposed tile with `right` to the rows `keys` of `to`.
  void SumOverRows(Matrix scores, Matrix right, Range keys, Matrix to);

  Head head{};
  std::vector<Row> rows;
  Matrix queries, scores;
  Panels key_columns;

 private:
  bool OthersAreWeightless(int64_t tile, float lowest_peak);
  void Multiply(gemm::Shape shape, int64_t depth, Matrix a, gemm::Factor b, Matrix c,
                bool accumulates);

  const Problem& problem_;
  const Plan& plan_;
  Range positions_;
  std::optional<float> query_magnitude_;
  std::vector<Survey> surveys_;
  gemm::Lookahead lookahead_;
};

}  // namespace jax_mkl::attention
