#pragma once

#include "frontend/region/guarded_script.h"

namespace respool {

// Why neither plans nor scripts serve a call that branches on a tensor here.
FallbackReason changing_value(Site site);

// A script that stores to the model is written with stand-ins there, which another thread could see.
inline constexpr const char* kWarmUpAlone =
    "Warm it up before other threads start: it then goes on replaying among them.";

// A region's scripts, and what it has learnt towards the next: the code that each structure of call runs, and the
// numbers of the state that vary.
class ScriptCache {
 public:
  // A script that the call's recording is to be compared with.
  struct Unchecked {
    std::shared_ptr<GuardedScript> script;
    std::unique_ptr<ScriptRun> run;
  };

  // Gives the call its result through a script. False if none takes it.
  bool serve(PythonCall& call, RegionPlans& plans, bool may_warm_up, std::vector<Unchecked>& unchecked);
  // True if one of them gives the recorded call.
  bool check(PythonCall& call, RegionPlans& plans, Tracer& tracer, std::vector<Unchecked>& unchecked);

  // Before a recording: the code that calls of its structure have run, or with `of_any` those of any, unless scripts
  // keep failing.
  ExecutedCode expected_code(const PythonCall& call, bool of_any) const;
  void note_code(const PythonCall& call, const ExecutedCode& code);
  // Before a recording: visits each state by which a plan or a script has missed the call, and notes its numbers that
  // vary.
  void look_at_misses(const PythonCall& call, const RegionPlans& plans, c10::function_ref<void(Snapshot&)> visit);
  // The slots that are known to vary and that the snapshot has, with their values now.
  std::vector<NumberSlot> varying_numbers(Snapshot& state) const;

  // Writes a script for the recorded call. False if there is none to be had.
  bool add(PythonCall& call, Tracer& tracer, const std::shared_ptr<Snapshot>& state, std::vector<NumberSlot> variables,
           std::span<const Edit> edits);
  // No call will have their structures again.
  void drop_all() { const auto dropped = std::exchange(scripts_, {}); }
  // True if calls of its structure take other branches late in their work.
  bool is_branching(const PythonCall& call) const;
  // True if the recorded calls of its structure have had other numbers among their arguments.
  bool has_varying_arguments(const PythonCall& call) const;
  bool is_worth_trying() const { return failures_ < kMaxFailures; }
  // After a cooldown there is one more try.
  void forgive() { failures_ = std::min(failures_, kMaxFailures - 1); }

  // Why calls with new sizes or numbers find no script, if that is known.
  const std::optional<FallbackReason>& obstacle() const { return obstacle_; }
  // The most recently used first.
  const std::vector<std::shared_ptr<GuardedScript>>& scripts() const { return scripts_; }
  // Whether a script took the last call that came here, and the plan that it did so with, if any.
  bool took_last_call() const { return took_last_call_; }
  std::shared_ptr<GuardedPlan> last_plan() const { return last_plan_.lock(); }
  void begin_call() { took_last_call_ = false; }

 private:
  static constexpr size_t kMaxScripts = 16;
  static constexpr int kMaxFailures = 3;

  struct KnownCode {
    Signature structure;
    ExecutedCode code;
    std::vector<int64_t> first_numbers;  // among the arguments
    bool numbers_vary = false;
  };

  void note_late_branch(const PythonCall& call, RegionPlans& plans);
  void drop(const std::shared_ptr<GuardedScript>& script, PythonCall& call, RegionPlans& plans, FallbackReason cause);

  std::vector<std::shared_ptr<GuardedScript>> scripts_;
  std::vector<KnownCode> known_code_;  // the oldest first
  std::vector<NumberSlot> varying_;
  int failures_ = 0;  // to write a script, in a row
  int64_t wasted_runs_ = 0;
  int64_t late_branches_ = 0;
  std::optional<FallbackReason> obstacle_;
  bool took_last_call_ = false;
  std::weak_ptr<GuardedPlan> last_plan_;
};

}  // namespace respool
