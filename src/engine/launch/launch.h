#pragma once

#include "cuda/driver.h"
#include "engine/launch/frame.h"
#include "kernels/cuda/codegen.h"

// Running one step on a frame.
namespace respool {

// Returns false if a value or a shape came out other than it was recorded.
bool run_op(const Op& op, Frame& frame);

// How a kernel overlaps its neighbours on a stream, where the GPU can.
struct Overlap {
  bool follows = true;  // it is launched while the one before it ends
  bool leads = false;   // the next is launched as soon as there is room, so that must be one of respool's
};

// A fused kernel that is ready for its device.
class ReadyKernel {
 public:
  // Compiles, in parallel, the kernels that need compiling. Throws cuda::Error or NotReady.
  static std::vector<ReadyKernel> prepare(const std::vector<const Kernel*>& kernels, std::span<const Buffer> buffers,
                                          Extents extents);

  void run(Frame& frame, Overlap overlap = {}) const;

  // Tells compiled kernels apart while they are loaded. Null on the CPU.
  const void* code() const { return module_.get(); }

 private:
  void run_cpu(Frame& frame) const;
  void run_cuda(Frame& frame, Overlap overlap) const;

  Device device_;
  Kernel cpu_;  // with buffers renumbered as in `cpu_buffers_`
  std::vector<BufferId> cpu_buffers_;
  CudaKernel cuda_;
  std::shared_ptr<cuda::Module> module_;
  bool early_ = false;
};

}  // namespace respool
