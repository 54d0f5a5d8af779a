#pragma once

#include <span>

#include "kernels/kernel.h"

namespace respool {

// True if the kernel keeps to correctly rounded operations on types that the CPU has.
bool runs_on_cpu(const Kernel& kernel);

// Runs the indices [begin, end) of a kernel, counted in row-major order, one cache-sized tile at a time.
// `addresses` holds the start of each buffer, by id.
void run_on_cpu(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end);

}  // namespace respool
