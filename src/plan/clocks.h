#pragma once

#include <algorithm>
#include <vector>

namespace respool {

// Vector clocks: for each stream, the last step of every stream that is sure to have finished before its next one
// starts.
class Clocks {
 public:
  explicit Clocks(int streams) : now_(streams, std::vector<int>(streams, -1)) {}

  bool has_passed(int stream, int step, int step_lane) const { return now_[stream][step_lane] >= step; }

  void wait(int stream, int step) {
    for (size_t other = 0; other < now_.size(); ++other)
      now_[stream][other] = std::max(now_[stream][other], at_[step][other]);
  }

  void issue(int stream, int step) {
    now_[stream][stream] = step;
    at_.resize(step + 1);
    at_[step] = now_[stream];
  }

  // Every stream passes every step up to this one.
  void barrier(int step) {
    for (auto& clock : now_) std::fill(clock.begin(), clock.end(), step);
  }

 private:
  std::vector<std::vector<int>> now_;  // by stream
  std::vector<std::vector<int>> at_;   // by step
};

}  // namespace respool
