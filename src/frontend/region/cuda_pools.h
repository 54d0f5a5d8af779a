#pragma once

#include <memory>

#include "engine/replay/memory_pools.h"

namespace respool {

// Pools of torch's CUDA allocator, reached through torch._C. No bytecode runs for them, so Ctrl-C can neither leave
// a pool open nor be lost in a finalizer.
std::shared_ptr<MemoryPools> make_cuda_pools();

}  // namespace respool
