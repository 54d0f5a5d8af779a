#pragma once

#include <algorithm>
#include <vector>

namespace respool {

// Vector clocks: for each lane, the last step of every lane that is sure to have finished before its next one starts.
class Clocks {
 public:
  explicit Clocks(int lanes) : now_(lanes, std::vector<int>(lanes, -1)) {}

  bool has_passed(int lane, int step, int step_lane) const { return now_[lane][step_lane] >= step; }

  void wait(int lane, int step) {
    for (size_t other = 0; other < now_.size(); ++other)
      now_[lane][other] = std::max(now_[lane][other], at_[step][other]);
  }

  void issue(int lane, int step) {
    now_[lane][lane] = step;
    at_.resize(step + 1);
    at_[step] = now_[lane];
  }

  // Every lane passes every step up to this one.
  void barrier(int step) {
    for (auto& clock : now_) std::fill(clock.begin(), clock.end(), step);
  }

 private:
  std::vector<std::vector<int>> now_;  // by lane
  std::vector<std::vector<int>> at_;   // by step
};

}  // namespace respool
