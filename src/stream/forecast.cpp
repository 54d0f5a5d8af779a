#include "stream/forecast.h"

#include <cstddef>
#include <utility>

namespace respool::stream {
namespace {

constexpr size_t kUsesRemembered = 1 << 17;
constexpr int kPrecedentsTried = 16;
constexpr int64_t kLongestContext = 16;

}  // namespace

WeightId Forecast::at(int64_t position) const {
  if (position >= end()) position = end() - period_ + (position - end()) % period_;
  return uses_[position - begin_].weight;
}

bool Forecast::note(WeightId weight) {
  const bool expected = period_ > 0 && at(end()) == weight;
  if (weight >= std::ssize(latest_)) latest_.resize(weight + 1, -1);
  uses_.push_back({weight, std::exchange(latest_[weight], end())});
  if (uses_.size() > kUsesRemembered) {
    uses_.pop_front();
    ++begin_;
  }
  if (!expected) period_ = end() - 1 - best_precedent(end() - 1);
  return expected;
}

// The earlier use of the same weight that had most of the same uses before it, or else `position` itself.
int64_t Forecast::best_precedent(int64_t position) const {
  int64_t best = position;
  int64_t longest = 0;
  int64_t other = uses_[position - begin_].previous;
  for (int tried = 0; other >= begin_ && tried < kPrecedentsTried; ++tried, other = uses_[other - begin_].previous) {
    int64_t length = 1;
    while (length < kLongestContext && other - length >= begin_ && at(other - length) == at(position - length))
      ++length;
    if (length <= longest) continue;
    longest = length;
    best = other;
  }
  return best;
}

}  // namespace respool::stream
