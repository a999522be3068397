// The target behind reorders, slices and their gradients. Each piece of the copy is a view with
// strides into both arrays, which oneDNN's reorder takes as it takes any sub-memory.
#include <algorithm>

#include "kernels/reorder/pieces.h"
#include "runtime/onednn.h"
#include "runtime/target.h"

namespace jax_mkl::reorder {
namespace {

// oneDNN rounds int32 through float32, but its generated kernels only move float32's bits. So
// every type of that size goes as float32. float32 holds the narrower ones exactly.
dnnl::memory::data_type Carrier(DType dtype) {
  return ToOneDnn(SizeOf(dtype) == 4 ? DType::kF32 : dtype);
}

// Empty where oneDNN has no generated kernel.
Primitive PlanCopy(const Piece& piece, DType dtype) {
  const auto type = Carrier(dtype);
  if (type == dnnl::memory::data_type::undef || piece.steps.size() > DNNL_MAX_NDIMS) return {};
  dnnl::memory::dims dims, from, to;
  for (const Step& step : piece.steps) {
    // The generated kernels keep distances in 32 bits.
    if (step.count * std::max(step.from, step.to) * SizeOf(dtype) > INT32_MAX) return {};
    dims.push_back(step.count);
    from.push_back(step.from);
    to.push_back(step.to);
  }
  const dnnl::memory::desc source(dims, type, from, true), target(dims, type, to, true);
  if (!source || !target) return {};
  const dnnl::reorder::primitive_desc descriptor(Engine(), source, Engine(), target,
                                                 SharedAttributes(), true);
  if (!descriptor || !std::string_view(descriptor.impl_info_str()).starts_with("jit")) return {};
  return {descriptor, {DNNL_ARG_FROM, DNNL_ARG_TO}};
}

struct Plan {
  Pieces pieces;
  std::vector<Primitive> primitives;  // One for each copy.
};

// (source) -> (target), which is zero outside the box.
class Reorder {
 public:
  explicit Reorder(Call& call) : call_(call) {
    call.threads = call.threads.ForBytes(2 * call.Result(0).bytes());
    plan_ = call.Plan<Plan>([&] {
      Plan plan{CutIntoPieces(call), {}};
      for (const Piece& piece : plan.pieces.copies) {
        plan.primitives.push_back(PlanCopy(piece, call.Result(0).dtype));
      }
      return plan;
    });
  }

  std::string Name() const {
    const auto& primitives = plan_->primitives;
    return !primitives.empty() && primitives[0] ? primitives[0].name() : "loops:copy";
  }

  void Run() const {
    const int64_t bytes = SizeOf(call_.Result(0).dtype);
    const auto* source = call_.Operand(0).as<const std::byte>();
    auto* target = call_.Result(0).as<std::byte>();
    for (const Piece& piece : plan_->pieces.zeros) {
      CopyPiece(piece, bytes, nullptr, target, call_.threads);
    }
    for (size_t index = 0; index < plan_->primitives.size(); ++index) {
      const Piece& piece = plan_->pieces.copies[index];
      if (const Primitive& primitive = plan_->primitives[index]) {
        primitive.Run(call_.threads, {{DNNL_ARG_FROM, source + piece.from * bytes},
                                      {DNNL_ARG_TO, target + piece.to * bytes}});
      } else {
        CopyPiece(piece, bytes, source, target, call_.threads);
      }
    }
  }

 private:
  const Call& call_;
  std::shared_ptr<const Plan> plan_;
};

constexpr Target kReorder = TargetOf<Reorder>("jax_mkl_reorder");
const Registration<kReorder> reorder;

}  // namespace
}  // namespace jax_mkl::reorder
