#pragma once

#include "engine/lower/alternative.h"
#include "engine/replay/tuning.h"

// Each checks candidates against the steps that they would replace, and times those that pass. It returns one more than
// the index of the winner, or 0 if the steps stay.
namespace respool {

int race_kernels(const Tuning& tuning, const Tape& tape, const MatmulOffer& offer, const std::vector<Kernel>& kernels);

// For a matmul or an attention.
int race_alternatives(const Tuning& tuning, const Tape& tape, int op, const std::vector<Alternative>& alternatives);

}  // namespace respool
