// The targets behind layer norm, RMS norm, softmax and log-sum-exp. A scale with leading axes,
// which are the first axes of x, makes separate problems.
#include "kernels/norm/rows.h"

#include <algorithm>

#include "kernels/norm/checks.h"
#include "runtime/memory.h"
#include "runtime/range.h"
#include "runtime/target.h"

namespace jax_mkl::norm {
namespace {

// Enough rows to pay for a task's own sums of the parameters' gradients, and few enough to sum in
// float32.
constexpr int64_t kFewestRows = 64;
constexpr int64_t kMostRows = 1024;

Rows RowsOf(const Array& x) {
  RequireFloats("x", x, 1);
  return {.dtype = x.dtype, .length = x.dims.back(), .x = x.data};
}

// Cuts each problem's rows into chunks. `x` must not be empty.
class RowTasks {
 public:
  RowTasks(const Call& call, const Array& x, int64_t problems)
      : threads_(call.threads.ForBytes(2 * x.bytes())),
        problems_(problems),
        rows_(x.size() / x.dims.back() / problems) {
    const int64_t per_thread = CeilDiv(problems * rows_, threads_.count());
    const int64_t most =
        std::min(per_thread, std::clamp(per_thread / kTasksPerThread, kFewestRows, kMostRows));
    chunks_ = CeilDiv(rows_, most);
  }

  const Threads& threads() const { return threads_; }
  int64_t chunks() const { return chunks_; }

  // Calls body(rows, problem, chunk, worker).
  template <class Body>
  void For(const Rows& all, const Body& body) const {
    threads_.For(problems_ * chunks_, [&](int64_t task, int worker) {
      const int64_t problem = task / chunks_, chunk = task % chunks_;
      Rows rows = all;
      const Range part = Range::Part(rows_, chunks_, chunk);
      rows.begin = problem * rows_ + part.begin;
      rows.end = problem * rows_ + part.end;
      body(rows, problem, chunk, worker);
    });
  }

 private:
  Threads threads_;
  int64_t problems_, rows_, chunks_;
};

Dims ProblemAxes(const Array& x, const Array& scale) {
  Require(1 <= scale.rank() && scale.rank() <= x.rank(), "scale must have from 1 to ", x.rank(),
          " axes, got ", scale);
  return x.dims.first(scale.rank() - 1);
}

RowNorm ParseNorm(const Call& call) {
  return {call.Flag("centred"), static_cast<float>(call.Float("epsilon")), nullptr, nullptr};
}

// (x, scale, bias) -> (y)
void RunRowNorm(Call& call) {
  call.RequireCounts(3, 1);
  const Array& x = call.Operand(0);
  Rows all = RowsOf(x);
  all.out = DataLike("y", call.Result(0), x);
  const Dims leading = ProblemAxes(x, call.Operand(1));
  const float* scale = Vectors("scale", call.Operand(1), leading, all.length);
  const float* bias = Vectors("bias", call.Operand(2), leading, all.length);
  const RowNorm shared = ParseNorm(call);
  if (x.size() == 0) return;
  const auto loop = JAX_MKL_DISPATCH(RowLoops, Normalize);
  RowTasks(call, x, Product(leading))
      .For(all, [&](const Rows& rows, int64_t problem, int64_t, int) {
        RowNorm norm = shared;
        norm.scale = scale + problem * rows.length;
        norm.bias = bias + problem * rows.length;
        loop(rows, norm);
      });
}

// Adds up each of the `count` columns of `partial`, from `first` on, over its parts.
void AddParts(const Threads& threads, const Scratch& partial, int64_t parts, int64_t first,
              int64_t count, float* totals) {
  constexpr int64_t kBlock = 256;
  const int64_t bytes = parts * count * sizeof(float);
  threads.ForBytes(bytes).For(CeilDiv(count, kBlock), [&](int64_t block, int) {
    const int64_t begin = block * kBlock, size = std::min(kBlock, count - begin);
    double sums[kBlock] = {};
    for (int64_t part = 0; part < parts; ++part) {
      const float* terms = partial.get<float>(part) + first + begin;
      for (int64_t i = 0; i < size; ++i) sums[i] += terms[i];
    }
    std::copy_n(sums, size, totals + begin);
  });
}

// (dy, x, scale) -> (dx, dscale, dbias)
void RunRowNormBackward(Call& call) {
  call.RequireCounts(3, 3);
  const Array& x = call.Operand(1);
  Rows all = RowsOf(x);
  all.dy = DataLike("dy", call.Operand(0), x);
  all.out = DataLike("dx", call.Result(0), x);
  const Dims leading = ProblemAxes(x, call.Operand(2));
  const float* scale = Vectors("scale", call.Operand(2), leading, all.length);
  float* dscale = Vectors("dscale", call.Result(1), leading, all.length);
  float* dbias = Vectors("dbias", call.Result(2), leading, all.length);
  const RowNorm shared = ParseNorm(call);
  const int64_t count = call.Result(1).size();
  if (x.size() == 0) {
    std::fill_n(dscale, count, 0.0f);
    std::fill_n(dbias, count, 0.0f);
    return;
  }
  const RowTasks tasks(call, x, Product(leading));
  const bool is_cut = tasks.chunks() > 1;
  const Scratch partial(is_cut ? 2 * count * sizeof(float) : 0, tasks.chunks());
  const auto loop = JAX_MKL_DISPATCH(RowLoops, NormalizeBackward);
  tasks.For(all, [&](const Rows& rows, int64_t problem, int64_t chunk, int) {
    const int64_t first = problem * rows.length;
    float* scale_sums = (is_cut ? partial.get<float>(chunk) : dscale) + first;
    float* bias_sums = (is_cut ? partial.get<float>(chunk) + count : dbias) + first;
    std::fill_n(scale_sums, rows.length, 0.0f);
    std::fill_n(bias_sums, rows.length, 0.0f);
    RowNorm norm = shared;
    norm.scale = scale + first;
    loop(rows, norm, scale_sums, bias_sums);
  });
  if (!is_cut) return;
  AddParts(tasks.threads(), partial, tasks.chunks(), 0, count, dscale);
  AddParts(tasks.threads(), partial, tasks.chunks(), count, count, dbias);
}

// (x) -> (y)
void RunSoftmax(Call& call) {
  call.RequireCounts(1, 1);
  const Array& x = call.Operand(0);
  Rows all = RowsOf(x);
  all.out = DataLike("y", call.Result(0), x);
  if (x.size() == 0) return;
  const RowTasks tasks(call, x, 1);
  const int64_t floats = x.dtype == DType::kF32 ? 0 : BlockRows(all.length) * all.length;
  const Scratch blocks(floats * sizeof(float), tasks.threads().count());
  const auto loop = JAX_MKL_DISPATCH(RowLoops, Softmax);
  tasks.For(all, [&](const Rows& rows, int64_t, int64_t, int worker) {
    loop(rows, blocks.get<float>(worker));
  });
}

// (dy, y) -> (dx)
void RunSoftmaxBackward(Call& call) {
  call.RequireCounts(2, 1);
  const Array& y = call.Operand(1);
  Rows all = RowsOf(y);
  all.dy = DataLike("dy", call.Operand(0), y);
  all.out = DataLike("dx", call.Result(0), y);
  if (y.size() == 0) return;
  const auto loop = JAX_MKL_DISPATCH(RowLoops, SoftmaxBackward);
  RowTasks(call, y, 1).For(all, [&](const Rows& rows, int64_t, int64_t, int) { loop(rows); });
}

Rows Float32RowsOf(const Array& x) {
  Require(x.dtype == DType::kF32, "x must be float32, got ", x);
  return RowsOf(x);
}

float* OneForEachRow(std::string_view name, const Array& array, const Array& x) {
  return Vectors(name, array, x.dims.first(x.rank() - 1), 1);
}

// (x, shift) -> (the sum of exp(x - shift) over each row)
void RunExpSum(Call& call) {
  call.RequireCounts(2, 1);
  const Array& x = call.Operand(0);
  const Rows all = Float32RowsOf(x);
  const float* shifts = OneForEachRow("shift", call.Operand(1), x);
  float* sums = OneForEachRow("sum", call.Result(0), x);
  if (x.size() == 0) {
    std::fill_n(sums, call.Result(0).size(), 0.0f);
    return;
  }
  const auto loop = JAX_MKL_DISPATCH(RowLoops, SumExponentials);
  RowTasks(call, x, 1).For(all, [&](const Rows& rows, int64_t, int64_t, int) {
    loop(rows, shifts, sums);
  });
}

// (x, shift, dsum) -> (dsum * exp(x - shift))
void RunExpSumBackward(Call& call) {
  call.RequireCounts(3, 1);
  const Array& x = call.Operand(0);
  Rows all = Float32RowsOf(x);
  const float* shifts = OneForEachRow("shift", call.Operand(1), x);
  const float* factors = OneForEachRow("dsum", call.Operand(2), x);
  all.out = DataLike("dx", call.Result(0), x);
  if (x.size() == 0) return;
  const auto loop = JAX_MKL_DISPATCH(RowLoops, ScaleExponentials);
  RowTasks(call, x, 1).For(all, [&](const Rows& rows, int64_t, int64_t, int) {
    loop(rows, shifts, factors);
  });
}

constexpr Target kExpSum{"jax_mkl_exp_sum", RunExpSum, DescribeLoops};
constexpr Target kExpSumBackward{"jax_mkl_exp_sum_backward", RunExpSumBackward, DescribeLoops};
constexpr Target kRowNorm{"jax_mkl_row_norm", RunRowNorm, DescribeLoops};
constexpr Target kRowNormBackward{"jax_mkl_row_norm_backward", RunRowNormBackward, DescribeLoops};
constexpr Target kSoftmax{"jax_mkl_softmax", RunSoftmax, DescribeLoops};
constexpr Target kSoftmaxBackward{"jax_mkl_softmax_backward", RunSoftmaxBackward, DescribeLoops};
const Registration<kExpSum> exp_sum;
const Registration<kExpSumBackward> exp_sum_backward;
const Registration<kRowNorm> row_norm;
const Registration<kRowNormBackward> row_norm_backward;
const Registration<kSoftmax> softmax;
const Registration<kSoftmaxBackward> softmax_backward;

}  // namespace
}  // namespace jax_mkl::norm
