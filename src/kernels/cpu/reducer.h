#pragma once

#include <array>

#include "kernels/reduction.h"

namespace respool {

// The lanes that ATen's float vectors have: with AVX2, with AVX-512, and on Arm.
inline constexpr std::array<int, 3> kCpuVectorWidths = {8, 16, 4};

// Beyond this, ATen may share one row among its threads.
inline constexpr int64_t kLongestCpuRow = 1 << 14;

// The statistics of one row, in the order of ATen's kernels for vectors of `reduction.width` lanes.
std::array<float, 2> reduce_on_cpu(const Reduction& reduction, const float* row);

}  // namespace respool
