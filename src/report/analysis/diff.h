#pragma once

#include <optional>

#include "report/model/trace.h"

namespace respool::report {

struct Comparison {
  std::string text;
  bool failed = false;
};

// Compares the sections of one name, or the only section of each. With `fail_over`, it fails if a section or a module
// takes more than that many percent longer. A module counts only if what it gained is at least `min_percentage` of its
// section's earlier time. Throws Error if no sections match.
Comparison compare(const Report& before, const Report& after, std::optional<double> fail_over, double min_percentage);

}  // namespace respool::report
