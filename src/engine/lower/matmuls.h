#pragma once

#include <optional>

#include "kernels/kernel.h"
#include "tape/tape.h"

namespace respool {

// The matmul that an op is, if respool has a kernel for its types and layouts. K is still in one part.
std::optional<Kernel> as_matmul(const Tape& tape, const Op& op);

}  // namespace respool
