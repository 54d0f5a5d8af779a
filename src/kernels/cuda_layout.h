#pragma once

#include <cstddef>

#include "kernels/kernel.h"

namespace respool {

// Splits and orders a kernel's dimensions for CUDA. The leading ones are counted by the threads, the last of them
// fastest. The others, whose number is returned, are unrolled within a thread so that it can use wide accesses.
size_t arrange_for_cuda(Kernel& kernel);

}  // namespace respool
