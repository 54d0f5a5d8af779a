#pragma once

#include <ATen/record_function.h>

// Torch takes a lock of its own whenever a RecordFunction callback comes or goes, and in each thread's first op. A fork
// waits for the former. Nothing can make it wait for the latter, so a child may inherit the lock for good.
namespace respool {

// True in such a child, which can add no callback and run ops on no new thread. Finding that out takes it five seconds.
bool has_inherited_torchs_lock();
inline constexpr const char* kInheritedLock = "the process was forked while another thread held a lock of torch's";

// There this adds nothing, and gives 0.
at::CallbackHandle add_thread_callback(const at::RecordFunctionCallback& callback);
// There this throws.
at::CallbackHandle add_global_callback(const at::RecordFunctionCallback& callback);
void remove_callback(at::CallbackHandle handle);

}  // namespace respool
