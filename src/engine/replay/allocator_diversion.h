#pragma once

#include <c10/core/Allocator.h>

#include <functional>

namespace respool {

// While this lives, what its thread asks of torch's CUDA allocator comes from `serve`. Other threads allocate as ever,
// but cannot empty the allocator's cache, which would wait for the device and so break a capture.
//
// Torch has no interface for this, and a class that wraps its allocator would need CUDA's headers and libraries. So
// the allocator gets a copy of its vtable in which four entries differ, and keeps it.
class AllocatorDiversion {
 public:
  // The allocator itself serves `serve`, and any request for which that returns null.
  using Serve = std::function<c10::DataPtr(size_t bytes)>;

  // `allocator` is the one that torch's CUDA tensors use.
  AllocatorDiversion(c10::Allocator& allocator, Serve serve);
  AllocatorDiversion(const AllocatorDiversion&) = delete;
  AllocatorDiversion& operator=(const AllocatorDiversion&) = delete;
  ~AllocatorDiversion();

 private:
  Serve serve_;
  const Serve* outer_;
};

}  // namespace respool
