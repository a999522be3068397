#include "kernels/recurrent/problem.h"

#include <algorithm>
#include <vector>

#include "gemm/blocking.h"
#include "runtime/checks.h"

namespace jax_mkl::recurrent {
namespace {

std::vector<int64_t> Joined(Dims first, Dims second, int64_t last) {
  std::vector<int64_t> dims(first.begin(), first.end());
  for (int64_t dim : second) dims.push_back(dim);
  dims.push_back(last);
  return dims;
}

}  // namespace

Problem::Problem(const Call& call, const Array& mask, const Array& w, bool packed)
    : mask(mask),
      w(w),
      cell(static_cast<Cell>(call.Int("cell", 0, 1))),
      dtype(w.dtype),
      reverse(call.Flag("reverse")),
      holds(call.Flag("holds")),
      cell_states(call.Flag("cell_states")),
      packed(packed),
      gates(cell == Cell::kLstm ? 4 : 3),
      states(cell == Cell::kLstm ? 2 : 1) {
  Require(!cell_states || cell == Cell::kLstm, "only an LSTM has cell states");
  Require(IsFloat(dtype) && w.rank() >= 2 && w.dims.back() % gates == 0 &&
              w.dims.back() / gates == w.dims[w.rank() - 2],
          "w must be floats of shape (..., hidden, ", gates, " * hidden), got ", w);
  const Dims leading = w.dims.first(w.rank() - 2);
  time_axis = mask.rank() - 1 - call.Int("inner_axes", 0, INT32_MAX);
  Require(mask.dtype == DType::kU8 && time_axis >= std::ssize(leading) &&
              std::ranges::equal(mask.dims.first(leading.size()), leading),
          "the mask must be uint8, with the leading axes of w and a time axis, got ", mask,
          " for w of ", w);
  instances = Product(leading);
  inner = Product(mask.dims.subspan(time_axis + 1));
  const int64_t sizes[] = {Product(mask.dims.first(time_axis).subspan(leading.size())), inner};
  batch = Product(sizes);
  steps = mask.dims[time_axis];
  hidden = w.dims[w.rank() - 2];
  Require(!packed || (dtype == DType::kF32 && hidden % gemm::kLineColumns == 0),
          "packed w must be float32, with a multiple of ", gemm::kLineColumns, " rows, got ", w);
}

void* Problem::Sequence(std::string_view name, const Array& array, DType type,
                        int64_t features) const {
  return DataLike(name, array, {type, Joined(mask.dims, {}, features)});
}

void* Problem::State(std::string_view name, const Array& array) const {
  const auto dims = Joined(mask.dims.first(time_axis), mask.dims.subspan(time_axis + 1), hidden);
  return DataLike(name, array, {dtype, dims});
}

void* Problem::Bias(const Array& array) const {
  return DataLike("the bias", array, {dtype, Joined(w.dims.first(w.rank() - 2), {}, width())});
}

}  // namespace jax_mkl::recurrent
