#pragma once

#include <memory>

#include "frontend/region/call_changes.h"
#include "frontend/region/detached_entries.h"
#include "frontend/region/retry_filter.h"
#include "frontend/region/script_cache.h"
#include "tuning/parts_trial.h"

namespace respool {

// A module or a function that can replay on its own. It decides what becomes of each call: a plan or a script serves
// it, it is recorded, or it runs eager. While a region warms up, the regions inside it are bypassed. During its
// cooldown they take over.
class Region {
 public:
  Region(std::shared_ptr<Session> session, bool is_root) : session_(std::move(session)), is_root_(is_root) {}

  py::object call(const Invocation& call);

  // Whether a verified plan would take the call. It runs nothing, which lets a benchmark time the guards alone.
  bool would_replay(const Invocation& call);

  // True while this thread is inside the call of any region.
  static bool is_in_call() { return CallContext::current().depth > 0; }

  // Lists, for the garbage collector, the references that could lead back to the model.
  int traverse(visitproc visit, void* arg) const;

  const std::shared_ptr<Session>& session() const { return session_; }
  const RegionPlans& plans() const { return plans_; }
  const ScriptCache& scripts() const { return scripts_; }
  // The plans that are compiled, those of the scripts too. The one that took the last call comes first.
  std::vector<std::shared_ptr<GuardedPlan>> compiled_plans() const;
  const std::vector<py::object>& detached_entries() const { return detached_.entries(); }
  // Where the model's own code starts.
  Site first_line() const { return first_line_; }
  bool replayed_last_call() const { return plans_.stats.last_replayed; }
  bool audited_last_call() const { return last_audited_; }
  // True if the submodules run plain, since the model was slower with their replays.
  bool are_parts_slower() const { return parts_trial_.are_slower(); }
  bool is_root() const { return is_root_; }

 private:
  class Call;

  py::object dispatch(const Invocation& invocation);
  std::optional<py::object> serve(const Invocation& invocation, bool in_cooldown);
  bool warm_up(Call& call);
  void record(Call& call);
  struct Recorded;
  void add_recording(Call& call, Recorded& recorded);
  void look_for_effects(Recorded& recorded) const;
  bool learn_of_generators(const Call& call, const Recording& recording);
  bool learn_from_misses(Call& call);
  bool learn_from_effects(Call& call, Recorded& recorded);
  void count_miss(Call& call, FallbackReason cause);
  void add_edits(Call& call, Recorded& recorded);
  bool add_script(Call& call, Recorded& recorded);
  FallbackReason cause_of_miss(const Signature& signature, std::optional<Site> value_read_at) const;
  py::object run_with_parts(const Invocation& call);
  void detach_from(PyObject* module);
  void report(const Invocation& call, FallbackReason cause);

  std::shared_ptr<Session> session_;
  bool is_root_;
  RegionPlans plans_;
  ScriptCache scripts_;
  RetryFilter retries_;
  CallChanges changes_;
  PartsTrial parts_trial_;                   // of a root
  DetachedEntries detached_;                 // of a root's submodules
  std::optional<Pending<void>> head_start_;  // of a root: the trials of its first recording
  Site first_line_;
  CarriedState carried_;
  std::optional<FallbackReason> unproven_effect_;             // for which state is carried, until a script has replayed
  enum class Generators : uint8_t { Unknown, Unused, Used };  // among the arguments
  Generators generators_ = Generators::Unknown;
  int64_t misses_with_state_ = 0;
  bool has_edited_ = false;  // some recorded call
  bool has_changed_state_ = false;
  bool last_audited_ = false;
};

}  // namespace respool
