#pragma once

#include <optional>
#include <span>

#include "kernels/kernel.h"

// The rewrites of `fuse_matmuls`. Each knows only the kernels, and gives nothing where they do not fit together.
namespace respool {

// For a matmul as it is lowered, and the pointwise kernel that writes all of its weight.
std::optional<Kernel> with_unpacking(Kernel matmul, Kernel producer);

// For one or two matmuls that have no epilogue yet, and a pointwise kernel that reads their results, or two slices of
// one result. `is_kept` says whether something else needs each result.
std::optional<Kernel> with_epilogue(std::span<const Kernel* const> matmuls, Kernel consumer,
                                    const std::vector<bool>& is_kept);

std::optional<Kernel> with_sibling(Kernel matmul, const Kernel& sibling);

}  // namespace respool
