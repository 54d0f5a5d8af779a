#pragma once

#include <array>

#include "kernels/reduction.h"

namespace respool::testing {

// One of CUDA's reductions as its description reads, with a state for every thread, idle or not.
std::array<float, 2> reduce_plainly(const Reduction& reduction, const float* row);

}  // namespace respool::testing
