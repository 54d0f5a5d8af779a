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

// Whether the Python, which has just run, has returned and edited what the script would have.
bool same_outcome(const PythonCall& call, const Script& script, const py::object& ours,
                  const SameTensors& same_tensors) {
  const CallKey& key = call.call_key;
  const std::optional<std::vector<Edit>> edits = key.edits(call.session);
  const auto is_scripted = [&](const Edit& edit) { return std::ranges::count(script.edits, edit) > 0; };
  return edits && std::ranges::all_of(*edits, is_scripted) &&
         same_result(ours.ptr(), key.before().outcome(call.result.ptr(), script.edits).ptr(), same_tensors,
                     &key.structure());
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
      stretch_plans_(stretches_between_reads(script_)),
      is_checked_by_tape_(script_.has_effects || call.session.budget) {  // a budget has no room for two results
  ScriptRun run(script_, call.call_key.structure(), true);
  if (!run.run_head() || (is_checked_by_tape_ && check(call, run, tracer) != true)) {
    throw FallbackReason{"its script does not repeat the recorded call", "", {}};
  }
  variation_.emplace(call.call_key, run);
  is_verified_ = is_checked_by_tape_;
  reads_what_it_changes_ =
      std::ranges::any_of(script_.edits, [](const Edit& edit) { return edit.part != Edit::Part::Appended; }) ||
      std::ranges::any_of(script_.variables,
                          [](const Variable& each) { return each.stored && !is_as_it_was(each.slot); });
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
  const auto same_places = [&](std::span<const at::Tensor> ours, std::span<const at::Tensor> theirs) {
    return std::ranges::equal(ours, theirs,
                              [&](const at::Tensor& a, const at::Tensor& b) { return mock.find(a) == python.find(b); });
  };
  if (!same_outcome(call, script_, run.outcome(), same_places)) return false;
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

GuardedScript::Turn GuardedScript::serve(PythonCall& call, bool may_warm_up, ScriptRun* stopped) {
  const FlatArguments& structure = call.call_key.structure();
  Turn turn;
  if (!guards_.state().holds() || !guards_.accepts(structure) || settings_of(devices_) != device_settings_) {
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

  try {
    run_body(call, run, may_warm_up, stopped, turn);
  } catch (const ScriptFailed&) {
    miss(run, turn);
  }
  if (turn.kind == Turn::Kind::Replayed) commit(call, run, turn);
  return turn;
}

// A plan of the whole body starts from the beginning, so it comes first only where little work would be lost.
void GuardedScript::run_body(PythonCall& call, ScriptRun& run, bool may_warm_up, ScriptRun* stopped, Turn& turn) {
  using enum ScriptRun::Continuation;
  const bool is_uncertain = is_branching_ || script_.reads_floats || size_plans_.has_diverged();
  const bool in_stretches = is_uncertain && !stretch_plans_.empty() && way(call).segments;
  const bool is_continuable = stopped && (in_stretches || stopped->has_got_far());
  const ScriptRun::Continuation continuation = is_continuable ? run.continue_from(*stopped) : Unrelated;
  if (continuation == Hopeless) return;
  continued_runs_ += continuation == Taken;
  const SizePlans::Key key = SizePlans::key_of(call, run);
  std::optional<SizePlans::Result> result;
  if (!in_stretches && continuation != Taken) {
    const SizePlans::Leave leave{
        may_warm_up, reads_what_it_changes_ ? SizePlans::Effects::IfUndisturbed : SizePlans::Effects::Allowed,
        steady_plans_ ? SizePlans::kSightingsThatRepayOverStretches : SizePlans::kSightingsThatRepay};
    result = size_plans_.run(key, call, run, way(call), guards_, leave);
  }
  const bool may_look = !result && continuation != Taken && may_warm_up && way(call).segments &&
                        !(in_stretches && stretch_plans_.cover_most_ops());
  if (may_look && look_for_steady_stretches(call, run, key)) result.emplace();
  if (!result && steady_plans_ && way(call).segments && continuation != Taken) {
    result = steady_plans_->run(call, run, way(call), guards_, may_warm_up);
    steady_runs_ += std::exchange(result->plan, nullptr) != nullptr;
  } else if (!result && in_stretches) {
    result = stretch_plans_.run(call, run, way(call), guards_, may_warm_up);
  }
  if (result) {
    turn.plan = std::move(result->plan);
    turn.has_recorded = result->has_recorded;
  } else {
    run_script(call, run, way(call));
  }
  runs_ += !turn.plan;
  turn.kind = Turn::Kind::Replayed;
}

// True if it has run the body to that end.
bool GuardedScript::look_for_steady_stretches(PythonCall& call, ScriptRun& run, const SizePlans::Key& key) {
  if (!steady_stretches_.wants_layouts(WordsHash()(key))) return false;
  SteadyStretches::Layouts layouts(script_.registers);
  run_script(call, run, {.layouts = &layouts});
  std::vector<Stretch> found = steady_stretches_.add(script_, std::move(layouts));
  if (!found.empty() && !steady_plans_) steady_plans_.emplace(std::move(found));
  return true;
}

bool GuardedScript::has_late_branch() const {
  const auto body = std::span(script_.instructions).subspan(script_.head);
  return std::ranges::any_of(body.subspan(body.size() / ScriptRun::kShareWorthKeeping), &Instruction::is_branch);
}

std::vector<std::shared_ptr<GuardedPlan>> GuardedScript::plans() const {
  std::vector<std::shared_ptr<GuardedPlan>> all = size_plans_.plans();
  std::ranges::copy(stretch_plans_.plans(), std::back_inserter(all));
  if (steady_plans_) std::ranges::copy(steady_plans_->plans(), std::back_inserter(all));
  return all;
}

// No Python runs between the check and the edits, and so no other thread.
void GuardedScript::commit(PythonCall& call, ScriptRun& run, Turn& turn) const {
  const CallKey& key = call.call_key;
  const py::object outcome = run.outcome();
  const bool can_undo = !turn.plan || !turn.plan->has_effects();
  if (const CollectorPause pause;
      !reads_what_it_changes_ || !can_undo || (key.is_current() && !run.has_variable_moved())) {
    run.commit(outcome);
    if (reads_what_it_changes_ && key.objects().carried) key.carried().write(key.objects().carried);
    call.result = borrowed(items_of(outcome.ptr())[0]);
    return;
  }
  run.undo();
  turn.kind = Turn::Kind::RanPython;
  call.run_eagerly();
}

// The script runs first, since a guard may fail. The caller gets the Python's result.
void GuardedScript::compare_with_python(PythonCall& call, ScriptRun& run, Turn& turn) {
  const SizePlans::Key key = SizePlans::key_of(call, run);
  if (!run.run_body({})) return miss(run, turn);
  const double own_time = call.clock.microseconds();
  if (run.has_had_effects()) {  // which the recorded call did not have, so the Python cannot follow
    is_checked_by_tape_ = true;
    turn.kind = Turn::Kind::Replayed;
    return commit(call, run, turn);
  }
  const py::object ours = run.outcome();
  call.call_key.remember();
  const Stopwatch watch;
  call.run_eagerly();
  const double python_time = watch.microseconds();
  turn.kind = Turn::Kind::RanPython;
  // Another thread may have changed the state in between.
  if (!same_stores(run) || !guards_.state().holds()) {
    is_checked_by_tape_ = true;
    return;
  }
  if (!same_outcome(call, script_, ours, all_same_bits)) {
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
