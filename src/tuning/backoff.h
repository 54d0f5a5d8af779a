#pragma once

#include <algorithm>
#include <cstdint>

namespace respool {

// Decides when a region stops trying to make plans, and when it tries again. A wasted attempt adds a penalty, a replay
// takes some back, and too much starts a cooldown that is longer each time. It counts calls and not time, so that a
// program behaves alike on every run.
class Backoff {
 public:
  // What a wasted attempt costs.
  static constexpr int kMiss = 1;
  static constexpr int kFallback = 3;
  static constexpr int kLimit = 6;

  // Counts a call. True if it falls into a cooldown.
  bool tick() {
    if (cooldown_left_ == 0) return false;
    --cooldown_left_;
    return true;
  }

  // Returns true if this starts a cooldown.
  bool penalize(int cost) {
    penalty_ += cost;
    if (penalty_ < kLimit) return false;
    penalty_ = kLimit - kFallback;
    cooldown_left_ = next_cooldown_;
    next_cooldown_ = std::min(next_cooldown_ * 4, kLongestCooldown);
    replays_ = 0;
    return true;
  }

  void replayed() {
    penalty_ = std::max(penalty_ - 1, 0);
    if (++replays_ >= next_cooldown_) next_cooldown_ = kFirstCooldown;
  }

  bool in_cooldown() const { return cooldown_left_ > 0; }
  bool in_long_cooldown() const { return cooldown_left_ > kFirstCooldown; }
  void end_cooldown() { cooldown_left_ = 0; }

 private:
  static constexpr int64_t kFirstCooldown = 32;
  static constexpr int64_t kLongestCooldown = 32768;

  int penalty_ = 0;
  int64_t cooldown_left_ = 0;
  int64_t next_cooldown_ = kFirstCooldown;
  int64_t replays_ = 0;  // since the last cooldown
};

}  // namespace respool
