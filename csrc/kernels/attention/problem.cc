#include "kernels/attention/problem.h"

#include "runtime/checks.h"

namespace jax_mkl::attention {
namespace {

// A side of the window that has no limit.
constexpr int64_t kUnlimited = INT32_MAX;

Sequences ParseSequences(std::string_view name, const Array& array, const Array& query,
                         bool heads_first) {
  Require(array.dtype == query.dtype && array.rank() == query.rank() &&
              std::equal(array.dims.begin(), array.dims.end() - 3, query.dims.begin()),
          name, " must have the dtype and the batch axes of the query ", query, ", got ", array);
  for (const int64_t size : array.dims.last(3)) {
    Require(1 <= size && size < kUnlimited, name, " must have from 1 to ", kUnlimited - 1,
            " heads, positions and features, got ", array);
  }
  return Sequences(array, heads_first);
}

PerScore ParsePerScore(std::string_view name, const Array& array, DType dtype, Dims scores) {
  const auto fits = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  Require(array.dtype == dtype && std::ranges::equal(array.dims, scores, fits), name,
          " must broadcast to ", Array{dtype, scores}, ", got ", array);
  std::vector<int64_t> strides;
  for (size_t axis = 0; axis < scores.size(); ++axis) {
    strides.push_back(array.dims[axis] == 1 ? 0 : Product(array.dims.subspan(axis + 1)));
  }
  const auto last = strides.end() - 3;
  return {true, array.data, {strides.begin(), last}, last[0], last[1], last[2]};
}

}  // namespace

Sequences::Sequences(const Array& array, bool heads_first) : dtype(array.dtype), data(array.data) {
  const Dims last = array.dims.last(3);
  heads = last[heads_first ? 0 : 1];
  length = last[heads_first ? 1 : 0];
  size = last[2];
  head_stride = heads_first ? length * size : size;
  position_stride = heads_first ? size : heads * size;
}

gemm::View Sequences::View(Head head, Range positions) const {
  const int64_t offset = head.example * heads * length * size + head.index * group * head_stride +
                         positions.begin * position_stride;
  return {dtype, data, offset, {positions.size(), position_stride, group, head_stride}, {size, 1}};
}

Sequences Sequences::WithData(void* other) const {
  Sequences copy = *this;
  copy.data = other;
  return copy;
}

int64_t PerScore::Offset(Dims batch, int64_t example, int64_t query_head) const {
  int64_t offset = query_head * head_stride;
  for (int64_t axis = std::ssize(batch_strides) - 1; axis >= 0; example /= batch[axis--]) {
    offset += example % batch[axis] * batch_strides[axis];
  }
  return offset;
}

Problem::Problem(const Call& call, int64_t first, const Array& result_array,
                 const Array& workspace_array)
    : workspace(workspace_array.as<float>()),
      scale(static_cast<float>(call.Float("scale"))),
      fill(static_cast<float>(call.Float("fill"))),
      keep_scale(static_cast<float>(call.Float("keep_scale"))),
      bias_last(call.Flag("bias_last")) {
  const Array& q = call.Operand(first);
  Require(IsFloat(q.dtype) && q.rank() >= 3,
          "the query must be float32, bfloat16 or float16 with at least 3 axes, got ", q);
  batch = q.dims.first(q.rank() - 3);
  const Dims heads_first = call.Ints("heads_first", 4, 0, 1);
  const Array &k = call.Operand(first + 1), &v = call.Operand(first + 2);
  query = ParseSequences("the query", q, q, heads_first[0]);
  key = ParseSequences("the key", k, q, heads_first[1]);
  value = ParseSequences("the value", v, q, heads_first[2]);
  result = ParseSequences("the result", result_array, q, heads_first[3]);
  Require(key.size == query.size && query.heads % key.heads == 0, "the key ", k,
          " does not fit the query ", q);
  Require(value.heads == key.heads && value.length == key.length, "the value ", v,
          " does not fit the key ", k);
  Require(result.heads == query.heads && result.length == query.length && result.size == value.size,
          "the result ", result_array, " does not fit the query ", q, " and the value ", v);
  query.group = result.group = query.heads / key.heads;

  std::vector<int64_t> dims(batch.begin(), batch.end());
  dims.insert(dims.end(), {query.heads, query.length, 2});
  RequireLike("the workspace", workspace_array, {DType::kF32, dims});
  dims.back() = key.length;

  const Dims given = call.Ints("given", 5, 0, 1);
  Require(given[0] || !bias_last, "bias_last needs a bias");
  int64_t next = first + 3;
  const auto lengths = [&] {
    return static_cast<const int32_t*>(
        DataLike("lengths", call.Operand(next++), {DType::kI32, batch}));
  };
  if (given[0]) bias = ParsePerScore("the bias", call.Operand(next++), DType::kF32, dims);
  if (given[1]) mask = ParsePerScore("the mask", call.Operand(next++), DType::kU8, dims);
  if (given[2]) keep = ParsePerScore("dropout's mask", call.Operand(next++), DType::kU8, dims);
  if (given[3]) query_lengths = lengths();
  if (given[4]) key_lengths = lengths();
  Require(next == std::ssize(call.operands), "expected ", next, " operands, got ",
          call.operands.size());

  const Dims window = call.Ints("window", 2, -kUnlimited, kUnlimited);
  left = window[0];
  right = window[1];
}

bool Problem::hides() const {
  return mask.given || query_lengths || key_lengths || left < kUnlimited || right < kUnlimited;
}

Range Problem::Visible(int64_t example, int64_t position) const {
  int64_t end = std::min(position + right + 1, key.length);
  if (key_lengths) end = std::min<int64_t>(end, key_lengths[example]);
  if (query_lengths && position >= query_lengths[example]) end = 0;
  const int64_t begin = std::max<int64_t>(position - left, 0);
  return begin < end ? Range{begin, end} : Range{};
}

}  // namespace jax_mkl::attention
