#pragma once

#include <memory>
#include <vector>

#include "cuda/driver.h"

// The cuBLASLt that torch has loaded. Each call throws cuda::Error on failure.
namespace respool::cuda {

size_t blas_version();

// result = input x weight^T + bias in a 16-bit type, with a dense result and operands at multiples of 16 bytes.
struct BlasShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t input_stride;
  int64_t weight_stride;
  bool is_bf16;
  bool has_bias;
};

// One of cuBLASLt's ways to compute a shape. Any thread may launch it.
class BlasAlgorithm {
 public:
  // For the current device, in the order of cuBLASLt's heuristic. They add in float32, in a fixed order.
  static std::vector<BlasAlgorithm> find(int device, const BlasShape& shape, int count);

  size_t workspace_bytes() const { return found_.workspace_bytes; }
  void launch(const void* input, const void* weight, const void* bias, void* result, void* workspace,
              Stream stream) const;

 private:
  struct Found {  // cublasLtMatmulHeuristicResult_t
    std::array<uint64_t, 8> algorithm;
    size_t workspace_bytes;
    std::array<int, 6> rest;
  };

  void* handle_ = nullptr;
  BlasShape shape_{};
  Found found_{};
};

}  // namespace respool::cuda
