#include "libtorch/allocator_pools.h"

#include <atomic>
#include <stdexcept>
#include <thread>

#ifdef RESPOOL_HAS_CUDA_HEADERS
#include <ATen/cuda/MemPool.h>
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace respool {
namespace {

#ifdef RESPOOL_HAS_CUDA_HEADERS

namespace allocator = c10::cuda::CUDACachingAllocator;

// Torch counts a reference to a pool for each `begin`. One is kept for as long as this lives.
class AllocatorPool final : public MemoryPool {
 public:
  explicit AllocatorPool(int device)
      : device_(static_cast<c10::DeviceIndex>(device)), id_(at::cuda::MemPool::graph_pool_handle()) {
    AllocatorPool::begin();
    allocator::endAllocateToPool(device_, id_);
  }
  AllocatorPool(const AllocatorPool&) = delete;
  AllocatorPool& operator=(const AllocatorPool&) = delete;
  ~AllocatorPool() override { allocator::releasePool(device_, id_); }

  void begin() override {
    allocator::beginAllocateToPool(
        device_, id_, [thread = std::this_thread::get_id()](auto) { return std::this_thread::get_id() == thread; });
  }

  void end() override {
    allocator::endAllocateToPool(device_, id_);
    allocator::releasePool(device_, id_);
  }

 private:
  c10::DeviceIndex device_;
  c10::MempoolId_t id_;
};

std::shared_ptr<MemoryPool> new_pool(int device) {
  return allocator::name() == "native" ? std::make_shared<AllocatorPool>(device) : nullptr;
}

void release_cached_memory() { allocator::emptyCache(); }

#else

std::shared_ptr<MemoryPool> new_pool(int) { throw std::runtime_error("respool was built without CUDA's headers"); }
void release_cached_memory() {}

#endif

}  // namespace

std::shared_ptr<MemoryPools> make_allocator_pools() {
  return std::make_shared<MemoryPools>(new_pool, release_cached_memory);
}

}  // namespace respool
