#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace respool {

// The last few of a series of times.
class RecentTimes {
 public:
  void add(double time) { times_[count_++ % times_.size()] = static_cast<float>(time); }

  // 0 if there are none.
  double median() const {
    auto sorted = times_;
    const size_t count = std::min(count_, times_.size());
    std::sort(sorted.begin(), sorted.begin() + count);
    return sorted[count / 2];
  }

 private:
  std::array<float, 31> times_{};
  size_t count_ = 0;
};

}  // namespace respool
