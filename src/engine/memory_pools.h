#pragma once

#include <memory>

namespace respool {

// A private pool of torch's CUDA allocator. What is freed into it stays at its address for as long as it lives,
// which is what a captured graph needs. The engine does not link torch's CUDA libraries, so the layer above provides
// it.
class MemoryPool {
 public:
  virtual ~MemoryPool() = default;

  // Between these, this thread's allocations on the pool's device come from the pool.
  virtual void begin() = 0;
  virtual void end() = 0;
};

class MemoryPools {
 public:
  virtual ~MemoryPools() = default;

  // The pool that the graphs of one model share. Throws if the allocator in use has no pools that graphs can rely on.
  virtual std::shared_ptr<MemoryPool> scratch(int device) = 0;
  // A pool that lives as long as the process.
  virtual std::shared_ptr<MemoryPool> permanent(int device) = 0;
  // Returns the allocator's unused memory to the driver.
  virtual void empty_cache() = 0;
};

}  // namespace respool
