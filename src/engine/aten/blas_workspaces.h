#pragma once

#include "tape/tape.h"

// The workspaces of cuBLAS that torch keeps for each thread and stream, until torch.compile tells it to free them.
namespace respool {

// Whether ATen's ops use those. From torch 2.15 on each op allocates its own, unless TORCH_CUBLAS_WORKSPACE_CACHE is
// set. Operators from outside ATen can still ask for a kept one.
bool aten_keeps_blas_workspaces();

// Has torch allocate the workspaces that it would keep for the current stream.
void allocate_kept_blas_workspaces(Device device);

}  // namespace respool
