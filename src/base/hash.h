#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace respool {

// Adds values to a hash. Their order counts.
template <typename... Values>
void mix(size_t& hash, const Values&... values) {
  constexpr size_t kOdd = 0x9e3779b97f4a7c15;
  ((hash = (hash ^ hash >> 32) * kOdd + std::hash<Values>()(values) + 1), ...);
}

struct WordsHash {
  size_t operator()(const std::vector<int64_t>& words) const {
    size_t hash = 0;
    for (const int64_t word : words) mix(hash, word);
    return hash;
  }
};

}  // namespace respool
