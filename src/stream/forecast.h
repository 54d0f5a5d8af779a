#pragma once

#include <cstdint>
#include <deque>
#include <vector>

namespace respool::stream {

using WeightId = int32_t;

// The order in which weights were used, and from it the order in which they will be: what followed the last time
// that the latest uses came in this order. That repeats without end, so it runs on into the next call.
class Forecast {
 public:
  // Records a use. Returns whether the weight was the one expected.
  bool note(WeightId weight);

  // Uses are numbered from 0. Those from `begin` to `end` are remembered, and the later ones are expected.
  int64_t begin() const { return begin_; }
  int64_t end() const { return begin_ + std::ssize(uses_); }
  // After how many uses the expected ones repeat. If it is 0, none is expected.
  int64_t period() const { return period_; }
  WeightId at(int64_t position) const;

 private:
  struct Use {
    WeightId weight;
    int64_t previous;  // of the same weight, or -1
  };

  int64_t best_precedent(int64_t position) const;

  std::deque<Use> uses_;
  std::vector<int64_t> latest_;  // by weight
  int64_t begin_ = 0;
  int64_t period_ = 0;
};

}  // namespace respool::stream
