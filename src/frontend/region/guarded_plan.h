#pragma once

#include <algorithm>

#include "engine/replay/plan_cache.h"
#include "engine/replay/speculative_launch.h"
#include "frontend/region/python_call.h"
#include "frontend/region/state_guards.h"
#include "frontend/results/output_template.h"
#include "frontend/trace/tracer.h"
#include "tuning/recent_times.h"

namespace respool {

// Which device is current, the libraries' settings, and whether the caller is capturing a graph.
std::vector<int64_t> settings_of(std::span<const Device> devices);

Planning planning_for(const Session& session, const Tape& tape, Extents extents = Extents::Fixed);

// A plan for a region, with the guards under which it may stand in for the Python.
class GuardedPlan final : public CachedPlan {
 public:
  using Key = Signature;
  using Call = PythonCall;

  // Plans and compiles what the recorder holds. The guards' state has held since before the recorded call. Throws
  // FallbackReason.
  GuardedPlan(PythonCall& call, StateGuards guards, Recorder& recorder, Extents extents);

  // What PlanCache asks for.
  const Signature& key() const { return signature_; }
  bool accepts(const PythonCall& call) { return accepts(call.call_key); }
  Outcome replay(PythonCall& call);
  Verdict verify(PythonCall& call);
  // Launches the plan's graph speculatively and checks most guards while it runs, if there are many guards and the
  // launch is harmless. False if the call must go through `accepts`.
  bool replay_speculatively(PythonCall& call);

  // For a call with the plan's signature: whether the other guards hold.
  bool accepts(const CallKey& key) { return guards_.state().holds() && accepts_arguments(key); }
  // Likewise, once the state is known to hold.
  bool accepts_arguments(const CallKey& key) const;

  // For a call with the plan's signature: the path of some state that has changed since it was recorded.
  std::optional<std::string> changed_state();

  // True if the code has taken the id() or the hash() of an argument, so that the plan serves only that object.
  bool needs_same_arguments() const { return std::ranges::count(guards_.identified(), true) > 0; }

  // Of a compiled plan: whether it writes to an argument or to state, draws numbers or communicates.
  bool has_effects() const { return program().has_effects(); }

  // Then the time that it has to beat is the script's.
  bool is_of_script() const { return is_of_script_; }

  Snapshot& state() const { return guards_.state(); }
  // For the garbage collector. It leaves out the state, which scripts and plans may share.
  int traverse(visitproc visit, void* arg) const { return template_.traverse(visit, arg); }

  struct GuardStats {
    RecentTimes time;       // up to the start of a replay's first op
    RecentTimes late_time;  // after a speculative launch
    int64_t speculative_launches = 0;
    size_t unwatched_objects = 0;  // that each check visits
  };
  const GuardStats& guard_stats() const { return guard_stats_; }

 private:
  std::vector<int64_t> placement_of(const CallKey& key) const;
  void bump_versions(const CallKey& key) const;
  py::object build_result(const PythonCall& call, Frame& frame) const;

  Signature signature_;
  StateGuards guards_;
  OutputTemplate template_;
  std::vector<Device> devices_;
  std::vector<int64_t> placement_;
  bool is_of_script_ = false;
  bool may_speculate_ = false;
  std::vector<PyObject*> written_state_;                 // tensors
  std::optional<SpeculativeLaunch> speculative_launch_;  // until one is wasted
  GuardStats guard_stats_;
};

// A first recording comes with the code that it ran.
using RegionPlans = PlanCache<GuardedPlan, ExecutedCode>;

}  // namespace respool
