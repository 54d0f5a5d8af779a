#include "frontend/region/guarded_script.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "engine/aten/tensors.h"
#include "engine/profile/profile.h"
#include "frontend/results/same_result.h"
#include "frontend/script/tracked_run.h"
#include "tuning/payoff.h"

namespace respool {
namespace {

constexpr int64_t kRunsBeforeRetiming = 32;
constexpr int kSlowerComparisons = 4;

bool same_stores(const ScriptRun& run) {
  const std::vector<py::object> stores = run.stores();
  for (size_t i = 0; i < stores.size(); ++i) {
    const NumberSlot& slot = run.script().variables[i].slot;
    const py::object& expected = stores[i] ? stores[i] : run.initial_variables()[i];
    if (!same_value(expected.ptr(), PyDict_GetItem(slot.dict, slot.key.ptr()))) return false;
  }
  return true;
}

}  // namespace

GuardedScript::GuardedScript(PythonCall& call, Script script, StateGuards guards, Tracer& tracer)
    : key_(call.call_key.structure().signature),
      script_(std::move(script)),
      guards_(std::move(guards)),
      devices_(accelerators_of(tracer.recorder().recording().tape)),
      device_settings_(settings_of(devices_)),
      segments_(script_, planning_for(call.session, tracer.recorder().recording().tape).in_background),
      size_plans_(call.session),
      is_checked_by_tape_(script_.has_effects || call.session.budget) {  // a budget has no room for two results
  ScriptRun run(script_, call.call_key.structure(), true);
  if (!run.run_head() || (is_checked_by_tape_ && check(call, run, tracer) != true)) {
    throw FallbackReason{"its script does not repeat the recorded call", "", {}};
  }
  variation_.emplace(call.call_key, run);
  is_verified_ = is_checked_by_tape_;
  counts_ = std::ranges::any_of(script_.variables,
                                [](const Variable& each) { return each.stored && !is_as_it_was(each.slot); });
  if (counts_ && !is_only_thread()) throw FallbackReason{"it changes " + script_.variables[0].slot.path, "", {}};
  size_plans_.count(SizePlans::key_of(call, run));
}

std::optional<bool> GuardedScript::check(PythonCall& call, ScriptRun& run, Tracer& tracer) {
  Recorder& python = tracer.recorder();
  Recorder mock(
      call.inputs, [] { return Site{}; }, &python.recording());
  const bool is_done = [&] {
    const Profile::Mark unseen{Profile::Mark::Run()};
    return run.run_body({.recorder = &mock});
  }();
  mock.stop();
  if (!is_done) return std::nullopt;
  if (!guards_.state().holds()) return std::nullopt;
  if (mock.fallback_reason() || difference(python.recording(), mock.recording()) || !same_stores(run)) return false;
  const auto same_place = [&](const at::Tensor& ours, const at::Tensor& theirs) {
    return mock.find(ours) == python.find(theirs);
  };
  if (!same_result(run.result().ptr(), call.result.ptr(), same_place)) return false;
  if (variation_) variation_->add(call.call_key.structure(), run);
  is_verified_ = true;
  return true;
}

ScriptRun::Way GuardedScript::way(const PythonCall& call) {
  // A profile is to show the model's own ops, and no trial.
  return {call.session.budget || Profile::current() ? nullptr : &segments_};
}

void GuardedScript::miss(const ScriptRun& run, Turn& turn) const {
  const size_t at = std::min(run.stopped_at(), script_.instructions.size());
  const bool is_late = at > script_.head && (at - script_.head) * 4 > script_.instructions.size() - script_.head;
  turn.kind = is_late && !run.has_raised() ? Turn::Kind::Wasted : Turn::Kind::Missed;
  if (at < script_.instructions.size() && !run.has_raised()) turn.failed_guard = &script_.instructions[at];
}

GuardedScript::Turn GuardedScript::serve(PythonCall& call, bool may_warm_up) {
  const FlatArguments& structure = call.call_key.structure();
  Turn turn;
  if (!guards_.state().holds() || !guards_.accepts(structure) || settings_of(devices_) != device_settings_) {
    return turn;
  }
  if (counts_ && !is_only_thread()) {
    turn.kind = Turn::Kind::Contended;
    return turn;
  }
  turn.run = std::make_unique<ScriptRun>(script_, structure);
  ScriptRun& run = *turn.run;
  if (!run.run_head()) {
    miss(run, turn);
    return turn;
  }
  const bool is_in_doubt =
      slower_comparisons_ >= 0 && runs_ >= kRunsBeforeRetiming && !is_checked_by_tape_ && may_warm_up;
  if (!is_verified_ || is_in_doubt || variation_->is_new(structure, run)) {
    if (call.session.phase == Session::Phase::Settled) return {};
    is_checked_by_tape_ ? void(turn.kind = Turn::Kind::NeedsTape) : compare_with_python(call, run, turn);
    return turn;
  }

  turn.kind = Turn::Kind::Replayed;
  try {
    const SizePlans::Key key = SizePlans::key_of(call, run);
    if (auto plan = size_plans_.serve(key, call, run, way(call), may_warm_up)) {
      turn.plan = std::move(*plan);
    } else {
      turn.has_recorded = may_warm_up && !call.awaits_plan && size_plans_.is_due(key);
      if (!(turn.has_recorded ? size_plans_.record(key, call, run, guards_) : run_script(call, run, way(call)))) {
        throw ScriptFailed();
      }
    }
    runs_ += !turn.plan;
  } catch (const ScriptFailed&) {
    miss(run, turn);
  }
  return turn;
}

// The script runs first, since a guard may fail. The caller gets the Python's result.
void GuardedScript::compare_with_python(PythonCall& call, ScriptRun& run, Turn& turn) {
  const SizePlans::Key key = SizePlans::key_of(call, run);
  if (!run.run_body({})) return miss(run, turn);
  const double own_time = call.clock.microseconds();
  const py::object ours = run.result();
  if (run.has_had_effects()) {  // which the recorded call did not have, so the Python cannot follow
    is_checked_by_tape_ = true;
    call.result = ours;
    run.commit(run.stores());
    turn.kind = Turn::Kind::Replayed;
    return;
  }
  const Stopwatch watch;
  call.run_eagerly();
  const double python_time = watch.microseconds();
  turn.kind = Turn::Kind::RanPython;
  // Another thread may have changed the state in between.
  if (!same_stores(run) || !guards_.state().holds()) {
    is_checked_by_tape_ = true;
    return;
  }
  if (!same_result(ours.ptr(), call.result.ptr())) {
    turn.kind = Turn::Kind::Failed;
    turn.cause = other_bits();
    return;
  }
  is_verified_ = true;
  size_plans_.count(key);
  variation_->add(call.call_key.structure(), run);

  // The first run at a size also warms up the libraries, so these times count only once the script is in use.
  if (!Payoff::is_slower(own_time, python_time)) slower_comparisons_ = -1;
  if (slower_comparisons_ < 0 || runs_ < kRunsBeforeRetiming) return;
  const Stopwatch second;
  std::optional<ScriptRun> again;
  const bool is_done =
      guards_.state().holds() && again.emplace(script_, call.call_key.structure()).run_head() && again->run_body({});
  if (is_done) again->undo();
  if (!is_done || !Payoff::is_slower(second.microseconds(), python_time)) {
    slower_comparisons_ = -1;
  } else if (++slower_comparisons_ == kSlowerComparisons) {
    turn.kind = Turn::Kind::Failed;
    turn.cause = {"replaying it was no faster than eager", "", {}, true};
  }
}

}  // namespace respool
