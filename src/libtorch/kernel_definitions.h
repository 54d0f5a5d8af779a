#pragma once

#include <ATen/core/Tensor.h>

// Each named kernel in ATen's ops, with its checks. They are the ops of python/respool/kernels/_definitions.py, which
// torch.compile has to read, and a test holds the two to the same bits.
namespace respool::definitions {

using at::IntArrayRef;
using at::Tensor;

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps);
Tensor layer_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight,
                           const Tensor& bias, double eps, IntArrayRef segments);
Tensor rms_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& weight, double eps,
                         IntArrayRef segments);
Tensor scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift, IntArrayRef segments);
Tensor gated_residual(const Tensor& x, const Tensor& update, const Tensor& gate, IntArrayRef segments);
Tensor swiglu(const Tensor& x, const Tensor& up);
Tensor geglu(const Tensor& x, const Tensor& up, bool with_tanh);
Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved);
Tensor rms_norm_rope(const Tensor& x, const Tensor& weight, const Tensor& cos, const Tensor& sin, bool interleaved,
                     double eps);
Tensor group_norm_silu(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps);

}  // namespace respool::definitions
