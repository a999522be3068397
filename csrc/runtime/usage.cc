#include "runtime/usage.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>

#include "runtime/isa.h"

namespace jax_mkl {
namespace {

// In the order of their bits.
constexpr const char* kKindNames[] = {"1d",      "2d",      "3d",         "strided",    "skipping",
                                      "dilated", "padded",  "short-axis", "one-column", "thin",
                                      "ragged",  "grouped", "depthwise"};

struct Tally {
  std::mutex mutex;
  std::vector<Runs> runs;
};

Tally& TheTally() {
  // Never destroyed: XLA's threads can still be in a kernel while the process exits.
  static Tally* tally = new Tally;
  return *tally;
}

}  // namespace

ShapeKinds KindsOfRank(int64_t spatial_rank) { return k1d << (spatial_rank - 1); }

ShapeKinds KindsOfAxis(int64_t input, int64_t taps, int64_t stride, int64_t dilation, bool padded) {
  const int64_t extent = (taps - 1) * dilation + 1;
  return (stride > 1) * kStrided | (stride > extent) * kSkipping | (dilation > 1) * kDilated |
         padded * kPadded | (input < extent) * kShortAxis;
}

ShapeKinds KindsOfChannels(int64_t channels) {
  // oneDNN's SSE4.1 kernels take two vectors of channels at once.
  const int64_t lanes = std::max(LanesOf(CurrentIsa()), 2 * LanesOf(Isa::kBaseline));
  return channels < lanes ? kThin : (channels % lanes != 0) * kRagged;
}

std::vector<std::string> NamesOf(ShapeKinds kinds) {
  std::vector<std::string> names;
  for (size_t bit = 0; bit < std::size(kKindNames); ++bit) {
    if (kinds >> bit & 1) names.push_back(kKindNames[bit]);
  }
  return names;
}

void CountRun(const Usage& usage) {
  Tally& tally = TheTally();
  std::lock_guard lock(tally.mutex);
  auto found = std::ranges::find_if(tally.runs, [&](const Runs& runs) {
    return runs.usage.operation == usage.operation &&
           runs.usage.implementation == usage.implementation && runs.usage.dtype == usage.dtype;
  });
  if (found == tally.runs.end()) found = tally.runs.insert(found, {usage});
  found->usage.kinds |= usage.kinds;
  ++found->count;
}

std::vector<Runs> TakeRuns() {
  Tally& tally = TheTally();
  std::lock_guard lock(tally.mutex);
  return std::exchange(tally.runs, {});
}

}  // namespace jax_mkl
