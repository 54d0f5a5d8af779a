#pragma once

#include <algorithm>
#include <array>
#include <unordered_map>

namespace respool {

// Numbers objects from 0, by their addresses, in the order in which they first come. The first few allocate nothing.
class Numbering {
 public:
  size_t number_of(const void* object) {
    const auto end = first_.begin() + count_;
    const auto found = std::find(first_.begin(), end, object);
    if (found != end) return found - first_.begin();
    if (count_ == first_.size()) return rest_.try_emplace(object, count_ + rest_.size()).first->second;
    first_[count_] = object;
    return count_++;
  }

 private:
  std::array<const void*, 16> first_{};
  size_t count_ = 0;  // in `first_`
  std::unordered_map<const void*, size_t> rest_;
};

}  // namespace respool
