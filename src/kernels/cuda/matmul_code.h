#pragma once

#include "kernels/cuda/codegen.h"

namespace respool {

// For a matmul that has its tiling.
CudaKernel generate_matmul(const Kernel& kernel, std::span<const Buffer> buffers);

}  // namespace respool
