#include "stream/needs.h"

#include <algorithm>

namespace respool::stream {
namespace {

constexpr size_t kSizesKept = 32;
constexpr double kCloseAbove = 1.1;
constexpr double kCloseBelow = 0.5;
constexpr double kBeyondAnyDevice = 1e15;

}  // namespace

// Attention makes activations grow with the square of an argument, and little makes them grow faster.
Needs::Estimate Needs::estimate(const CallSize& size) const {
  Estimate best;
  for (const auto& [other, bytes] : known_) {
    if (other.grad != size.grad || other.tensors.size() != size.tensors.size()) continue;
    if (other.tensors == size.tensors) return {bytes, true, true};
    double growth = 1;
    double shrinkage = 1;
    for (size_t i = 0; i < size.tensors.size(); ++i) {
      const double ratio = static_cast<double>(std::max<int64_t>(size.tensors[i], 1)) /
                           static_cast<double>(std::max<int64_t>(other.tensors[i], 1));
      growth = std::max(growth, ratio);
      shrinkage = std::min(shrinkage, ratio);
    }
    const auto bound = static_cast<int64_t>(std::min(static_cast<double>(bytes) * growth * growth, kBeyondAnyDevice));
    best.bytes = std::min(best.bytes.value_or(bound), bound);
    best.is_close |= growth <= kCloseAbove && shrinkage >= kCloseBelow;
  }
  return best;
}

void Needs::note(const CallSize& size, int64_t bytes) {
  const auto same = std::find_if(known_.begin(), known_.end(), [&](const auto& known) {
    return known.first.grad == size.grad && known.first.tensors == size.tensors;
  });
  if (same != known_.end()) {
    same->second = std::max(same->second, bytes);
    return;
  }
  if (known_.size() == kSizesKept) known_.erase(known_.begin());
  known_.emplace_back(size, bytes);
}

}  // namespace respool::stream
