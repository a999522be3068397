// The targets behind batch and group norm. The attribute "axes" says how many axes before and after
// the channel axis are reduced over; the axes in front of those hold separate problems.
#include "kernels/norm/checks.h"
#include "kernels/norm/pass.h"
#include "runtime/target.h"

namespace jax_mkl::norm {
namespace {

class Parser {
 public:
  Parser(const Call& call, const Array& x, Pass& pass) : call_(call), x_(x), pass_(pass) {
    const Dims axes = call.Ints("axes", 2, 0, INT32_MAX);
    RequireFloats("x", x, axes[0] + 1 + axes[1]);
    const int64_t channel_axis = x.rank() - 1 - axes[1];
    leading_ = x.dims.first(channel_axis - axes[0]);
    pass.arrays.shape = {Product(leading_), Product(x.dims.subspan(leading_.size(), axes[0])),
                         x.dims[channel_axis], Product(x.dims.last(axes[1]))};
    pass.arrays.dtype = x.dtype;
    pass.arrays.x = x.data;
  }

  void* Full(std::string_view name, const Array& array) const { return DataLike(name, array, x_); }
  float* PerChannel(std::string_view name, const Array& array) const {
    return Vectors(name, array, leading_, pass_.arrays.shape.channels);
  }

  // The activation, and the operands mean, gain and bias from index `first` on.
  void TakeAffine(int64_t first) const {
    pass_.arrays.activation = ParseActivation(call_);
    pass_.arrays.mean = PerChannel("mean", call_.Operand(first));
    pass_.arrays.gain = PerChannel("gain", call_.Operand(first + 1));
    pass_.arrays.bias = PerChannel("bias", call_.Operand(first + 2));
  }

  // An array like x, or with more channels last, of which those from "addend_start" on are taken.
  void TakeAddend(const Array& addend) const {
    ChannelArrays& arrays = pass_.arrays;
    const int64_t start = call_.Int("addend_start", 0, INT32_MAX), leading = x_.rank() - 1;
    Require(addend.dtype == x_.dtype && addend.rank() == x_.rank() &&
                std::ranges::equal(addend.dims.first(leading), x_.dims.first(leading)),
            "the addend ", addend, " must be of the type and the leading axes of ", x_);
    arrays.addend_skew = addend.dims.back() - x_.dims.back();
    Require(start <= arrays.addend_skew && (arrays.addend_skew == 0 || call_.Ints("axes")[1] == 0),
            "the addend ", addend, " must be long enough for the channels of ", x_, " from ", start,
            " on");
    if (x_.size() > 0) arrays.addend = addend.as<std::byte>() + start * SizeOf(x_.dtype);
  }

 private:
  const Call& call_;
  const Array& x_;
  Pass& pass_;
  Dims leading_;
};

// (x) -> (mean, biased variance)
void ParseMoments(const Call& call, Pass& pass) {
  call.RequireCounts(1, 2);
  const Parser parser(call, call.Operand(0), pass);
  pass.totals[0] = parser.PerChannel("mean", call.Result(0));
  pass.totals[1] = parser.PerChannel("variance", call.Result(1));
}

// (x, mean, gain, bias[, residual]) -> (y)
void ParseAffine(const Call& call, Pass& pass) {
  const bool has_residual = call.operands.size() > 4;
  call.RequireCounts(4 + has_residual, 1);
  const Parser parser(call, call.Operand(0), pass);
  parser.TakeAffine(1);
  if (has_residual) pass.arrays.residual = parser.Full("residual", call.Operand(4));
  pass.arrays.out = parser.Full("y", call.Result(0));
}

// (dy, x, mean, gain, bias[, residual, or y if "from_output"]) -> (sum of g, of g * centred[, g])
void ParseGradSums(const Call& call, Pass& pass) {
  const bool from_output = call.Flag("from_output");
  const bool has_extra = from_output || call.operands.size() > 5;
  const bool keeps_g = call.results.size() > 2;
  call.RequireCounts(5 + has_extra, 2 + keeps_g);
  const Parser parser(call, call.Operand(1), pass);
  pass.arrays.dy = parser.Full("dy", call.Operand(0));
  parser.TakeAffine(2);
  if (from_output) {
    Require(pass.arrays.activation.is_clamp(), "from_output needs a clamp for an activation");
    pass.arrays.y = parser.Full("y", call.Operand(5));
  } else if (has_extra) {
    pass.arrays.residual = parser.Full("residual", call.Operand(5));
  }
  pass.totals[0] = parser.PerChannel("the sums", call.Result(0));
  pass.totals[1] = parser.PerChannel("the weighted sums", call.Result(1));
  if (keeps_g) pass.arrays.out = parser.Full("g", call.Result(2));
}

// (dy, x, mean, gain, bias[, constant, slope][, addend]) -> (dx)
void ParseInputGrad(const Call& call, Pass& pass) {
  const bool corrected = call.operands.size() > 6, has_addend = call.operands.size() % 2 == 0;
  call.RequireCounts(5 + 2 * corrected + has_addend, 1);
  const Parser parser(call, call.Operand(1), pass);
  pass.arrays.dy = parser.Full("dy", call.Operand(0));
  parser.TakeAffine(2);
  Require(pass.arrays.activation.is_clamp(), "the activation must be a clamp");
  if (corrected) {
    pass.arrays.constant = parser.PerChannel("constant", call.Operand(5));
    pass.arrays.slope = parser.PerChannel("slope", call.Operand(6));
  }
  if (has_addend) parser.TakeAddend(call.operands.back());
  pass.arrays.out = parser.Full("dx", call.Result(0));
}

template <Pass::Kind kKind>
void RunPass(Call& call) {
  Pass::Parse(kKind, call).Run(call.threads);
}

constexpr Target kMoments{"jax_mkl_norm_moments", RunPass<Pass::Kind::kMoments>, DescribeLoops};
constexpr Target kAffine{"jax_mkl_norm_affine", RunPass<Pass::Kind::kAffine>, DescribeLoops};
constexpr Target kGradSums{"jax_mkl_norm_grad_sums", RunPass<Pass::Kind::kGradSums>, DescribeLoops};
constexpr Target kInputGrad{"jax_mkl_norm_input_grad", RunPass<Pass::Kind::kInputGrad>,
                            DescribeLoops};
const Registration<kMoments> moments;
const Registration<kAffine> affine;
const Registration<kGradSums> grad_sums;
const Registration<kInputGrad> input_grad;

}  // namespace

Pass Pass::Parse(Kind kind, const Call& call) {
  Pass pass{kind};
  if (kind == Kind::kMoments) ParseMoments(call, pass);
  if (kind == Kind::kAffine) ParseAffine(call, pass);
  if (kind == Kind::kGradSums) ParseGradSums(call, pass);
  if (kind == Kind::kInputGrad) ParseInputGrad(call, pass);
  return pass;
}

}  // namespace jax_mkl::norm
