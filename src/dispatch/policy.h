#pragma once

#include <optional>
#include <vector>

#include "dispatch/eligibility.h"

namespace respool {

// A source of implementations. Those that users add are numbered on from these.
using Family = int;
inline constexpr Family kNative = 0;
inline constexpr Family kKitchen = 1;
inline constexpr Family kTriton = 2;
inline constexpr Family kPytorch = 3;

struct Policy {
  Precision precision = Precision::Exact;
  std::vector<Family> families;  // in order of preference; empty for all of them, by number

  // A family's place in the order, or nothing if it is left out. `pytorch` is never left out: it comes last at worst.
  std::optional<int> rank(Family family) const;
};

Policy& thread_policy();

}  // namespace respool
