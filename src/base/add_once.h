#pragma once

#include <algorithm>

namespace respool {

// For sets so small that a vector is the best form of them.
template <typename Vector>
void add_once(Vector& items, const typename Vector::value_type& item) {
  if (std::find(items.begin(), items.end(), item) == items.end()) items.push_back(item);
}

}  // namespace respool
