#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "kernels/kernel.h"
#include "tape/tape.h"

// A block that reduces its row asks nothing of the device's memory meanwhile. To keep that memory busy, from compute
// capability 9.0 on each block has a later block's row brought into the L2 cache.
namespace respool {

struct Prefetch {
  size_t node;  // the first stage's load of the rows, which follow each other without gaps
  int64_t row_bytes;
  int64_t rows_ahead;  // fewer than there are rows
};

// The prefetch for a staged kernel with a row to each block, if it gains from one. The rows must be 16-byte aligned and
// without gaps.
std::optional<Prefetch> block_prefetch(const Kernel& staged, std::span<const Buffer> buffers);

// The prefetch for a staged kernel with a row to each cluster.
std::optional<Prefetch> cluster_prefetch(const Kernel& staged, std::span<const Buffer> buffers);

}  // namespace respool
