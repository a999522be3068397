#include "runtime/guarded_call.h"

#include <algorithm>
#include <deque>
#include <stdexcept>
#include <vector>

#include "runtime/guard.h"
#include "runtime/usage.h"

namespace jax_mkl {

void RunGuarded(const Target& target, const Call& call) {
  std::deque<Fenced> memory;
  const auto fenced_like = [&](std::span<const Array> arrays) {
    std::vector<Array> copies(arrays.begin(), arrays.end());
    for (Array& copy : copies) {
      copy.data = memory.emplace_back(Fenced::Beyond::kGuardPages, copy.bytes()).data();
    }
    return copies;
  };
  const auto copy_all = [](std::span<const Array> from, std::span<const Array> to) {
    for (size_t index = 0; index < from.size(); ++index) {
      std::copy_n(from[index].as<char>(), from[index].bytes(), to[index].as<char>());
    }
  };
  const auto same_bytes = [](const Array& first, const Array& second) {
    return std::equal(first.as<char>(), first.as<char>() + first.bytes(), second.as<char>());
  };

  const std::vector<Array> operands = fenced_like(call.operands),
                           results = fenced_like(call.results);
  copy_all(call.operands, operands);
  Call fenced{call.target, operands, results, call.attributes, call.threads};
  Call described = fenced;
  target.run(fenced);
  if (TakeStrayWrite() || !std::ranges::all_of(memory, &Fenced::intact)) {
    throw std::runtime_error("the kernel wrote outside its memory");
  }
  if (!std::ranges::equal(call.operands, operands, same_bytes)) {
    throw std::runtime_error("the kernel wrote to an operand");
  }
  copy_all(results, call.results);

  // oneDNN's primitives count themselves, since one call may run several.
  if (const std::string name = target.describe(described); IsOwnKernel(name)) {
    const std::string_view operation = target.name.substr(std::string_view("jax_mkl_").size());
    CountRun({operation, name, call.Operand(0).dtype});
  }
}

}  // namespace jax_mkl
