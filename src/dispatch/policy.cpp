#include "dispatch/policy.h"

#include <algorithm>
#include <limits>

namespace respool {

std::optional<int> Policy::rank(Family family) const {
  if (const auto found = std::ranges::find(families, family); found != families.end()) {
    return static_cast<int>(found - families.begin());
  }
  if (family == kPytorch) return std::numeric_limits<int>::max();
  return families.empty() ? std::optional(family) : std::nullopt;
}

Policy& thread_policy() {
  thread_local Policy policy;
  return policy;
}

}  // namespace respool
