#include "frontend/region/guarded_plan.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/stopwatch.h"
#include "engine/aten/modes.h"
#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"
#include "frontend/budget/model_budget.h"

namespace respool {
namespace {

// A snapshot with fewer unwatched objects is checked in about the time that a launch takes.
constexpr size_t kObjectsWorthSpeculation = 2000;

void bump_version(PyObject* tensor) {
  c10::TensorImpl* impl = tensor_of(tensor).unsafeGetTensorImpl();
  if (!impl->is_inference()) impl->bump_version();
}

void check_paged_weights(const Recording& recording, const DeviceBudget* device_budget) {
  for (const ExternalBuffer& source : recording.sources) {
    const std::shared_ptr<PagedWeight> weight = paged_weight(source);
    if (!weight || &weight->device_budget() == device_budget) continue;
    throw FallbackReason{"it uses weights that are under another model's budget", "", source.first_use};
  }
  for (const View& output : recording.outputs) {
    if (paged_weight(recording.sources[output.buffer]))
      throw FallbackReason{"it returns a weight under a budget", "", {}};
  }
  for (const Op& op : recording.tape.ops) {
    for (BufferId b : op.writes()) {
      if (paged_weight(recording.sources[b])) throw FallbackReason{"it writes to a weight under a budget", "", op.site};
    }
  }
}

bool same_result(PyObject* ours, PyObject* theirs) {
  FlatArguments a;
  FlatArguments b;
  a.add(ours);
  b.add(theirs);
  a.finish();
  b.finish();
  const c10::NoGradGuard no_grad;
  return !a.fallback_reason && a.signature == b.signature &&
         std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(),
                    [](PyObject* x, PyObject* y) { return same_bits(tensor_of(x), tensor_of(y)); });
}

}  // namespace

GuardedPlan::GuardedPlan(PythonCall& call, Snapshot state, Tracer& tracer)
    : signature_(call.key()),
      state_(std::move(state)),
      template_(call.result.ptr(), call.arguments(), state_, tracer.recorder()) {
  const CallKey& key = call.call_key;
  const Session& session = call.session;
  Recorder& recorder = tracer.recorder();
  if (const auto& fallback_reason = state_.fallback_reason()) throw FallbackReason(*fallback_reason);
  if (const auto& fallback_reason = recorder.fallback_reason()) throw FallbackReason(*fallback_reason);
  check_sources(recorder.recording());
  const std::shared_ptr<DeviceBudget> device_budget = session.budget ? session.budget->device_budget() : nullptr;
  check_paged_weights(recorder.recording(), device_budget.get());
  compile(call, recorder.take(), recorder.op_count(), session.plan_options, session.pools, device_budget);
  const Program& program = this->program();
  for (const py::object& value : signature_.values) state_.note_ids(value.ptr());
  for (PyObject* object : key.arguments().objects) is_identified_.push_back(tracer.has_identified(object));
  relation_ = relation_to_state(key);
  if (!device_budget && state_.unwatched_count() >= kObjectsWorthSpeculation)
    speculative_launch_ = SpeculativeLaunch::of(program);
  for (BufferId buffer : program.changed_buffers()) {
    if (buffer < std::ssize(key.inputs())) continue;
    // A storage stops being resizable when NumPy gets a view of it.
    if (state_.has_buffers() && !program.sources()[buffer].state._unsafe_get_target()->resizable()) {
      throw FallbackReason{"it writes to a tensor whose memory it can also read as a NumPy array", "", {}};
    }
    for (PyObject* tensor : state_.tensors_on(program.sources()[buffer].state._unsafe_get_target())) {
      written_state_.push_back(tensor);
    }
  }
}

// A tensor or a generator that no guard leads to could be exchanged unnoticed.
void GuardedPlan::check_sources(const Recording& recording) const {
  const char* advice = "Keep it on the module, or pass it as an argument.";
  for (size_t b = 0; b < recording.sources.size(); ++b) {
    const ExternalBuffer& source = recording.sources[b];
    if (recording.tape.buffers[b].kind != Buffer::Kind::State || state_.has_storage(source.state._unsafe_get_target()))
      continue;
    throw FallbackReason{"it uses a tensor from where respool cannot look, such as an lru_cache", advice,
                         source.first_use};
  }
  for (const at::Generator& generator : recording.given_generators) {
    if (state_.has_generator(generator.unsafeGetGeneratorImpl())) continue;
    throw FallbackReason{"it draws from a generator that is neither an argument nor on the module", advice, {}};
  }
}

// An argument may be part of the state. The recording cannot tell by which way the code then reached it.
std::vector<int64_t> GuardedPlan::relation_to_state(const CallKey& key) const {
  std::vector<int64_t> relation;
  relation.reserve(relation_.size());
  const std::vector<PyObject*>& objects = key.arguments().objects;
  for (size_t i = 0; i < objects.size(); ++i) {
    const bool by_id = is_identified_[i] || state_.knows_id_of(objects[i]);
    relation.push_back(by_id ? reinterpret_cast<int64_t>(objects[i]) : state_.index_of(objects[i]));
  }
  for (const Input& input : key.inputs()) {
    relation.push_back(
        state_.has_storage(input.storage.unsafeGetStorageImpl()) ? reinterpret_cast<int64_t>(input.address()) : 0);
  }
  for (PyObject* tensor : key.arguments().tensors) append_extras(tensor, state_.extras(), relation);
  for (const Device& device : program().accelerators()) {
    append_device_settings(device, relation);
    relation.push_back(Replayer::caller_is_capturing(device));
  }
  return relation;
}

bool GuardedPlan::accepts(const CallKey& key) {
  return state_.holds() && relation_to_state(key) == relation_ && !program().has_hidden_aliases(key.inputs());
}

std::optional<std::string> GuardedPlan::changed_state() {
  return state_.holds() ? std::nullopt : std::optional(state_.change().path);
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
      !state_.may_hold() || relation_to_state(call.call_key) != relation_) {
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
  return CachedPlan::verify(call, [&](Frame& frame) {
    if (const auto change = call.call_key.change(call.session)) throw FallbackReason(*change);
    if (!state_.holds()) throw FallbackReason{"it changes " + state_.change().path, "", {}};
    return same_result(build_result(call, frame).ptr(), call.result.ptr());
  });
}

int GuardedPlan::traverse(visitproc visit, void* arg) const {
  for (const py::object& object : state_.held()) Py_VISIT(object.ptr());
  return template_.traverse(visit, arg);
}

}  // namespace respool
