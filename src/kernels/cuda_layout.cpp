#include "kernels/cuda_layout.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "kernels/space.h"

namespace respool {
namespace {

// Below these counts of elements a kernel is bound by latency, and gains more from threads than from wide accesses.
constexpr int64_t kEightLanesFrom = 1 << 16;
constexpr int64_t kFourLanesFrom = 1 << 13;

bool streams(const Kernel& kernel, const Access& access) {
  return bytes_touched(kernel.sizes, access) == kernel.numel() * size_of(access.dtype);
}

int64_t lanes_wanted(Kernel& kernel) {
  if (kernel.numel() < kFourLanesFrom) return 1;
  if (kernel.numel() < kEightLanesFrom) return 4;
  int64_t narrowest = 8;
  kernel.for_each_access([&](const Access& access) {
    if (streams(kernel, access)) narrowest = std::min(narrowest, size_of(access.dtype) * access.strides.back());
  });
  return narrowest <= 2 ? 8 : 4;
}

// The dimension along which some full-size access is contiguous while it is scattered along the innermost one.
std::optional<size_t> transposed_dim(Kernel& kernel) {
  std::optional<size_t> found;
  if (kernel.numel() < kEightLanesFrom || kernel.sizes.back() < 16) return found;
  kernel.for_each_access([&](const Access& access) {
    if (!streams(kernel, access) || access.strides.back() < 16) return;
    const auto unit = std::find(access.strides.begin(), access.strides.end(), 1);
    if (unit != access.strides.end()) found = unit - access.strides.begin();
  });
  return found;
}

// Each thread takes a tile of up to 4x4 and a warp up to 8x4 tiles, so both layouts are touched in whole sectors.
size_t arrange_tiles(Kernel& kernel, size_t across) {
  const auto cut = [&](size_t dim, int64_t threads) {
    split(kernel, dim, std::gcd(kernel.sizes[dim], 4));
    split(kernel, dim, std::gcd(kernel.sizes[dim], threads));
  };
  cut(kernel.sizes.size() - 1, 8);
  cut(across, 4);
  const size_t inner = kernel.sizes.size() - 3;
  std::vector<size_t> order;
  for (size_t d = 0; d <= inner; ++d) {
    if (d != across + 1 && d != across + 2) order.push_back(d);
  }
  order.insert(order.end(), {across + 1, inner + 1, across + 2, inner + 2});
  permute(kernel, order);
  return 2;
}

}  // namespace

size_t arrange_for_cuda(Kernel& kernel) {
  simplify(kernel);
  if (kernel.sizes.empty()) return 0;
  if (const auto across = transposed_dim(kernel)) return arrange_tiles(kernel, *across);

  size_t unrolled = 0;
  for (int64_t wanted = lanes_wanted(kernel); wanted > 1 && unrolled < kernel.sizes.size(); ++unrolled) {
    const size_t dim = kernel.sizes.size() - 1 - unrolled;
    const int64_t lanes = std::gcd(kernel.sizes[dim], wanted);
    if (lanes < kernel.sizes[dim]) {
      split(kernel, dim, lanes);
      return unrolled + 1;
    }
    wanted /= lanes;
  }
  return unrolled;
}

}  // namespace respool
