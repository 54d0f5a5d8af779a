#pragma once

#include <cstdint>
#include <vector>

#include "tape/tape.h"

// The ambient state of torch that a call runs under.
namespace respool {

// Appends the process-wide settings that choose an op's kernel or its rounding: TF32, cuDNN, thread count and so on.
void append_kernel_settings(std::vector<int64_t>& key);

// Appends the kernel settings, and all that decides which ops a call makes: grad, inference, autocast, attention back
// ends and the policy for named kernels.
void append_modes(std::vector<int64_t>& key);

// Why nothing may be recorded or replayed on this thread right now, or null.
const char* blocking_mode();

// Appends the settings that count only for a plan on this accelerator: the current device, which a bare "cuda" means,
// and the sizes of cuBLAS's workspaces and TunableOp, by which a matmul's kernel is chosen.
void append_device_settings(Device device, std::vector<int64_t>& key);

}  // namespace respool
