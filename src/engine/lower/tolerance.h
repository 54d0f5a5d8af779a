#pragma once

#include <ATen/core/Tensor.h>

#include "tape/dtype.h"

// The errors that `strict` and `fast` allow. All are relative, and in the 2-norm.
namespace respool {

// Within `fast`'s distance for sums in the 16-bit `dtype`, with the infinities and NaNs in the same places. Tensors of
// any type but a float's must be equal.
bool is_near(const at::Tensor& ours, const at::Tensor& eager, DType dtype);

// As `strict` asks.
bool is_as_accurate(const at::Tensor& ours, const at::Tensor& eager, const at::Tensor& in_float64);

}  // namespace respool
