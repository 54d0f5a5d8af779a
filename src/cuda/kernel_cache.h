#pragma once

#include <string>
#include <vector>

#include "cuda/disk_cache.h"
#include "cuda/driver.h"

namespace respool::cuda {

// The name of the kernel in every source.
inline constexpr const char* kEntryPoint = "respool_fused";

// A cubin for each source: from the cache, keyed by source, flags, compiler and architecture, or compiled on all cores.
std::vector<std::string> build_cubins(const std::vector<std::string>& sources, int architecture,
                                      const DiskCache& cache);

// The kernel of each source on a device. A process builds and loads each distinct source once.
std::vector<Function> load_kernels(const std::vector<std::string>& sources, int device);

}  // namespace respool::cuda
