// (cotangent, result, workspace, query, key, value, what is optional) -> (the cotangents of the
// query, the key, the value, and of the bias if there is a fourth result). Scores are made again.
#include "kernels/attention/bias_gradient.h"
#include "kernels/attention/block.h"
#include "runtime/checks.h"
#include "runtime/memory.h"
#include "runtime/target.h"

namespace jax_mkl::attention {
namespace {

struct Cotangents {
  Sequences result, query, key, value;
};

// The cotangents of one head's keys and values, from some of its queries.
struct KeySums {
  KeySums(const Problem& problem, Arena& arena)
      : key(arena.Take(problem.key.length, problem.key.size)),
        value(arena.Take(problem.value.length, problem.value.size)) {}

  void Store(const Cotangents& to, Head head, Range keys) const {
    attention::Store(key.From(keys.begin), to.key.View(head, keys));
    attention::Store(value.From(keys.begin), to.value.View(head, keys));
  }

  Matrix key, value;
};

class BackwardWorker {
 public:
  BackwardWorker(const Problem& problem, const Plan& plan, Arena& arena)
      : problem_(problem),
        plan_(plan),
        block_(problem, plan, arena),
        key_rows_(problem.key, plan, false, arena),
        value_columns_(problem.value, plan, true, arena),
        results_(arena.Take(plan.rows, problem.value.size)),
        dresults_(arena.Take(plan.rows, problem.value.size)),
        dqueries_(arena.Take(plan.rows, problem.query.size)),
        dscores_(arena.Take(plan.rows, plan.tiles.length)) {}

  // `dbias` is null, or laid out as the part of the bias that this head reads.
  void Run(const Cotangents& cotangents, Head head, int64_t part, std::optional<Head> next_head,
           const KeySums& sums, float* dbias) {
    block_.BeginHead(head);
    key_rows_.Restart(head);
    value_columns_.Restart(head);
    for (const Matrix& sum : {sums.key, sums.value}) sum.Clear(problem_.key.length);
    for (int64_t index = part; index < plan_.blocks.count; index += plan_.parts) {
      const Range positions = plan_.blocks[index];
      Begin(cotangents.result, positions, dbias);
      block_.FetchAhead(index + plan_.parts, next_head,
                        {&problem_.query, &problem_.result, &cotangents.result}, 5);
      Differentiate(sums);
      Store(dqueries_, cotangents.query.View(head, positions));
    }
  }

 private:
  void Begin(const Sequences& dresult, Range positions, float* dbias) {
    const Head head = block_.head;
    block_.Begin(positions);
    Load(problem_.result.View(head, positions), results_);
    Load(dresult.View(head, positions), dresults_);
    JAX_MKL_DISPATCH(Loops, SetDeltas)(block_.rows, results_, dresults_);
    const float* bias = dbias ? block_.bias() : nullptr;
    block_.ForStatistics([&](Row& row, const float* statistics) {
      row.peak = statistics[0];
      row.share = statistics[1];
      if (dbias) row.bias_gradient = dbias + (row.bias - bias);
    });
    dqueries_.Clear(std::ssize(block_.rows));
  }

  void Differentiate(const KeySums& sums) {
    // A delta also shows a NaN or an infinity in the values or in the row's weights.
    const bool finite_rows =
        std::ranges::all_of(block_.rows, [](const Row& row) { return std::isfinite(row.delta); });
    const auto is_finite = [&](int64_t tile) {
      return finite_rows && std::isfinite(block_.Reach(tile));
    };
    block_.ForKeys(is_finite, [&](Range keys, bool hidden) {
      const Matrix weights = block_.scores;
      block_.MultiplyByKeys(block_.queries, block_.key_columns, keys, hidden, weights);
      // A bias that is added to hidden scores has a gradient there.
      block_.MultiplyByKeys(dresults_, value_columns_, keys, hidden && !problem_.bias_last,
                            dscores_);
      JAX_MKL_DISPATCH(Loops, Differentiate)(problem_, block_.rows, keys, weights, dscores_);
      block_.SumOverRows(weights, dresults_, keys, sums.value);
      if (hidden && is_finite(keys.begin / plan_.tiles.length)) return;
      block_.SumOverRows(dscores_, block_.queries, keys, sums.key);
      block_.SumOverKeys(dscores_, key_rows_, keys, dqueries_, true);
    });
  }

  const Problem& problem_;
  const Plan& plan_;
  Block block_;
  Panels key_rows_, value_columns_;
  Matrix results_, dresults_, dqueries_, dscores_;
};

class Backward {
 public:
  explicit Backward(Call& call)
      : problem_(call, 3, call.Operand(1), call.Operand(2)),
        plan_(problem_, ThisMachine(), call.threads, false) {
    const auto data = [&](int64_t index) {
      return DataLike("a cotangent", call.Result(index), call.Operand(3 + index));
    };
    cotangents_ = {
        problem_.result.WithData(DataLike("the cotangent", call.Operand(0), call.Operand(1))),
        problem_.query.WithData(data(0)), problem_.key.WithData(data(1)),
        problem_.value.WithData(data(2))};
    Require(std::ssize(call.results) <= 3 + problem_.bias.given, "there are too many results");
    if (call.results.size() == 4) {
      data(3);
      dbias_ = call.Result(3);
    }
  }

  std::string Name() const { return LoopsName(); }

  void Run() const {
    if (plan_.tasks == 0) {
      if (dbias_) std::fill_n(dbias_->as<float>(), dbias_->size(), 0.0f);
      return;
    }
    const BiasGradient dbias(problem_, plan_, dbias_);
    const int threads = plan_.threads.count();
    const Scratch scratch(BytesOf<BackwardWorker>(problem_, plan_), threads);
    // The parts of a head keep their sums until all are done.
    const bool whole = plan_.parts == 1;
    const Scratch sums(BytesOf<KeySums>(problem_), whole ? threads : plan_.items());
    const auto sums_at = [&](int64_t index) {
      Arena arena(sums.get<float>(index));
      return KeySums(problem_, arena);
    };
    const auto head_of = [&](int64_t item) { return dbias.HeadInTurn(item / plan_.parts); };

    plan_.threads.For(dbias.tasks(), [&](int64_t task, int thread) {
      Arena arena(scratch.get<float>(thread));
      BackwardWorker worker(problem_, plan_, arena);
      const Range items = dbias.Items(task);
      for (int64_t item = items.begin; item < items.end; ++item) {
        const KeySums own = sums_at(whole ? thread : item);
        worker.Run(cotangents_, head_of(item), item % plan_.parts,
                   item + 1 < items.end ? std::optional(head_of(item + 1)) : std::nullopt, own,
                   dbias.Begin(task, item));
        if (whole) own.Store(cotangents_, head_of(item), plan_.tiles.all);
      }
    });
    dbias.Finish();
    if (whole) return;
    plan_.threads.For(plan_.heads * plan_.tiles.count, [&](int64_t task, int) {
      const int64_t first = task / plan_.tiles.count * plan_.parts;
      const Range keys = plan_.tiles[task % plan_.tiles.count];
      const KeySums total = sums_at(first);
      for (int64_t item = first + 1; item < first + plan_.parts; ++item) {
        total.key.Add(sums_at(item).key, keys);
        total.value.Add(sums_at(item).value, keys);
      }
      total.Store(cotangents_, head_of(first), keys);
    });
  }

 private:
  Problem problem_;
  Plan plan_;
  Cotangents cotangents_;
  std::optional<Array> dbias_;
};

constexpr Target kBackward = TargetOf<Backward>("jax_mkl_attention_backward");
const Registration<kBackward> backward;

}  // namespace
}  // namespace jax_mkl::attention
