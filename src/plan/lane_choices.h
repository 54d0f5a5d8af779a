#pragma once

#include <optional>
#include <unordered_map>

#include "plan/plan.h"

namespace respool {

// The plans that got a graph, and whether it was faster on several streams than on one. The ways are often so close
// that timing them again could choose otherwise, and a profile would then not show what its model runs.
class LaneChoices {
 public:
  // Of a plan with the same ops and shapes.
  std::optional<bool> find(const Plan& plan) const;
  void note(const Plan& plan, bool parallel);

 private:
  std::unordered_map<size_t, bool> by_hash_;  // a collision costs only speed
};

}  // namespace respool
