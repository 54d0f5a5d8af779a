#pragma once

#include <algorithm>
#include <vector>

namespace respool {

// For sets so small that a vector is the best form of them.
template <typename T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::find(items.begin(), items.end(), item) == items.end()) items.push_back(item);
}

}  // namespace respool
