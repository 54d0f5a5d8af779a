#pragma once

#include "tape/tape.h"

namespace respool {

// cuDNN's 16-bit kernels work on channels-last tensors, so around a contiguous convolution it copies the input, the
// weight and the result. This pass puts those copies and the bias on the tape, where they fuse with their neighbours or
// run on another stream. It does so for each convolution that gives the same bits in both ways on this device.
void convolve_channels_last(Tape& tape);

}  // namespace respool
