#pragma once

#include "engine/lower/failed_trial.h"
#include "plan/plan.h"

namespace respool {

// Spells each small convolution of one tap as a matmul between copies to and from channels-last, if the tuner has a
// kernel for it.
void convolve_as_matmuls(Tape& tape, Tuner& tuner);

// True if the planner has left such a matmul without a kernel. It is then slower than the convolution was.
bool has_unfused_convolution_matmul(const Plan& plan);

// cuDNN's 16-bit kernels work on channels-last tensors, so around a contiguous convolution it copies the input, the
// weight and the result. This pass puts those copies and the bias on the tape, where they fuse with their neighbours or
// run on another stream. It does so for each convolution that gives the same bits in both ways on this device, and
// adds the others to `failed`.
void convolve_channels_last(Tape& tape, FailedTrials& failed);

}  // namespace respool
