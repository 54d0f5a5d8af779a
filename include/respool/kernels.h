#pragma once

#include <ATen/core/Tensor.h>
#include <respool/export.h>

// The named kernels, with the formulas, shapes and bits of Python's `respool.kernels` under "exact". An undefined
// tensor, `{}`, stands for None, and no segments for None too. An in-place form that ends in `_` writes over `x` and
// returns it. Arguments that do not fit throw a c10::ValueError or a c10::TypeError that names both sides.
namespace respool::kernels {

using at::IntArrayRef;
using at::Tensor;

enum class Gelu : uint8_t { Exact, Tanh };
enum class Pairs : uint8_t { Halves, Interleaved };

RESPOOL_API Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6);
RESPOOL_API Tensor rms_norm_(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6);

RESPOOL_API Tensor layer_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift = {},
                                       const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-6,
                                       IntArrayRef segments = {});
RESPOOL_API Tensor layer_norm_modulate_(const Tensor& x, const Tensor& scale, const Tensor& shift = {},
                                        const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-6,
                                        IntArrayRef segments = {});

RESPOOL_API Tensor rms_norm_modulate(const Tensor& x, const Tensor& scale, const Tensor& shift = {},
                                     const Tensor& weight = {}, double eps = 1e-6, IntArrayRef segments = {});
RESPOOL_API Tensor rms_norm_modulate_(const Tensor& x, const Tensor& scale, const Tensor& shift = {},
                                      const Tensor& weight = {}, double eps = 1e-6, IntArrayRef segments = {});

RESPOOL_API Tensor scale_shift(const Tensor& x, const Tensor& scale, const Tensor& shift = {},
                               IntArrayRef segments = {});
RESPOOL_API Tensor scale_shift_(const Tensor& x, const Tensor& scale, const Tensor& shift = {},
                                IntArrayRef segments = {});

RESPOOL_API Tensor gated_residual(const Tensor& x, const Tensor& update, const Tensor& gate, IntArrayRef segments = {});
RESPOOL_API Tensor gated_residual_(const Tensor& x, const Tensor& update, const Tensor& gate,
                                   IntArrayRef segments = {});

// Without `up`, `x` is packed: the gate is the first half of its last dimension.
RESPOOL_API Tensor swiglu(const Tensor& x, const Tensor& up = {});
RESPOOL_API Tensor swiglu_(const Tensor& x, const Tensor& up = {});

RESPOOL_API Tensor geglu(const Tensor& x, const Tensor& up = {}, Gelu gelu = Gelu::Exact);
RESPOOL_API Tensor geglu_(const Tensor& x, const Tensor& up = {}, Gelu gelu = Gelu::Exact);

// Without `sin`, `cos` is one complex table.
RESPOOL_API Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin, Pairs pairs);
RESPOOL_API Tensor rope_(const Tensor& x, const Tensor& cos, const Tensor& sin, Pairs pairs);

RESPOOL_API Tensor rms_norm_rope(const Tensor& x, const Tensor& weight, const Tensor& cos, const Tensor& sin,
                                 Pairs pairs, double eps = 1e-6);
RESPOOL_API Tensor rms_norm_rope_(const Tensor& x, const Tensor& weight, const Tensor& cos, const Tensor& sin,
                                  Pairs pairs, double eps = 1e-6);

RESPOOL_API Tensor group_norm_silu(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                                   double eps = 1e-5);
RESPOOL_API Tensor group_norm_silu_(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                                    double eps = 1e-5);

// How many calls of named kernels have run from a plan, in this process. The first two calls of a kind run ATen's ops.
RESPOOL_API int64_t replayed_calls();

}  // namespace respool::kernels
