#pragma once

#include "cuda/driver.h"
#include "kernels/kernel.h"

namespace respool {

// Beyond a few hundred rows cuBLAS is near the roofline. Weights are unpacked once for each tile of rows.
inline constexpr int64_t kMaxMatmulRows = 320;
inline constexpr int64_t kMaxUnpackingRows = 128;

// The jobs of a block's warps.
struct MatmulWarps {
  int rows;  // of the sums that each one holds
  int columns;
  int math;
  int copy;
  int unpack;

  int threads() const { return 32 * (math + copy + unpack); }
};

MatmulWarps warps_of(const Kernel& kernel, const Tiling& tiling);

// Up to `count` tilings of one form that fit the GPU, the most promising first.
std::vector<Tiling> tilings_for(const Kernel& kernel, const cuda::Limits& gpu, bool has_wgmma, size_t count);

}  // namespace respool
