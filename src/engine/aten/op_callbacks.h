#pragma once

#include <ATen/record_function.h>

#include "base/forks.h"

// Torch takes a lock of its own whenever a RecordFunction callback comes or goes, which a child must not inherit.
namespace respool {

inline at::CallbackHandle add_thread_callback(const at::RecordFunctionCallback& callback) {
  const ForkDelay delay;
  return at::addThreadLocalCallback(callback);
}

inline at::CallbackHandle add_global_callback(const at::RecordFunctionCallback& callback) {
  const ForkDelay delay;
  return at::addGlobalCallback(callback);
}

inline void remove_callback(at::CallbackHandle handle) {
  const ForkDelay delay;
  at::removeCallback(handle);
}

}  // namespace respool
