#pragma once

#include <memory>
#include <vector>

#include "core/support/scratch_folder.h"
#include "kernels/cuda/codegen.h"

namespace respool::testing {

// Runs generated float32 kernels on the host. Each thread runs until it must wait for another, so a missing barrier
// shows as a wrong value. A misaligned access traps.
class HostGpu {
 public:
  // Compiles them together.
  explicit HostGpu(std::vector<CudaKernel> kernels);

  // `backwards` lets the last block and the last thread go first.
  void run(size_t kernel, std::span<char* const> addresses, bool backwards) const;

  // What the last run asked to have prefetched.
  std::vector<std::span<const char>> prefetched() const;

 private:
  std::vector<CudaKernel> kernels_;
  ScratchFolder folder_;
  std::shared_ptr<void> library_;
};

}  // namespace respool::testing
