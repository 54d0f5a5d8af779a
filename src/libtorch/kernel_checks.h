#pragma once

#include <ATen/core/Tensor.h>

namespace respool {

// Checks the other arguments of a named kernel's call against its `x`. Undefined tensors pass, unless they are `given`.
class KernelChecks {
 public:
  KernelChecks(const char* kernel, const at::Tensor& x, int64_t rank = 1);

  void given(const char* name, const at::Tensor& tensor) const;
  void shaped(const char* name, const at::Tensor& tensor, at::IntArrayRef shape) const;
  // Checks that the tensor has a row for each token, or for each segment.
  void rows(const char* name, const at::Tensor& tensor, at::IntArrayRef segments) const;
  void tables(const at::Tensor& cos, const at::Tensor& sin, bool interleaved) const;

  template <typename... Words>
  void require(bool condition, const Words&... words) const {
    TORCH_CHECK_VALUE(condition, prefix_, words...);
  }

 private:
  void operand(const char* name, const at::Tensor& tensor, bool is_complex = false) const;
  void spread(const char* name, const at::Tensor& tensor, at::IntArrayRef shape) const;
  int64_t count(at::IntArrayRef segments) const;

  std::string prefix_;
  const at::Tensor& x_;
};

}  // namespace respool
