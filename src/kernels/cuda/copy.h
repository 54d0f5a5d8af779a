#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "cuda/driver.h"

namespace respool {

std::string_view cuda_copy_source();

// Copies within one device, none of which may overlap another. Small ones share launches, since a cache has dozens of
// tensors and the host takes longer over each than the device does.
class CudaCopies {
 public:
  // Compiles it if need be. Null if it cannot be had.
  static std::shared_ptr<cuda::Module> kernel(int device);

  // Without a kernel each copy is the driver's.
  CudaCopies(cuda::Module* kernel, cuda::Stream stream) : kernel_(kernel), stream_(stream) {}

  void add(char* to, const char* from, int64_t bytes);
  // Issues those that are still waiting.
  void flush();

 private:
  struct Copy {  // as in device/copy.cuh
    char* to;
    const char* from;
    uint32_t bytes;
    uint32_t end_block;
  };

  cuda::Module* kernel_;
  cuda::Stream stream_;
  std::array<Copy, 32> waiting_{};
  size_t count_ = 0;
};

}  // namespace respool
