#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "kernels/kernel.h"
#include "tape/tape.h"

// A block that reduces its row asks nothing of the device's memory meanwhile. To keep that memory busy, each block
// has a later block's row brought into the L2 cache.
namespace respool {

struct Prefetch {
  size_t node;  // the first stage's load of the rows, which follow each other without gaps
  int64_t row_bytes;
  int64_t rows_ahead;  // fewer than there are rows
};

// For a staged kernel with a row to each block, if it gains from that.
std::optional<Prefetch> block_prefetch(const Kernel& staged, std::span<const Buffer> buffers);

// For one with a row to each cluster.
std::optional<Prefetch> cluster_prefetch(const Kernel& staged, std::span<const Buffer> buffers);

}  // namespace respool
