#pragma once

#include <map>
#include <memory>

namespace respool {

// A private pool of CUDA memory. What is freed into it stays at its address for as long as it lives, which is what a
// captured graph needs. Torch's native allocator has such pools. The engine does not link torch's CUDA libraries, so
// the layer above provides those.
class MemoryPool {
 public:
  virtual ~MemoryPool() = default;

  // Between these, this thread's allocations on the pool's device come from the pool.
  virtual void begin() = 0;
  virtual void end() = 0;
};

// Whoever asks for a pool holds the mutex of its device's streams.
class MemoryPools {
 public:
  // `make_pool` returns null if the allocator in use is not the native one.
  MemoryPools(std::shared_ptr<MemoryPool> (*make_pool)(int device), void (*empty_cache)())
      : make_pool_(make_pool), empty_cache_(empty_cache) {}

  // The pool that the graphs of one model share.
  std::shared_ptr<MemoryPool> scratch(int device);
  // A pool that lives as long as the process.
  std::shared_ptr<MemoryPool> permanent(int device);
  // Returns the allocator's unused memory to the driver.
  void empty_cache() const { empty_cache_(); }

 private:
  std::shared_ptr<MemoryPool> new_pool(int device) const;

  std::shared_ptr<MemoryPool> (*make_pool_)(int);
  void (*empty_cache_)();
  std::map<int, std::weak_ptr<MemoryPool>> scratch_;  // by device; it goes with the last graph
};

}  // namespace respool
