// The implementations of oneDNN's that the long sweep has run without a fault, as it prints them.
// docs/checking.md says how to add more.
#include <algorithm>
#include <iterator>

#include "runtime/machine.h"
#include "runtime/onednn.h"
#include "runtime/trust.h"

namespace jax_mkl {
namespace {

// Several names stand for other code with each instruction set, such as "jit:uni".
constexpr std::string_view kSweptIsas[] = {"SSE41", "AVX", "AVX2"};

struct Row {
  std::string_view operation, dtype, implementation, kinds;
};

constexpr Row kSwept[] = {
    {"avg_pool", "float32", "jit:avx",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"avg_pool", "float32", "jit:avx2",
     "1d 2d 3d one-column padded ragged short-axis skipping strided"},
    {"avg_pool", "float32", "jit:sse41",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"avg_pool_backward", "float32", "jit:avx",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"avg_pool_backward", "float32", "jit:avx2",
     "1d 2d 3d one-column padded ragged short-axis skipping strided"},
    {"avg_pool_backward", "float32", "jit:sse41",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"conv", "float32", "brdgmm_dw:avx2",
     "2d 3d depthwise one-column padded ragged short-axis skipping strided thin"},
    {"conv", "float32", "brg_conv_fwd:avx2",
     "1d 2d 3d dilated grouped one-column padded ragged short-axis skipping strided thin"},
    {"conv", "float32", "brgconv_1x1:avx2",
     "1d 2d 3d grouped one-column ragged skipping strided thin"},
    {"conv", "float32", "jit:avx",
     "1d 2d 3d depthwise dilated grouped one-column padded ragged short-axis skipping strided "
     "thin"},
    {"conv", "float32", "jit:avx2", "1d 3d depthwise dilated padded skipping strided thin"},
    {"conv", "float32", "jit:sse41",
     "1d 2d dilated grouped one-column padded short-axis skipping strided thin"},
    {"conv", "float32", "jit_1x1:avx", "1d 2d one-column ragged skipping strided thin"},
    {"conv", "float32", "jit_1x1:sse41", "1d one-column"},
    {"conv", "float32", "jit_dw:avx2",
     "2d depthwise dilated one-column padded ragged short-axis strided thin"},
    {"conv", "float32", "jit_dw:sse41",
     "2d depthwise dilated one-column padded ragged short-axis skipping strided thin"},
    {"conv_filter_grad", "float32", "jit:avx2",
     "1d 2d 3d depthwise grouped one-column padded ragged short-axis skipping strided thin"},
    {"conv_filter_grad", "float32", "jit_1x1:avx2",
     "1d 2d one-column ragged skipping strided thin"},
    {"conv_filter_grad", "float32", "jit_dw:avx2",
     "2d depthwise one-column padded ragged skipping strided"},
    {"conv_filter_grad", "float32", "jit_dw:sse41",
     "2d depthwise one-column padded ragged skipping strided"},
    {"conv_input_grad", "float32", "brg_conv_bwd:avx2+brg_conv_fwd:avx2",
     "1d 2d 3d dilated grouped one-column padded ragged short-axis thin"},
    {"conv_input_grad", "float32", "brg_conv_bwd:avx2+brgconv_1x1:avx2",
     "1d grouped one-column ragged thin"},
    {"conv_input_grad", "float32", "brgconv_strided:avx2",
     "1d 2d 3d grouped one-column padded ragged short-axis skipping strided thin"},
    {"conv_input_grad", "float32", "jit:avx2",
     "1d 2d 3d depthwise dilated grouped one-column padded ragged short-axis skipping strided "
     "thin"},
    {"conv_input_grad", "float32", "jit_1x1:avx2", "1d 2d one-column ragged skipping strided thin"},
    {"conv_input_grad", "float32", "jit_dw:avx2",
     "2d depthwise one-column padded ragged short-axis skipping strided thin"},
    {"conv_input_grad", "float32", "jit_dw:sse41",
     "2d depthwise one-column padded ragged short-axis skipping strided thin"},
    {"max_pool", "float32", "jit:avx",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"max_pool", "float32", "jit:avx2",
     "1d 2d 3d one-column padded ragged short-axis skipping strided"},
    {"max_pool", "float32", "jit:sse41",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"max_pool", "int8", "jit_int:avx2",
     "2d 3d one-column padded ragged short-axis skipping strided"},
    {"max_pool", "int8", "jit_int:sse41",
     "2d 3d one-column padded ragged short-axis skipping strided"},
    {"max_pool", "uint8", "jit_int:avx2",
     "1d 2d 3d one-column padded ragged short-axis skipping strided"},
    {"max_pool", "uint8", "jit_int:sse41",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"max_pool_backward", "float32", "jit:avx",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"max_pool_backward", "float32", "jit:avx2",
     "1d 2d 3d one-column padded ragged short-axis skipping strided"},
    {"max_pool_backward", "float32", "jit:sse41",
     "1d 2d 3d one-column padded ragged short-axis skipping strided thin"},
    {"reorder", "float32", "jit:blk", ""},
    {"reorder", "float32", "jit:uni", ""},
    {"reorder", "float32", "jit_direct_copy:uni", ""},
    {"reorder", "uint8", "jit:uni", ""},
    {"reorder", "uint8", "jit_direct_copy:uni", ""},
};

ShapeKinds KindsIn(std::string_view text) {
  ShapeKinds kinds = 0;
  for (ShapeKinds kind = 1; !NamesOf(kind).empty(); kind <<= 1) {
    if (text.find(NamesOf(kind)[0]) != text.npos) kinds |= kind;
  }
  return kinds;
}

}  // namespace

std::vector<Usage> AllowList() {
  std::vector<Usage> list;
  for (const Row& row : kSwept) {
    list.push_back({row.operation, std::string(row.implementation), DTypeNamed(row.dtype),
                    KindsIn(row.kinds)});
  }
  return list;
}

bool AllowListApplies() {
  const dnnl_version_t* version = dnnl::version();
  return version->minor == 13 && version->patch == 4 &&
         version->cpu_runtime == DNNL_RUNTIME_THREADPOOL &&
         std::ranges::find(kSweptIsas, OneDnnIsaName()) != std::end(kSweptIsas);
}

}  // namespace jax_mkl
