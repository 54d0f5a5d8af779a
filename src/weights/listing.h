#pragma once

#include <string>
#include <vector>

namespace respool::weights {

// "a, b, c, d and 20 more".
inline std::string listing(const std::vector<std::string>& names) {
  constexpr size_t kShown = 4;
  std::string text;
  for (size_t i = 0; i < names.size() && i < kShown; ++i) text += (i ? ", " : "") + names[i];
  return names.size() > kShown ? text + " and " + std::to_string(names.size() - kShown) + " more" : text;
}

}  // namespace respool::weights
