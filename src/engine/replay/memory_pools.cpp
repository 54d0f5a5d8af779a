#include "engine/replay/memory_pools.h"

#include <mutex>

#include "engine/replay/chunk_pool.h"

namespace respool {
namespace {

// For the tables, not their entries. It is never held while a pool is made, which may wait for Python's lock.
std::mutex pools_mutex;

}  // namespace

std::shared_ptr<MemoryPool> MemoryPools::new_pool(int device) const {
  const std::shared_ptr<MemoryPool> torchs = make_pool_(device);
  return torchs ? torchs : std::make_shared<ChunkPool>(device);
}

std::shared_ptr<MemoryPool> MemoryPools::scratch(int device) {
  std::unique_lock lock(pools_mutex);
  std::weak_ptr<MemoryPool>& known = scratch_[device];
  lock.unlock();
  std::shared_ptr<MemoryPool> pool = known.lock();
  if (!pool) known = pool = new_pool(device);
  return pool;
}

std::shared_ptr<MemoryPool> MemoryPools::permanent(int device) {
  static auto* const pools = new std::map<int, std::shared_ptr<MemoryPool>>;  // outlives torch's own statics
  std::unique_lock lock(pools_mutex);
  std::shared_ptr<MemoryPool>& pool = (*pools)[device];
  lock.unlock();
  if (!pool) pool = new_pool(device);
  return pool;
}

}  // namespace respool
