#pragma once

#include "tape/tape.h"

namespace respool {

// Tells torch's CUDA allocator that a stream is being captured, so that it makes no call that would break the capture.
// Before torch 2.13 the allocator takes any allocation to a pool for that.
class AllocatorCapture {
 public:
  // Throws if the allocator has to be told, and the engine was built without CUDA's headers.
  explicit AllocatorCapture(Device device);
  AllocatorCapture(const AllocatorCapture&) = delete;
  AllocatorCapture& operator=(const AllocatorCapture&) = delete;
  ~AllocatorCapture();

 private:
  Device device_;
};

}  // namespace respool
