#pragma once

#include "engine/lower/alternative.h"

namespace respool {

// The op as a matmul kernel that has no tiling yet, and one part of K. Nothing if no kernel can take its layout.
std::optional<Kernel> as_matmul(const Tape& tape, const Op& op);

// cuBLASLt's algorithms for an op that is such a matmul. Its device must be current.
std::vector<Alternative> blas_alternatives(const Op& op, const Kernel& matmul, Device device);

}  // namespace respool
