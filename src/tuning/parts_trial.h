#pragma once

#include <cstdint>

namespace respool {

// Decides whether a model that cannot replay whole gains from the replay of its submodules, each of which costs its
// guards. Now and then, and ever more rarely, calls with and without them take turns and are compared in pairs.
class PartsTrial {
 public:
  struct Turn {
    bool with_parts;
    bool is_timed;
  };

  Turn next() {
    const int64_t since_start = ++calls_ - next_start_;
    if (since_start < -kLeadIn) return {!are_slower_, false};
    if (since_start < 0) return {true, false};
    return {since_start % 2 == 0, true};
  }

  // For a turn that is timed. In microseconds.
  void add(Turn turn, double time) {
    if (turn.with_parts) {
      with_parts_ = time;
      return;
    }
    losses_ += with_parts_ > time * kTolerance + kSlack;
    // Two pairs that the parts have not lost settle it.
    if (++pairs_ < kPairs && pairs_ - losses_ < 2) return;
    are_slower_ = pairs_ - losses_ < 2;
    pairs_ = losses_ = 0;
    next_start_ = calls_ * 4;
  }

  bool are_slower() const { return are_slower_; }

 private:
  static constexpr int64_t kFirstStart = 256;
  static constexpr int64_t kLeadIn = 16;  // calls, in which parts that were stopped warm up again
  static constexpr int kPairs = 12;
  static constexpr double kTolerance = 1.03;
  static constexpr double kSlack = 10;

  int64_t calls_ = 0;
  int64_t next_start_ = kFirstStart;
  double with_parts_ = 0;
  int pairs_ = 0;
  int losses_ = 0;
  bool are_slower_ = false;
};

}  // namespace respool
