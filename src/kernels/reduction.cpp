#include "kernels/reduction.h"

#include <algorithm>
#include <bit>

#include "tape/view.h"

namespace respool {
namespace {

using Method = Reduction::Method;

constexpr int kLargestBlock = 512;

int power_of_two_in(int64_t count) {
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(std::min<int64_t>(count, kLargestBlock))));
}

}  // namespace

int Reduction::busy_groups() const {
  return static_cast<int>(std::min<int64_t>(height, divide_up(length, int64_t{width} * vector)));
}

// ATen/native/cuda/Reduce.cuh. A block takes up to 16 rows, and what threads are left widen each row's group.
std::optional<Reduction> cuda_sum_order(int64_t rows, int64_t length, int item_size) {
  const int vector = length < 128 ? 1 : 16 / item_size;
  if (length % vector != 0) return std::nullopt;  // the order then differs from row to row
  const int useful = power_of_two_in(length / vector);
  const int stacked = std::min(power_of_two_in(rows), kLargestBlock / std::min(useful, kWarp));
  const int width = std::min(useful, kLargestBlock / stacked);
  const int height = divide_up(length, width) >= std::min(stacked * 16, 256) ? stacked : 1;
  if (divide_up(length, int64_t{width} * height) >= 256) return std::nullopt;  // several blocks may share a row
  return Reduction{Method::Sum, length, width, height, vector, std::max(vector, 4)};
}

std::optional<Reduction> cuda_softmax_order(Method method, int64_t length) {
  if (length > 2048) return std::nullopt;
  return Reduction{method, length, std::min(kWarp, static_cast<int>(std::bit_ceil(static_cast<uint64_t>(length))))};
}

Reduction cuda_max_order(int64_t length) {
  const int vector = length % 4 == 0 ? 4 : 1;
  return {Method::MaxOrNan, length, kWarp, length > int64_t{16} * kWarp * vector ? 4 : 1, vector};
}

Reduction cuda_layer_norm_order(int64_t length, Method method) {
  if (length % 4 != 0) return {Method::GroupMoments, length, kWarp, kLargestBlock / kWarp};
  return {method, length, kWarp, 4, 4};
}

std::optional<Reduction> cuda_rms_norm_order(int64_t length) {
  if (length % 4 != 0) return std::nullopt;
  return Reduction{Method::SumOfSquares, length, kWarp, 4, 4};
}

Reduction cuda_group_norm_order(int64_t length, int vector) {
  const int height = length < kLargestBlock ? 1 : kLargestBlock / kWarp;
  return {Method::GroupMoments, length, kWarp, height, length % vector == 0 ? vector : 1};
}

}  // namespace respool
