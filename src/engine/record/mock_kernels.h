#pragma once

#include "engine/record/tape_writer.h"

// A mock run repeats a call that has just been recorded, and runs none of its kernels: results get the recorded
// layouts and no values, and host reads the recorded values. So it writes nothing and draws nothing.
namespace respool {

// If the op is the recorded one, replaces its arguments on the stack by results like the recorded ones.
bool mock_op(const Op& recorded, const Tape& tape, const TapeWriter::Pending& pending, torch::jit::Stack& stack);

// True for an op that can do no harm on tensors without values, such as a view.
bool is_safe_to_run_in_mock(const TapeWriter::Pending& pending);

}  // namespace respool
