#pragma once

#include "frontend/region/stretch_plans.h"
#include "frontend/region/variation.h"
#include "frontend/script/segment_programs.h"

namespace respool {

// A script for a region, with the guards under which it may stand in for the Python, and the plans of its sizes.
//
// It is compared with the Python before its first use, and again whenever a size or a number first has another value:
// by the bits of the results where the script has no effects, and otherwise by a mock run against the Python's tape.
class GuardedScript {
 public:
  // For the call that `tracer` has recorded. Throws FallbackReason.
  GuardedScript(PythonCall& call, Script script, StateGuards guards, Tracer& tracer);

  struct Turn {
    enum class Kind : uint8_t {
      Missed,     // nothing has happened
      Wasted,     // likewise, but much of the script had run
      NeedsTape,  // the Python has to be recorded, and `check` called with `run`
      Replayed,
      RanPython,  // to compare the script with it, or since another thread has edited what the script read
      Failed,     // the Python has run, and the script is to be dropped
    };
    Kind kind = Kind::Missed;
    std::unique_ptr<ScriptRun> run;
    const Instruction* failed_guard = nullptr;
    std::shared_ptr<GuardedPlan> plan;  // that has replayed, if any
    FallbackReason cause;               // of a failure
    bool has_recorded = false;
  };

  const Signature& key() const { return key_; }
  // For a call with the script's structure. `may_warm_up` allows it to record and verify plans. `stopped` may be
  // null, or else is another script's run of the call that can be continued.
  Turn serve(PythonCall& call, bool may_warm_up, ScriptRun* stopped);

  // Whether a run whose head is done gives the call that `tracer` has since recorded. Nothing if a guard fails.
  std::optional<bool> check(PythonCall& call, ScriptRun& run, Tracer& tracer);

  const Script& script() const { return script_; }
  const StateGuards& guards() const { return guards_; }
  const Variation& variation() const { return *variation_; }
  std::vector<std::shared_ptr<GuardedPlan>> plans() const;
  // True if it has a branch before which the work is worth keeping.
  bool has_late_branch() const;
  // Once calls are known to take other branches: its stretches get the plans, and not its whole body.
  void expect_other_branches() { is_branching_ = true; }
  bool is_branching() const { return is_branching_; }
  int64_t runs() const { return runs_; }
  int64_t continued_runs() const { return continued_runs_; }
  int64_t steady_runs() const { return steady_runs_; }  // in which a steady stretch has replayed
  int64_t fused_runs() const { return segments_.fused_runs(); }
  const FailedTrials& failed_trials() const { return segments_.failed_trials(); }  // but for those of its plans

 private:
  void compare_with_python(PythonCall& call, ScriptRun& run, Turn& turn);
  void run_body(PythonCall& call, ScriptRun& run, bool may_warm_up, ScriptRun* stopped, Turn& turn);
  bool look_for_steady_stretches(PythonCall& call, ScriptRun& run, const SizePlans::Key& key);
  void commit(PythonCall& call, ScriptRun& run, Turn& turn) const;
  void miss(const ScriptRun& run, Turn& turn) const;
  ScriptRun::Way way(const PythonCall& call);

  Signature key_;
  Script script_;
  StateGuards guards_;
  std::vector<Device> devices_;
  std::vector<int64_t> device_settings_;
  std::optional<Variation> variation_;
  SegmentPrograms segments_;
  SizePlans size_plans_;
  StretchPlans stretch_plans_;  // between reads
  SteadyStretches steady_stretches_;
  std::optional<StretchPlans> steady_plans_;
  bool is_branching_ = false;
  bool is_checked_by_tape_;
  bool is_verified_ = false;
  // Python's `self.count += 1` takes no time, and a script's takes the whole call, in which another thread could count
  // too. So before such a script commits, it checks that what it read is still there.
  bool reads_what_it_changes_ = false;
  int64_t runs_ = 0;
  int64_t continued_runs_ = 0;
  int64_t steady_runs_ = 0;
  int slower_comparisons_ = 0;  // in a row, in which it was no faster than the Python; -1 once it has been faster
};

}  // namespace respool
