#pragma once

#include "kernels/cuda/codegen.h"

namespace respool {

CudaKernel generate_attention(const Kernel& kernel);

}  // namespace respool
