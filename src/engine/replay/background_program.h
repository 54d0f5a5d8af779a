#pragma once

#include "base/background.h"
#include "engine/replay/program.h"

namespace respool {

// Whether a recording's device has so much memory free that trials beside the model cannot make either run out.
bool has_room_in_background(const Tape& tape);

// Plans and compiles on the background thread, whose trials run on a stream of their own. Whoever takes the program
// runs its prologue.
Pending<Program> make_program_in_background(Recording recording, PlanOptions options);

// Likewise, but only so that the trials' verdicts and the kernels are at hand. It does nothing without room.
Pending<void> prepare_kernels_in_background(Recording recording, PlanOptions options);

// Makes the trials that any plan with these ops will need.
Pending<void> try_formulas_in_background(Tape tape);

}  // namespace respool
