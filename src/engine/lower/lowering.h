#pragma once

#include <optional>
#include <span>

#include "engine/lower/failed_trial.h"
#include "engine/lower/formulas.h"
#include "plan/plan.h"

namespace respool {

// The kernels for each op that has a formula and on whose device that formula gives ATen's bits. If that takes trials,
// `expect` is first given the kernels that come out if all of them pass. `failed` gets the ops that do not,
// whenever their verdicts were reached.
Lowerings lower(Tape& tape, FailedTrials& failed, const std::function<void(const Lowerings&)>& expect);

// Whether `lower` would try the op. Its formula may still refuse it, or fail its trial.
bool may_fuse(const Tape& tape, const Op& op);

struct Lowered {
  std::vector<Kernel> kernels;
  int variants;  // the spellings that the op's formula offers
};

// One spelling of one op, unchecked. Nothing if the formula does not cover this form of the op.
// The temporaries that it needs are added to `buffers`.
std::optional<Lowered> lower_op(const Op& op, const Formula& formula, Device device, int variant,
                                std::vector<Buffer>& buffers);

}  // namespace respool
