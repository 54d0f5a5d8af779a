#pragma once

#include <span>

#include "kernels/kernel.h"

namespace respool {

// True if the kernel keeps to correctly rounded operations on types that the CPU has.
bool runs_on_cpu(const Kernel& kernel);

// The parts of a kernel that can run apart: its indices in row-major order if it is pointwise, and else its rows.
struct CpuWork {
  int64_t items;
  int64_t elements_per_item;
};
CpuWork cpu_work(const Kernel& kernel);

// Runs the items [begin, end) of a kernel, one cache-sized tile at a time.
// `addresses` holds the start of each buffer, by id.
void run_on_cpu(const Kernel& kernel, std::span<char* const> addresses, int64_t begin, int64_t end);

}  // namespace respool
