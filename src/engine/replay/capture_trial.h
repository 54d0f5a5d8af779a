#pragma once

#include <string>

#include "engine/replay/memory_pools.h"
#include "engine/replay/program.h"

namespace respool {

// The names of the program's operators from outside ATen that a graph cannot hold. A kernel that is launched on another
// stream than the current one runs during the capture, and is silently left out. So each kind of call is captured by
// itself on zeros, and then launched twice on its real arguments. The caller holds the mutex of the device's streams.
std::vector<std::string> uncapturable_operators(const Program& program, std::span<const Input> inputs,
                                                MemoryPools& pools);

}  // namespace respool
