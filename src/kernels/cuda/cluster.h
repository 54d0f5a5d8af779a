#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kernels/cuda/layout.h"
#include "tape/tape.h"

// Thread block clusters, for a group norm whose row is too long for one block but is read only once all the same.
// ATen's 512 threads take the row's elements or vectors in turn, so the row is a table of 512 columns. Each of a
// cluster's 2, 4 or 8 blocks keeps some of the columns in its shared memory, reduces them, sends its moments to the
// others, and does the last stage's work on them.
namespace respool {

inline constexpr int64_t kClusterColumns = 512;

// The blocks that share each row of a staged kernel, or 1 if it does not suit a cluster. It suits one if its first
// stage reduces an aligned tensor as it is in memory, and only its last has more than one element a row.
int cluster_size(const Kernel& staged, std::span<const Buffer> buffers);

// These go after the reducers' prelude, in this order. The first needs compute capability 9.0.
std::string_view cuda_cluster_instructions();
std::string_view cuda_cluster_prelude();

// The reducer's type, and the shared memory that each block needs for it.
std::string cluster_reducer(const CudaLayout& layout);
int64_t cluster_shared_bytes(const CudaLayout& layout);

// The blocks that a multiprocessor should have registers for.
int64_t cluster_residents(const CudaLayout& layout);

}  // namespace respool
