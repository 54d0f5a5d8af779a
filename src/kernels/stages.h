#pragma once

#include <optional>

#include "kernels/kernel.h"

// Building staged kernels.
namespace respool {

// A staged kernel whose one stage is this reduction.
Kernel as_staged(Kernel reduction);

// `staged` with one more stage at its front or its end. The stage's rows are found through a buffer that it shares
// with another. Nothing if there is none, or if a row would then touch what another row writes.
std::optional<Kernel> with_stage(const Kernel& staged, const Kernel& stage, bool at_front);

}  // namespace respool
