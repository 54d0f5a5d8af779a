#pragma once

#include <optional>

#include "kernels/kernel.h"

namespace respool {

inline constexpr int64_t kSlab = 64;  // values of K

// result = input x weight^T + bias, with one rounding. The weight's rows are the result's columns.
Kernel make_matmul(const View& input, const View& weight, const std::optional<View>& bias, const View& result);

inline int64_t parts_of(const Matmul& matmul) { return divide_up(divide_up(matmul.depth, kSlab), matmul.part); }
inline int64_t weights_of_stage(const Kernel& kernel) { return std::ssize(kernel.weights) / std::ssize(kernel.stages); }
inline int64_t columns_of(const Kernel& kernel, const Kernel& stage) { return stage.numel() / kernel.matmul.rows; }

}  // namespace respool
