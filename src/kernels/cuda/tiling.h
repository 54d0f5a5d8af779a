#pragma once

#include "cuda/driver.h"
#include "kernels/kernel.h"

namespace respool {

// Weights are unpacked once for each tile of rows.
inline constexpr int64_t kMaxUnpackingRows = 128;

// Beyond a few hundred rows cuBLAS is near the roofline, unless the whole product takes about as long as a launch.
constexpr bool is_small_matmul(int64_t rows, int64_t columns, int64_t depth) {
  return rows <= 320 || rows * columns <= (1 << 29) / depth;
}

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
