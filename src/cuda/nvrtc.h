#pragma once

#include <span>
#include <string>
#include <vector>

#include "cuda/library.h"

namespace respool::cuda {

// "13.0". Throws cuda::Error if NVRTC cannot be loaded.
const std::string& compiler_version();

// What to compile for, of the architectures that a compiler knows: "sm_120", or "compute_120" for PTX. A GPU that is
// newer than those runs the cubin of an earlier one of its major version, or else PTX, which its driver compiles.
std::string target_for(int architecture, std::span<const int> known);

// Every NVRTC that takes these flags knows 9.0, so no target lacks an instruction that is chosen by the GPU's own
// architecture.
std::vector<std::string> compiler_flags(int architecture);

// Compiles CUDA source to a cubin, or to PTX if the flags say so. Needs no GPU. Throws cuda::Error with the compiler's
// log.
std::string compile(const std::string& source, const std::vector<std::string>& flags);

}  // namespace respool::cuda
