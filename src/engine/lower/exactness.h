#pragma once

#include <optional>
#include <vector>

#include "engine/lower/formulas.h"

namespace respool {

struct Candidate {
  const Op* op;
  const Formula* formula;
  Device device;
  Reduction reduction;  // the first, if it has any
};

// For each op, the spelling of its formula that gives ATen's bits on its device, or nothing. Each form of an op
// is run beside ATen once; trial.h says how. Throws NotReady.
std::vector<std::optional<int>> exact_variants(const std::vector<Candidate>& candidates,
                                               c10::function_ref<void()> before_trials);

// About the most memory that checking the kernels of this tape takes at once.
int64_t trial_bytes(const Tape& tape);

}  // namespace respool
