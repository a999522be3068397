// The target behind reorders, slices and their gradients. Each piece of the copy is a view with
// strides into both arrays, which oneDNN's reorder takes as it takes any sub-memory.
#include <algorithm>

#include "kernels/reorder/pieces.h"
#include "kernels/reorder/trial.h"
#include "runtime/onednn.h"
#include "runtime/target.h"
#include "runtime/trust.h"

namespace jax_mkl::reorder {
namespace {

// oneDNN converts elements to float32 and back. That keeps the bits only of float32 and of bytes,
// so every type of those sizes goes as one of them, and the others get our own copy.
DType Carrier(DType dtype) {
  return SizeOf(dtype) == 4 ? DType::kF32 : SizeOf(dtype) == 1 ? DType::kU8 : DType::kOther;
}

// Empty where oneDNN has no generated kernel.
Primitive MakeCopy(const Piece& piece, DType carrier) {
  if (carrier == DType::kOther || piece.steps.size() > DNNL_MAX_NDIMS) return {};
  // For one long, scattering step, oneDNN swaps in a second that does not exist, and divides by its
  // count. That is while it makes the descriptor, so no trial could come in time.
  if (piece.steps.size() == 1 && piece.steps[0].to != 1) return {};
  dnnl::memory::dims dims, from, to;
  for (const Step& step : piece.steps) {
    // The generated kernels keep distances in 32 bits.
    if (step.count * std::max(step.from, step.to) * SizeOf(carrier) > INT32_MAX) return {};
    dims.push_back(step.count);
    from.push_back(step.from);
    to.push_back(step.to);
  }
  const auto type = ToOneDnn(carrier);
  const dnnl::memory::desc source(dims, type, from, true), target(dims, type, to, true);
  if (!source || !target) return {};
  const dnnl::reorder::primitive_desc descriptor(Engine(), source, Engine(), target,
                                                 SharedAttributes(), true);
  const std::string_view name = descriptor ? descriptor.impl_info_str() : "";
  if (!name.starts_with("jit") && !name.starts_with("brgemm")) return {};
  return {descriptor, {DNNL_ARG_FROM, DNNL_ARG_TO}, "reorder", carrier};
}

// Empty where oneDNN has no generated kernel that may run.
Primitive PlanCopy(const Piece& piece, DType dtype, const Threads& threads, Preference preference) {
  if (preference >= Preference::kNative) return {};
  const Primitive primitive = MakeCopy(piece, Carrier(dtype));
  // Large transpositions get the copy of oneDNN's matmul, which runs only where it is asked for.
  const bool wanted = preference == Preference::kOneDnn || primitive.name().starts_with("jit");
  if (!primitive || !wanted) return {};
  // Until 3.8.1 this one took a view with gaps for a dense array (oneDNN#3280).
  const bool known_fault = OneDnnMinorVersion() < 9 && primitive.name().starts_with("jit_direct");
  const bool may_run = MayRun(primitive.usage(), known_fault, [&] {
    const Piece small = SmallPieceLike(piece);
    const Primitive like = MakeCopy(small, Carrier(dtype));
    return like.name() == primitive.name() ? PassesTrial(like, small, threads)
                                           : PassesTrial(primitive, piece, threads);
  });
  return may_run ? primitive : Primitive();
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
        plan.primitives.push_back(
            PlanCopy(piece, call.Result(0).dtype, call.threads, call.preference()));
      }
      return plan;
    });
  }

  std::string Name() const {
    for (const Primitive& primitive : plan_->primitives) {
      if (primitive) return primitive.name();
    }
    return "loops:copy";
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
