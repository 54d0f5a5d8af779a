#pragma once

#include <cstdint>
#include <vector>

// The ambient state of torch that a call runs under.
namespace respool {

// Appends the process-wide settings that choose an op's kernel or its rounding: TF32, cuDNN, thread count and so on.
void append_kernel_settings(std::vector<int64_t>& key);

// Appends those, and all that decides which ops a call makes: grad, inference, autocast, attention back ends and
// the policy for named kernels.
void append_modes(std::vector<int64_t>& key);

// Why nothing may be recorded or replayed on this thread right now, or null.
const char* blocking_mode();

// The index of the current device of an accelerator that is in use. A bare "cuda" means this device.
int current_device_index(int8_t device_type);

}  // namespace respool
