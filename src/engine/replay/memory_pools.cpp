#include "engine/replay/memory_pools.h"

#include <mutex>

namespace respool {
namespace {

// For the tables, not their entries. It is never held while a pool is made, which may wait for Python's lock.
std::mutex pools_mutex;

}  // namespace

std::shared_ptr<MemoryPool> MemoryPools::scratch(int device) {
  std::unique_lock lock(pools_mutex);
  std::weak_ptr<MemoryPool>& known = scratch_[device];
  lock.unlock();
  std::shared_ptr<MemoryPool> pool = known.lock();
  if (!pool) known = pool = make_pool_(device);
  return pool;
}

std::shared_ptr<MemoryPool> MemoryPools::permanent(int device) {
  static auto* const pools = new std::map<int, std::shared_ptr<MemoryPool>>;  // outlives torch's own statics
  std::unique_lock lock(pools_mutex);
  std::shared_ptr<MemoryPool>& pool = (*pools)[device];
  lock.unlock();
  if (!pool) pool = make_pool_(device);
  return pool;
}

}  // namespace respool
