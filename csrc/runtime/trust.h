// Which of oneDNN's implementations may run. It picks one by processor and shape, and some are
// wrong. So one runs only if the sweep has tested it on such shapes, or once it has passed a trial.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "runtime/usage.h"

namespace jax_mkl {

// `known_fault` says that the implementation is known to get this problem wrong. Such a one gets no
// trial, which it might not survive. `passes_trial` is called only if a trial is needed.
bool MayRun(const Usage& usage, bool known_fault, const std::function<bool()>& passes_trial);

// The verdict of `trial`, which is run and recorded once for each set of numbers in `problem`. With
// too little memory for it, the verdict is false, and is not kept.
bool TryOnce(const Usage& usage, const std::vector<int64_t>& problem,
             const std::function<bool()>& trial);

// Those that need no trial, wherever the list applies.
std::vector<Usage> AllowList();
// Whether this is the oneDNN, and one of the instruction sets, that the list was made with.
bool AllowListApplies();

struct TrialRecord {
  int64_t passed = 0, failed = 0;
  std::vector<std::string> first_failures;
};

TrialRecord RecordOfTrials();

}  // namespace jax_mkl
