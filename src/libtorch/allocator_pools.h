#pragma once

#include "engine/replay/memory_pools.h"

namespace respool {

// Pools of torch's CUDA allocator. In a build without CUDA's headers, asking for one throws.
std::shared_ptr<MemoryPools> make_allocator_pools();

}  // namespace respool
