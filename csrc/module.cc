// What Python sees of the extension: the table of FFI targets, and questions about kernels.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "runtime/errors.h"
#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/onednn.h"
#include "runtime/plan_cache.h"
#include "runtime/target.h"

namespace jax_mkl {
namespace {

namespace nb = nanobind;

using ArraySpecs = std::vector<std::pair<std::string, std::vector<int64_t>>>;

nb::dict Targets() {
  nb::dict handlers;
  for (const auto& [target, handler] : RegisteredTargets()) {
    handlers[std::string(target->name).c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
  }
  return handlers;
}

std::vector<Array> ToArrays(const ArraySpecs& specs) {
  std::vector<Array> arrays;
  for (const auto& [dtype, dims] : specs) arrays.push_back({DTypeNamed(dtype), dims});
  return arrays;
}

std::string Describe(const std::string& name, const ArraySpecs& operand_specs,
                     const ArraySpecs& result_specs,
                     const std::map<std::string, std::vector<int64_t>>& ints,
                     const std::map<std::string, std::vector<double>>& floats, int threads) {
  const auto& targets = RegisteredTargets();
  const auto found =
      std::ranges::find(targets, name, [](const auto& entry) { return entry.target->name; });
  Require(found != targets.end(), "there is no target named ", name);
  const std::vector<Array> operands = ToArrays(operand_specs), results = ToArrays(result_specs);
  std::vector<Attribute> attributes;
  for (const auto& [key, values] : ints) attributes.push_back({key, values, {}});
  for (const auto& [key, values] : floats) attributes.push_back({key, {}, values});
  // In XLA's order, so that a plan made here is the one that the call finds.
  std::ranges::sort(attributes, {}, &Attribute::name);
  Call call{name, operands, results, attributes, Threads(nullptr, threads)};
  PlanForThreads(threads);
  return found->target->describe(call);
}

nb::dict Facts() {
  const dnnl_version_t* version = dnnl::version();
  const PlanCacheCounters plans = CountPlans();
  nb::dict cache, scratch, facts;
  cache["size"] = plans.size;
  cache["capacity"] = kPlanCacheCapacity;
  cache["hits"] = plans.hits;
  cache["misses"] = plans.misses;
  cache["evictions"] = plans.evictions;
  scratch["bytes"] = ScratchBytesKept();
  scratch["capacity"] = kScratchCapacity;
  facts["onednn"] = nb::str("{}.{}.{}").format(version->major, version->minor, version->patch);
  facts["instruction_set"] = NameOf(CurrentIsa());
  facts["threading_runtime"] = ThreadingRuntime();
  facts["plan_cache"] = cache;
  facts["scratch"] = scratch;
  return facts;
}

}  // namespace

NB_MODULE(_extension, module) {
  module.attr("ATTRIBUTE_VERSION") = kAttributeVersion;
  module.def("targets", Targets);
  module.def("describe", Describe, nb::call_guard<nb::gil_scoped_release>());
  module.def("facts", Facts);
}

}  // namespace jax_mkl
