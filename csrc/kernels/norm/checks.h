// What the normalisation targets ask of their buffers.
#pragma once

#include <algorithm>
#include <string_view>

#include "runtime/checks.h"
#include "runtime/isa.h"

namespace jax_mkl::norm {

inline void RequireFloats(std::string_view name, const Array& array, int64_t least_rank) {
  Require(IsFloat(array.dtype), name, " must be float32, bfloat16 or float16, got ", array);
  Require(array.rank() >= least_rank, name, " must have at least ", least_rank, " axes, got ",
          array);
}

// `array` must be float32, with the axes `leading` and then `length` entries.
inline float* Vectors(std::string_view name, const Array& array, Dims leading, int64_t length) {
  const bool fits = array.dtype == DType::kF32 && array.dims.size() == leading.size() + 1 &&
                    std::ranges::equal(array.dims.first(leading.size()), leading) &&
                    array.dims.back() == length;
  Require(fits, name, " must be float32 with the first ", leading.size(), " axes of x and then ",
          length, " entries, got ", array);
  return array.as<float>();
}

inline std::string DescribeLoops(Call&) { return LoopsName(); }

}  // namespace jax_mkl::norm
