#pragma once

#include <string>
#include <string_view>

#include "kernels/reduction.h"

namespace respool {

// The CUDA source of the reducers. A kernel puts a row into shared memory in any way that suits its accesses, and a
// reducer's threads then read it in ATen's order.
std::string_view cuda_reducer_prelude();

// The reducer's type, for a row that has `team` threads.
std::string cuda_reducer(const Reduction& reduction, int64_t team);

}  // namespace respool
