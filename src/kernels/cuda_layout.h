#pragma once

#include <cstddef>

#include "kernels/kernel.h"

namespace respool {

// A kernel or a stage, with its dimensions in three runs: those of the rows; the units, which the threads of a row
// take in turn; and the lanes, which are unrolled within a thread so that it can use wide accesses.
struct CudaStage {
  Kernel kernel;
  size_t first_lane_dim = 0;
  int64_t units = 1;
  int64_t lanes = 1;
  int64_t trips = 1;  // the units that a thread takes in one round
};

// How a kernel is spread over threads. In a pointwise kernel each thread is a row of its own.
struct CudaLayout {
  Dims rows;
  int64_t team = 1;    // threads a row: 1, or whole warps
  int64_t rounds = 1;  // more only for a lone reduction whose row does not fit into shared memory
  std::vector<CudaStage> stages;

  int64_t rows_per_block() const { return team == 1 ? 128 : team > 32 ? 1 : is_sparse() ? 4 : 8; }
  // Too few threads to hide the latency of a load.
  bool is_sparse() const { return product(rows) * team <= 1 << 16; }
};

CudaLayout arrange_for_cuda(Kernel kernel);

}  // namespace respool
