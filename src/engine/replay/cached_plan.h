#pragma once

#include "base/background.h"
#include "engine/replay/planned_call.h"
#include "engine/replay/replayer.h"
#include "engine/replay/retuning.h"
#include "engine/replay/stats.h"
#include "engine/replay/verify.h"
#include "tuning/payoff.h"

namespace respool {

// How a recording becomes a plan.
struct Planning {
  PlanOptions options;
  std::shared_ptr<MemoryPools> pools;
  std::shared_ptr<DeviceBudget> device_budget;  // may be null
  bool in_background = false;                   // if its device has room for that
  TuningTime tuning_time = TuningTime::AtOnce;  // not WhenRepaid under a budget
  Precision precision = Precision::Exact;       // of the plans that replace the verified one
};

// A compiled recording in a PlanCache, with its verdict and its times. A front end's subclass adds the guards and
// builds the result.
class CachedPlan {
 public:
  // Until then it has no program.
  bool is_compiled() const { return replayer_ != nullptr; }
  // Takes the program from the background thread, if that has finished it. Throws FallbackReason.
  void take_program(PlannedCall& call);

  bool is_verified() const { return is_verified_; }
  // True once a weight that the plan reads has been freed.
  bool is_obsolete() const;
  const Payoff& payoff() const { return payoff_; }
  int64_t op_count() const { return op_count_; }
  const Program& program() const { return replayer().program(); }
  PlanStats stats() const;

  // Runs the call eagerly, to learn the time that the plan has to beat.
  void time_eager(PlannedCall& call) { payoff_.ran_eager(run_timed(call)); }

 protected:
  // Plans and compiles, or starts to. `op_count` includes the view ops, which leave nothing on the tape. Throws
  // FallbackReason.
  void compile(PlannedCall& call, Recording recording, int64_t op_count, Planning planning);

  // `build_result` is called if the run is done.
  Outcome run(PlannedCall& call, c10::function_ref<void(Frame&)> build_result);

  // See respool::verify.
  Verdict verify(PlannedCall& call, c10::function_ref<bool(Frame&)> compare, CollectiveLog* log = nullptr);

  // Runs a call that has just been verified once more. The first eager run after a recording is a third slower than
  // later ones, since Python has to specialise its code again.
  void time_again(PlannedCall& call) { payoff_.verified(run_timed(call)); }

  // True if the next replay should go through `run`, which may then replace the program.
  bool wants_tuning() const;

  // For a replay that did not go through `run`.
  void count_replay(const PlannedCall& call, bool has_waited);

  // It can change whenever the caller's lock is released, and the earlier one stays alive.
  Replayer& replayer() const { return *replayer_; }

 private:
  double run_timed(PlannedCall& call) const;
  void adopt(PlannedCall& call, c10::function_ref<Program()> make_program);
  Replayer::Pace pace() const;
  PlanOptions options_for(Tuning tuning);
  void plan_next_tuning();
  void tune(PlannedCall& call);
  void adopt_tuned(PlannedCall& call, c10::function_ref<Program()> make_program);

  Planning planning_;
  std::optional<Pending<Program>> pending_;
  std::shared_ptr<TrialTuner> tuner_;  // of the last program that was started; null without CUDA
  std::optional<Retuning> retuning_;
  std::optional<Pending<Program>> tuned_;
  std::vector<std::unique_ptr<Replayer>> replayers_;
  std::atomic<Replayer*> replayer_ = nullptr;  // the last of those
  int64_t op_count_ = 0;
  Precision precision_ = Precision::Exact;  // of the program in use
  bool is_verified_ = false;
  Payoff payoff_;
};

}  // namespace respool
