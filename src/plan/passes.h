#pragma once

#include "plan/plan.h"

// The planner's passes, in the order in which they run. Each lives in the file of its name.
namespace respool {

// Dead-code elimination: drops the ops whose results nothing uses and that have no effect of their own.
void remove_dead_ops(Tape& tape);

// Common-subexpression elimination: computes once what the tape computes twice from the same values.
void merge_repeated_ops(Tape& tape, bool saves_memory);

// Constant folding: moves the ops that depend on no input, weight or generator into the tape that it returns. A host
// read among them always gives the recorded value, and is dropped.
Tape fold_constants(Tape& tape);

// Turns ops into steps, joining the lowered ones into as few kernels as pays.
std::vector<Step> fuse(const Tape& tape, Lowerings lowerings);

// Copy propagation, on CUDA: where a kernel stores a value in two layouts, kernels that can read either read the same
// one, and the other is not stored. That keeps activations channels-last from one convolution to the next.
void merge_copies(const Tape& tape, std::vector<Step>& steps);

// Makes one launch of a matmul, the unpacking of its weight, the kernel that takes its result, and its siblings, which
// have the same input. With `saves_memory` a launch needs only one weight.
void fuse_matmuls(const Tape& tape, std::vector<Step>& steps, const Lowerings& lowerings, Tuner& tuner,
                  bool saves_memory);

// Buffer reuse: lets a kernel write its result over a temporary that it is the last to read.
void overwrite_dead_inputs(Tape& tape, std::vector<Step>& steps);

void mark_host_steps(const Tape& tape, std::vector<Step>& steps);

// Spreads independent small steps over streams. A host step waits for every stream, and every stream waits for it.
Schedule schedule(const Tape& tape, const std::vector<Step>& steps, int streams);

// Memory planning: gives each temporary back at the first moment at which the stream that allocated it may safely use
// it again.
void place_scratch(const Tape& tape, const std::vector<Step>& steps, Schedule& slots);

}  // namespace respool
