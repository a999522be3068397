// Environment variables that choose among a few values.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include "runtime/errors.h"

namespace jax_mkl {

// One of `choices`, which are literals. The first is the default. Throws for any other value.
inline std::string_view Setting(const char* variable,
                                std::initializer_list<std::string_view> choices) {
  const char* value = std::getenv(variable);
  if (!value || !*value) return *choices.begin();
  const auto found = std::ranges::find(choices, value);
  if (found != choices.end()) return *found;
  std::string listed;
  for (std::string_view choice : choices)
    listed.append(listed.empty() ? "" : " or ").append(choice);
  Refuse(variable, " must be ", listed, ", got '", value, "'");
}

}  // namespace jax_mkl
