#pragma once

#include <algorithm>
#include <cstdint>

namespace respool {

// Decides when a region stops trying to make plans, and when it tries again. Wasted attempts are strikes, replays
// take them back, and too many strikes start a rest that is longer each time. It counts calls and not time, so
// that a program behaves alike on every run.
class Backoff {
 public:
  // What a wasted attempt costs.
  static constexpr int kMiss = 1;
  static constexpr int kRefusal = 3;
  static constexpr int kLimit = 6;

  // Counts a call. True if it falls into a rest.
  bool tick() {
    if (rest_left_ == 0) return false;
    --rest_left_;
    return true;
  }

  // Returns true if this starts a rest.
  bool strike(int cost) {
    strikes_ += cost;
    if (strikes_ < kLimit) return false;
    strikes_ = kLimit - kRefusal;
    rest_left_ = next_rest_;
    next_rest_ = std::min(next_rest_ * 4, kLongestRest);
    replays_ = 0;
    return true;
  }

  void replayed() {
    strikes_ = std::max(strikes_ - 1, 0);
    if (++replays_ >= next_rest_) next_rest_ = kFirstRest;
  }

  bool resting() const { return rest_left_ > 0; }
  bool resting_long() const { return rest_left_ > kFirstRest; }
  void end_rest() { rest_left_ = 0; }

 private:
  static constexpr int64_t kFirstRest = 32;
  static constexpr int64_t kLongestRest = 32768;

  int strikes_ = 0;
  int64_t rest_left_ = 0;
  int64_t next_rest_ = kFirstRest;
  int64_t replays_ = 0;  // since the last rest
};

}  // namespace respool
