#pragma once

#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <memory>
#include <variant>

#include "base/forks.h"
#include "base/scoped.h"
#include "engine/replay/cached_plan.h"
#include "tuning/backoff.h"

namespace respool {

inline constexpr size_t kMaxPlans = 8;
inline constexpr size_t kMaxFirstRecordings = 8;

// The life cycle of one function's plans. A kind of call is recorded, recorded again and compared, verified, and from
// then on replayed, until its plan fails, is slower than eager or is evicted. Wasted attempts lead to a cooldown.
//
// `Guarded` is a CachedPlan with the front end's guards. For its `Call`, a PlannedCall with a `key()`, it has:
//   key()          what a call's key must equal
//   accepts(call)  whether its other guards hold
//   replay(call)   an Outcome; if that is done, the call has its result
//   verify(call)   a Verdict
// and optionally `replay_speculatively(call)`, which checks its guards and replays in one.
// `Trace` is what the front end keeps beside a first recording.
template <typename Guarded, typename Trace = std::monostate>
class PlanCache {
 public:
  using Key = typename Guarded::Key;
  using Call = typename Guarded::Call;

  struct FirstRecording {
    Key key;
    Recording recording;
    Trace trace;
  };

  // Gives the call its result through a plan: by a replay, or by an eager run that verifies or times one.
  // False if no plan takes the call.
  bool serve(Call& call, bool may_verify) {
    diverged_at_.reset();
    // A copy, since other threads change the list whenever the lock is released.
    return std::ranges::any_of(std::vector(plans_), [&](const std::shared_ptr<Guarded>& plan) {
      return plan->key() == call.key() && serve_with(plan, call, may_verify);
    });
  }

  // One thread at a time records or verifies. This one does for as long as it holds the result.
  [[nodiscard]] Scoped<ThreadId> start_warm_up() { return {warming_thread_, current_thread()}; }
  bool is_warming_up() const { return warming_thread_ != 0 && !is_left_behind(warming_thread_); }

  // The first recording that this one repeats, or null. `differs_at` is where the last one with its key differs.
  const FirstRecording* find_repeated(const Key& key, const Recording& recording,
                                      std::optional<Site>& differs_at) const {
    const auto found = std::ranges::find_if(first_recordings_, [&](const FirstRecording& first) {
      return first.key == key && !(differs_at = difference(first.recording, recording));
    });
    return found == first_recordings_.end() ? nullptr : &*found;
  }

  // `cause` says why no plan took the call, should that go on.
  void add_first_recording(Call& call, Recording recording, Trace trace, FallbackReason cause) {
    if (first_recordings_.size() == kMaxFirstRecordings) first_recordings_.erase(first_recordings_.begin());
    first_recordings_.push_back({call.key(), std::move(recording), std::move(trace)});
    penalize(call, std::move(cause), Backoff::kMiss);
  }

  void forget_first_recordings(const Key& key) {
    std::erase_if(first_recordings_, [&](const FirstRecording& first) { return first.key == key; });
  }

  // Drops the plans for a key, since the front end has a better way.
  void retire(const Key& key) {
    const std::vector kept = plans_;  // freeing one can run the front end's code
    std::erase_if(plans_, [&](const auto& plan) { return plan->key() == key; });
  }

  // The plan takes the place of the first recording that it repeats.
  void add_plan(Call& call, std::shared_ptr<Guarded> plan, const FirstRecording& repeated, FallbackReason cause) {
    constexpr int64_t kReplaysThatRepay = 16;  // making a plan
    first_recordings_.erase(first_recordings_.begin() + (&repeated - first_recordings_.data()));
    // A plan that was never verified has had its chance: whatever it guards changed in between.
    const auto is_wasted = [&](const auto& other) { return !other->is_verified() && other->key() == call.key(); };
    int cost = static_cast<int>(std::erase_if(plans_, is_wasted)) * Backoff::kMiss;
    std::erase_if(plans_, [](const auto& other) { return other->is_obsolete(); });
    plans_.insert(plans_.begin(), std::move(plan));
    if (plans_.size() > kMaxPlans) {
      if (plans_.back()->payoff().replays() < kReplaysThatRepay) cost = Backoff::kLimit;
      plans_.pop_back();
    }
    stats.reason.reset();
    if (cost > 0) penalize(call, std::move(cause), cost);
  }

  // Counts a wasted attempt. The cause is reported if it is certain, or if a cooldown starts.
  void penalize(Call& call, FallbackReason cause, int cost) {
    const bool starts_cooldown = backoff().penalize(cost);
    if (starts_cooldown || cost >= Backoff::kFallback) call.fall_back(std::move(cause), starts_cooldown);
  }

  void count_replay(int64_t ops) {
    ++stats.replayed_calls;
    stats.last_replayed = true;
    stats.ops = ops;
    backoff().replayed();
  }

  // Calls with grad and calls without it have separate cooldowns.
  Backoff& backoff() { return backoffs_[c10::GradMode::is_enabled()]; }

  // The most recently used first.
  const std::vector<std::shared_ptr<Guarded>>& plans() const { return plans_; }
  const std::vector<FirstRecording>& first_recordings() const { return first_recordings_; }

  // Where a host read gave a new value in the last `serve`.
  const std::optional<Site>& diverged_at() const { return diverged_at_; }

  RegionStats stats;

 private:
  bool serve_with(const std::shared_ptr<Guarded>& plan, Call& call, bool may_verify) {
    if constexpr (requires { plan->replay_speculatively(call); }) {
      if (plan->replay_speculatively(call)) return count_replay(plan);
    }
    if (!plan->accepts(call)) return false;
    if (!plan->is_compiled() && !take_program(plan, call)) return false;
    if (!plan->is_verified()) return may_verify && !is_warming_up() && verify(plan, call);
    if (plan->payoff().wants_eager_time()) {
      plan->time_eager(call);
      if (plan->payoff().has_failed())
        drop(plan, call, {"replaying it was no faster than eager", "", {}, true}, Backoff::kLimit);
      return true;
    }
    const Outcome outcome = plan->replay(call);
    if (outcome.done()) return count_replay(plan);
    if (outcome.kind == Outcome::Kind::Diverged) {
      diverged_at_ = outcome.site;
      return false;
    }
    call.run_eagerly();  // if the fault is the call's, this throws, and the plan stays
    drop(plan, call, {"its plan failed: " + outcome.error, "", outcome.site}, Backoff::kFallback);
    return true;
  }

  bool take_program(const std::shared_ptr<Guarded>& plan, Call& call) {
    try {
      plan->take_program(call);
    } catch (FallbackReason& fallback_reason) {
      drop(plan, call, std::move(fallback_reason), Backoff::kFallback);
      return false;
    }
    call.awaits_plan |= !plan->is_compiled();
    return plan->is_compiled() && plan->accepts(call);  // other threads have run meanwhile
  }

  bool verify(const std::shared_ptr<Guarded>& plan, Call& call) {
    const auto warm_up = start_warm_up();
    Verdict verdict = plan->verify(call);
    if (verdict.failure) drop(plan, call, std::move(*verdict.failure), Backoff::kFallback);
    return !verdict.has_diverged;
  }

  bool count_replay(const std::shared_ptr<Guarded>& plan) {
    count_replay(plan->op_count());
    const auto place = std::ranges::find(plans_, plan);
    if (place != plans_.end()) std::rotate(plans_.begin(), place, place + 1);
    return true;
  }

  void drop(const std::shared_ptr<Guarded>& plan, Call& call, FallbackReason cause, int cost) {
    std::erase(plans_, plan);
    penalize(call, std::move(cause), cost);
  }

  std::vector<std::shared_ptr<Guarded>> plans_;
  std::vector<FirstRecording> first_recordings_;  // the oldest first; only the warming thread changes them
  std::array<Backoff, 2> backoffs_;
  std::optional<Site> diverged_at_;
  ThreadId warming_thread_ = 0;
};

}  // namespace respool
