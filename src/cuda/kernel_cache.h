#pragma once

#include <string>
#include <vector>

#include "base/disk_cache.h"
#include "cuda/driver.h"

namespace respool::cuda {

// The name of the kernel in every source.
inline constexpr const char* kEntryPoint = "respool_fused";

// A cubin for each source: from the cache, keyed by source, flags, compiler and architecture, or compiled on all cores.
// It is PTX for a GPU that can run none of the compiler's cubins.
std::vector<std::string> build_cubins(const std::vector<std::string>& sources, int architecture,
                                      const DiskCache& cache);

// The kernel of each source on a device. Equal sources share one. A kernel stays loaded while it is held, which a
// graph that launches it must see to, and then for as long as few others lie idle. Throws NotReady.
std::vector<std::shared_ptr<Module>> load_kernels(const std::vector<std::string>& sources, int device);

std::filesystem::path kernel_cache_folder();

}  // namespace respool::cuda
