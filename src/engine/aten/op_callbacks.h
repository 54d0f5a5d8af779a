#pragma once

#include <ATen/record_function.h>

#include "base/forks.h"

// Torch takes a lock of its own whenever a RecordFunction callback comes or goes, which a child must not inherit.
namespace respool {

inline at::CallbackHandle add_thread_callback(at::RecordFunctionCallback callback) {
  const ForkDelay delay;
  return at::addThreadLocalCallback(std::move(callback));
}

inline at::CallbackHandle add_global_callback(at::RecordFunctionCallback callback) {
  const ForkDelay delay;
  return at::addGlobalCallback(std::move(callback));
}

inline void remove_callback(at::CallbackHandle handle) {
  const ForkDelay delay;
  at::removeCallback(handle);
}

}  // namespace respool
