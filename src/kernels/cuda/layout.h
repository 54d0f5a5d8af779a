#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "kernels/cuda/prefetch.h"
#include "kernels/kernel.h"
#include "tape/tape.h"

namespace respool {

// A kernel or a stage, with its dimensions in three runs: those of the rows; the units, which the threads of a row
// take in turn; and a vector of elements, which is unrolled within a thread so that it can use wide accesses.
struct CudaStage {
  Kernel kernel;
  size_t first_vector_dim = 0;
  int64_t units = 1;
  int64_t vector_width = 1;
  int64_t trips = 1;   // the units that a thread takes in one round
  int64_t rounds = 1;  // more only where a row does not fit into one block's shared memory
};

// How a kernel is spread over threads. In a pointwise kernel each thread is a row of its own.
struct CudaLayout {
  Dims rows;
  int64_t team = 1;    // threads a row: 1, a quarter or a half of a warp, or whole warps
  int64_t blocks = 1;  // that a team is spread over, as a cluster
  std::vector<CudaStage> stages;
  bool loads_early = false;  // the inputs of all stages, before the first reduction
  std::optional<Prefetch> prefetch;

  int64_t rows_per_block() const { return team > kWarp ? 1 : 128 / team; }
  int64_t threads() const { return rows_per_block() * team / blocks; }
};

CudaLayout arrange_for_cuda(Kernel kernel, std::span<const Buffer> buffers);

}  // namespace respool
