#pragma once

#include <span>
#include <string>

#include "cuda/driver.h"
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
  struct Matrix {
    Pointer start;
    cuda::MatrixShape shape;
  };
  std::string source;
  // The parameters, in this order. The last constant is 0, or 1 to let the next kernel start early.
  std::vector<Matrix> matrices;
  std::vector<Pointer> pointers;
  std::vector<uint64_t> constants;
  bool has_tensor_maps = false;  // for its matrices; otherwise each is its address, its rows and the bytes between them
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned shared_bytes = 0;  // beyond what its source declares
};

CudaKernel generate_cuda(Kernel kernel, std::span<const Buffer> buffers, Extents extents = Extents::Fixed);

}  // namespace respool
