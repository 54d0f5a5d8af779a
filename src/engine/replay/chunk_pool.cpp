#include "engine/replay/chunk_pool.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "engine/aten/tensors.h"

namespace respool {

ChunkPool::ChunkPool(int device)
    : device_(device_of(c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(device)))),
      streams_(CaptureStreams::of(device_)),
      allocator_(allocator_of(device_)) {}

void ChunkPool::begin() {
  diversion_.emplace(allocator_, [this](size_t bytes) { return allocate_block(bytes); });
}

// An op that breaks a capture can leave an error in CUDA's runtime. Under cudaMallocAsync the next tensor to be freed
// would throw it from its destructor, so an allocation takes it first.
void ChunkPool::end() {
  diversion_.reset();
  try {
    const c10::StreamGuard guard(streams_.memory_stream());
    allocator_.allocate(1);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the capture has reported its own failure
  }
}

c10::DataPtr ChunkPool::allocate_block(size_t bytes) {
  const c10::Device device = torch_device(device_);
  if (c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice() != device) return {};
  const auto new_chunk = [this](size_t size) { return allocate_chunk(size); };
  const std::shared_ptr<char> block =
      heaps_.try_emplace(current_stream(device_), new_chunk).first->second.allocate(bytes);
  c10::DataPtr pointer = pointer_owned_by(block, block.get());
  pointer.unsafe_set_device(device);
  return pointer;
}

// The allocator orders memory on the stream that it was asked on. So a chunk is waited for before other streams use
// it, and is freed behind the last graph.
std::shared_ptr<char> ChunkPool::allocate_chunk(size_t bytes) {
  const c10::StreamGuard guard(streams_.memory_stream());
  const auto memory = std::make_shared<c10::DataPtr>(allocator_.allocate(bytes));
  cuda::synchronize(current_stream(device_));
  return {static_cast<char*>(memory->get()), [memory, &streams = streams_](char*) {
            try {
              streams.order_memory_after_turns();
            } catch (const cuda::Error&) {  // the device has failed or the process is ending, and freeing would throw
              memory->release_context();
            }
          }};
}

}  // namespace respool
