#pragma once

#include <algorithm>
#include <memory>

#include "bindings/invocation.h"
#include "bindings/output_template.h"
#include "bindings/tracer.h"
#include "engine/head_start.h"
#include "engine/replayer.h"
#include "plan/payoff.h"
#include "plan/recent_times.h"

namespace respool {

// A plan for a region, with the guards under which it may stand in for the Python.
class Variant {
 public:
  // Plans and compiles what the tracer holds. `state` has held since before the recorded call. Throws Refusal.
  Variant(const CallKey& key, Snapshot state, PyObject* result, Tracer& tracer, const Session& session);

  bool has_signature(const Signature& signature) const { return signature_ == signature; }

  // True if the code has taken the id() or the hash() of an argument, so that the plan serves only that object.
  bool needs_same_arguments() const { return std::ranges::count(is_identified_, true) > 0; }

  // For a call with its signature: whether the other guards hold.
  bool accepts(const CallKey& key);

  // For a call with its signature: the path of some state that has changed since it was recorded.
  std::optional<std::string> changed_state();

  // True once a weight that it reads has been freed.
  bool is_obsolete() const;

  // Null, with the cause in `outcome`, if Python must take the call.
  py::object replay(const Invocation& call, const CallKey& key, Outcome& outcome);

  // For a call with its signature: checks most guards while the device already runs the plan, where there are many
  // and that is harmless. Null if the call must go through `accepts`.
  py::object replay_with_head_start(const Invocation& call, const CallKey& key);

  struct Verdict {
    py::object result;  // Python's; null if the plan diverged, and Python has not run
    std::optional<Refusal> failure;
  };
  // Makes a dry run of the plan, lets Python take the call, and trusts the plan if the two agree bit for bit.
  Verdict verify(const Invocation& call, const CallKey& key, const Session& session);

  // Lets Python take the call, for the sake of its time.
  py::object time_eager(const Invocation& call);

  bool is_trusted() const { return trusted_; }
  const Payoff& payoff() const { return payoff_; }
  int64_t op_count() const { return op_count_; }
  int traverse(visitproc visit, void* arg) const;
  py::dict describe() const;
  // Pairs of a file's name and its text.
  py::list list_plan() const;

 private:
  std::vector<int64_t> relation_to_state(const CallKey& key) const;
  void check_sources(const Recording& recording) const;
  py::object finish_replay(const Invocation& call, const CallKey& key, Frame& frame, bool has_waited);
  py::object run_timed(const Invocation& call, double& microseconds) const;
  void bump_versions(const CallKey& key) const;
  bool same_result(PyObject* ours, PyObject* theirs) const;

  Signature signature_;
  Snapshot state_;
  OutputTemplate template_;
  int64_t op_count_;
  std::unique_ptr<Replayer> replayer_;
  std::vector<bool> is_identified_;  // by object of the arguments
  std::vector<int64_t> relation_;
  std::vector<PyObject*> written_state_;  // tensors

  std::optional<HeadStart> head_start_;  // until one is wasted
  int64_t head_starts_ = 0;

  bool trusted_ = false;
  Payoff payoff_;
  RecentTimes guard_time_;       // up to the start of a replay's first op
  RecentTimes late_guard_time_;  // after a head start
};

}  // namespace respool
