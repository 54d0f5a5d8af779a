#include "frontend/region/guarded_plan.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "engine/aten/modes.h"
#include "engine/aten/tensors.h"
#include "engine/profile/profile.h"
#include "frontend/budget/model_budget.h"
#include "frontend/results/same_result.h"
#include "frontend/trace/tracer.h"

namespace respool {
namespace {

// A snapshot with fewer unwatched objects is checked in about the time that a launch takes.
constexpr size_t kObjectsWorthSpeculation = 2000;

void bump_version(PyObject* tensor) {
  c10::TensorImpl* impl = tensor_of(tensor).unsafeGetTensorImpl();
  if (!impl->is_inference()) impl->bump_version();
}

// Once a run has communicated, Python cannot take the call over. An op on a GPU does not raise for its data, but any op
// can run out of memory.
void check_collectives(const Tape& tape, const Session& session) {
  const auto first = std::ranges::find_if(tape.ops, [](const Op& op) { return op.traits.collective; });
  if (first == tape.ops.end()) return;
  if (session.budget) throw FallbackReason{"it calls a collective under a budget", "", first->site};
  const auto is_on_cpu = [&](const View& view) { return tape.buffers[view.buffer].device.is_cpu(); };
  for (const Op& op : std::span(first, tape.ops.end())) {
    if (op.site.is_handled)
      throw FallbackReason{
          "it has a collective in or before a `try` or `with` block, whose handler a replay could not reach", "",
          op.site};
    const bool may_fail = op.traits.may_raise && std::ranges::any_of(op.args, is_on_cpu);
    if (op.traits.collective || !(may_fail || (op.traits.host_read && !(op.traits.foreign && op.results.empty()))))
      continue;
    throw FallbackReason{"after a collective it calls " + op.name + ", which depends on values", "", op.site};
  }
}

// Runs the Python under a recorder, which sees every collective.
class LoggedCall final : public PythonCall {
 public:
  explicit LoggedCall(PythonCall& call) : PythonCall(call.invocation, call.call_key, call.session), call_(call) {}

  void run_eagerly() override {
    const Scoped bypass(CallContext::current().bypasses_regions, true);
    Tracer tracer(inputs);
    tracer.recorder().log_collectives(log);
    call_.result = tracer.run([&] { return invocation.run_python(); }, {});
  }

  CollectiveLog log;

 private:
  PythonCall& call_;
};

}  // namespace

std::vector<int64_t> settings_of(std::span<const Device> devices) {
  constexpr size_t kUsualWords = 16;
  std::vector<int64_t> settings;
  settings.reserve(kUsualWords);
  for (const Device& device : devices) {
    append_device_settings(device, settings);
    settings.push_back(Replayer::caller_is_capturing(device));
  }
  return settings;
}

Planning planning_for(const Session& session, const Tape& tape, Extents extents) {
  const bool uses_cuda = std::ranges::any_of(accelerators_of(tape), &Device::is_cuda);
  const bool may_wait = !session.budget && session.phase == Session::Phase::Usual && !Profile::current();
  const bool in_background = may_wait && session.background.value_or(uses_cuda);
  TuningTime tuning_time = in_background ? TuningTime::WhenRepaid : TuningTime::Never;
  if (session.background == false && extents == Extents::Fixed) {
    tuning_time = TuningTime::AtOnce;
  } else if (session.background == false && !session.budget) {
    tuning_time = TuningTime::WhenRepaid;  // a script may have hundreds of sizes, and tuning each takes a second
  }
  PlanOptions options = session.plan_options;
  options.extents = extents;
  return {std::move(options), session.pools, session.budget ? session.budget->device_budget() : nullptr,
          in_background,      tuning_time,   session.precision.value_or(Precision::Exact)};
}

GuardedPlan::GuardedPlan(PythonCall& call, StateGuards guards, Recorder& recorder, Extents extents)
    : signature_(call.key()),
      guards_(std::move(guards)),
      template_(call.result.ptr(), call.arguments(), guards_.state(), recorder) {
  const Snapshot& state = guards_.state();
  if (!state.fallback_reason() && recorder.fallback_reason()) throw FallbackReason(*recorder.fallback_reason());
  const Recording& recording = recorder.recording();
  guards_.check_covers(recording, call.session);
  check_collectives(recording.tape, call.session);
  devices_ = accelerators_of(recording.tape);
  placement_ = placement_of(call.call_key);
  for (const BufferId buffer : written_older_buffers(recording.tape)) {
    if (recording.tape.buffers[buffer].kind != Buffer::Kind::State) continue;
    for (PyObject* tensor : state.tensors_on(recording.sources[buffer].state._unsafe_get_target())) {
      written_state_.push_back(tensor);
    }
  }
  is_of_script_ = extents == Extents::Variable;
  guard_stats_.unwatched_objects = state.unwatched_count();
  may_speculate_ = !is_of_script_ && !call.session.budget && state.unwatched_count() >= kObjectsWorthSpeculation;
  Planning planning = planning_for(call.session, recording.tape, extents);
  compile(call, recorder.take(), recorder.op_count(), std::move(planning));
}

// Which inputs lie on storages of the state, and the settings of the devices.
std::vector<int64_t> GuardedPlan::placement_of(const CallKey& key) const {
  std::vector<int64_t> placement = settings_of(devices_);
  placement.reserve(placement_.size());
  for (const Input& input : key.inputs()) {
    const bool is_state = guards_.state().has_storage(input.storage.unsafeGetStorageImpl());
    placement.push_back(is_state ? reinterpret_cast<int64_t>(input.address()) : 0);
  }
  return placement;
}

bool GuardedPlan::accepts_arguments(const CallKey& key) const {
  return guards_.accepts(key.arguments()) && placement_of(key) == placement_ &&
         !(is_compiled() && program().has_hidden_aliases(key.inputs()));
}

std::optional<std::string> GuardedPlan::changed_state() {
  return guards_.state().holds() ? std::nullopt : std::optional(guards_.state().change().path);
}

// Autograd finds out from these counters that a tensor which it saved has been overwritten.
void GuardedPlan::bump_versions(const CallKey& key) const {
  std::for_each(written_state_.begin(), written_state_.end(), bump_version);
  for (BufferId buffer : program().changed_buffers()) {
    if (buffer >= std::ssize(key.inputs())) continue;
    for (PyObject* tensor : key.arguments().tensors) {
      if (storage_identity(tensor) == key.inputs()[buffer].storage.unsafeGetStorageImpl()) bump_version(tensor);
    }
  }
}

py::object GuardedPlan::build_result(const PythonCall& call, Frame& frame) const {
  return template_.build(call.arguments(), frame, program().outputs());
}

Outcome GuardedPlan::replay(PythonCall& call) {
  // Other threads run while the GIL is released, and may drop these from the state.
  const std::vector<py::object> returned = template_.hold_state();
  bump_versions(call.call_key);
  guard_stats_.time.add(call.clock.microseconds());
  return run(call, [&](Frame& frame) { call.result = build_result(call, frame); });
}

bool GuardedPlan::replay_speculatively(PythonCall& call) {
  if (!speculative_launch_ || !replayer().uses_graph() || payoff().wants_replay_time() || payoff().wants_eager_time() ||
      wants_tuning() || !guards_.state().may_hold() || !accepts_arguments(call.call_key)) {
    return false;
  }
  // Asking torch's getters may have let another thread waste the speculative launch.
  if (!speculative_launch_ || !speculative_launch_->weights_are_in_place()) return false;
  Frame frame = program().frame(call.inputs);
  const double launch_time = call.clock.microseconds();
  if (const py::gil_scoped_release unlocked; !replayer().launch_whole(frame)) return false;
  const Stopwatch late;
  if (!accepts(call)) {
    speculative_launch_.reset();
    return false;
  }
  guard_stats_.late_time.add(late.microseconds());
  guard_stats_.time.add(launch_time);
  ++guard_stats_.speculative_launches;
  const std::vector<py::object> returned = template_.hold_state();
  call.result = build_result(call, frame);
  count_replay(call, false);
  return true;
}

Verdict GuardedPlan::verify(PythonCall& call) {
  const std::vector<py::object> returned = template_.hold_state();
  if (may_speculate_) speculative_launch_ = SpeculativeLaunch::of(program());
  const auto compare = [&](Frame& frame) {
    if (const auto change = call.call_key.change(call.session)) throw FallbackReason(*change);
    if (const auto path = changed_state()) throw FallbackReason{"it changes " + *path, "", {}};
    return same_result(build_result(call, frame).ptr(), call.result.ptr());
  };
  LoggedCall logged(call);
  Verdict verdict = program().has_collectives() ? CachedPlan::verify(logged, compare, &logged.log)
                                                : CachedPlan::verify(call, compare);
  // Nothing but time can tell that it ran twice. For a long call the difference is small, and the cost is not.
  constexpr double kShortCall = 20e3;  // microseconds
  if (verdict.has_passed() && !is_of_script_ && !has_effects() && payoff().eager_time() < kShortCall &&
      !call.session.budget && !Profile::current()) {
    const py::object result = call.result;
    time_again(call);
    call.result = result;
  }
  return verdict;
}

}  // namespace respool
