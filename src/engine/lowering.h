#pragma once

#include <optional>
#include <span>

#include "engine/formulas.h"
#include "plan/plan.h"

namespace respool {

// The kernels for each op that has a formula and on whose device that formula gives ATen's bits.
Lowerings lower(const Tape& tape);

struct Lowered {
  Kernel kernel;
  int variants;  // the spellings that the op's formula offers
};

// One spelling of one op, unchecked. Nothing if the formula does not cover this form of the op.
std::optional<Lowered> lower_op(const Op& op, const Formula& formula, Device device, int variant);

}  // namespace respool
