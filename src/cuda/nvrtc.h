#pragma once

#include <string>
#include <vector>

#include "cuda/library.h"

namespace respool::cuda {

// "13.0". Throws cuda::Error if NVRTC cannot be loaded.
const std::string& compiler_version();

std::vector<std::string> compiler_flags(int architecture);

// Compiles CUDA source to a cubin. Needs no GPU. Throws cuda::Error with the compiler's log.
std::string compile(const std::string& source, const std::vector<std::string>& flags);

}  // namespace respool::cuda
