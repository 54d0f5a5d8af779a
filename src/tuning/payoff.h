#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace respool {

// Decides from the times of the user's own calls whether a plan is worth keeping. It compares shortest times, which
// noise can only lengthen. The eager call of the verification found its weights in the cache, so it can clear a plan
// but not condemn it: a plan that it leaves in doubt is compared with a few more eager calls.
class Payoff {
 public:
  // In microseconds.
  static bool is_slower(double replay, double eager) { return replay > eager * kTolerance + kSlack; }

  void verified(double eager_time) { eager_ = eager_ > 0 ? std::min(eager_, eager_time) : eager_time; }

  void replayed(double time) {
    replay_ = std::min(replay_, time);
    ++replays_;
  }

  // True if the next replay should wait for the device, and be timed: an estimate alone condemns no plan.
  bool wants_replay_time() const {
    return replays_ >= kReplaysOnTrial - kTimedReplays && replays_ < kReplaysOnTrial && is_slower();
  }

  // True if the next call should run eager, and be timed.
  bool wants_eager_time() const {
    return eager_calls_ < kEagerCalls &&
           ((replays_ > 0 && eager_ == 0) || (replays_ >= kReplaysOnTrial && is_slower()));
  }

  void ran_eager(double time) { eager_ = eager_calls_++ == 0 ? time : std::min(eager_, time); }

  bool has_failed() const { return eager_calls_ >= kEagerCalls && is_slower(); }

  int64_t replays() const { return replays_; }
  // In microseconds.
  double eager_time() const { return eager_; }
  double replay_time() const { return replays_ == 0 ? 0 : replay_; }

 private:
  static constexpr int64_t kReplaysOnTrial = 32;
  static constexpr int kTimedReplays = 8;
  static constexpr int kEagerCalls = 4;
  static constexpr double kTolerance = 1.03;
  static constexpr double kSlack = 5;  // microseconds; the retries that follow a drop would cost more

  bool is_slower() const { return is_slower(replay_, eager_); }

  double eager_ = 0;
  double replay_ = std::numeric_limits<double>::infinity();
  int64_t replays_ = 0;
  int eager_calls_ = 0;
};

}  // namespace respool
