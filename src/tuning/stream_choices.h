#pragma once

#include <optional>

#include "base/lru_cache.h"
#include "plan/plan.h"

namespace respool {

// The plans that got a graph, and whether it was faster on several streams than on one. The ways are often so close
// that timing them again could choose otherwise, and a profile would then not show what its model runs.
class StreamChoices {
 public:
  // The choice for a plan with the same ops and shapes, if one was made.
  std::optional<bool> find(const Plan& plan);
  void note(const Plan& plan, bool parallel);

 private:
  static constexpr size_t kMaxChoices = 4096;

  LruCache<size_t, bool> by_hash_{kMaxChoices};  // a collision costs only speed
};

}  // namespace respool
