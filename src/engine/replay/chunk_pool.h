#pragma once

#include <optional>

#include "base/block_heap.h"
#include "engine/replay/allocator_diversion.h"
#include "engine/replay/capture_streams.h"

namespace respool {

// A pool for the allocators that have none, such as cudaMallocAsync. It holds chunks that are ordinary allocations, so
// torch counts them and holds them to its limit. A graph thus has plain addresses, and no nodes that allocate.
class ChunkPool final : public MemoryPool {
 public:
  explicit ChunkPool(int device);

  void begin() override;
  void end() override;

 private:
  c10::DataPtr allocate_block(size_t bytes);
  std::shared_ptr<char> allocate_chunk(size_t bytes);

  Device device_;
  CaptureStreams& streams_;
  c10::Allocator& allocator_;
  std::map<cuda::Stream, BlockHeap> heaps_;  // as in torch's pools, only a block's own stream gets it again
  std::optional<AllocatorDiversion> diversion_;
};

}  // namespace respool
