#pragma once

#include <optional>
#include <vector>

#include "engine/formulas.h"

namespace respool {

struct Candidate {
  const Op* op;
  const Formula* formula;
  Device device;
};

// For each op, the spelling of its formula that gives ATen's bits on its device, or nothing. Each form of an op
// (its types and its numbers) is run beside ATen once in a process: on every value of a 16-bit type, on special and
// random values otherwise, and again in float32 where rounding to 16 bits could hide a difference.
std::vector<std::optional<int>> exact_variants(const std::vector<Candidate>& candidates);

}  // namespace respool
