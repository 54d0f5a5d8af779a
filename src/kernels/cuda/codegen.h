#pragma once

#include <span>
#include <string>

#include "kernels/kernel.h"
#include "tape/tape.h"

namespace respool {

// Whether the number of a kernel's rows and their strides are compiled in. As parameters they cost a few instructions,
// and one source serves many sizes. The layout within a row is always compiled in.
enum class Extents : uint8_t { Fixed, Variable };

// A kernel as CUDA source, and how to launch it. Addresses and constants are parameters, so the layers of a model
// share one source.
struct CudaKernel {
  struct Pointer {
    BufferId buffer;
    int64_t byte_offset;
  };
  std::string source;
  std::vector<Pointer> pointers;    // the first parameters
  std::vector<uint64_t> constants;  // the others
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned shared_bytes = 0;  // beyond what its source declares
};

CudaKernel generate_cuda(Kernel kernel, std::span<const Buffer> buffers, Extents extents = Extents::Fixed);

}  // namespace respool
