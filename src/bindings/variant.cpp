#include "bindings/variant.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>

#include "bindings/model_budget.h"
#include "engine/dry_run.h"
#include "engine/modes.h"
#include "engine/notes.h"
#include "engine/paged_storage.h"
#include "engine/stopwatch.h"
#include "engine/tensors.h"

namespace respool {
namespace {

// A snapshot with fewer unwatched objects is checked in about the time that a launch takes.
constexpr size_t kObjectsWorthHeadStart = 2000;

void bump_version(PyObject* tensor) {
  c10::TensorImpl* impl = tensor_of(tensor).unsafeGetTensorImpl();
  if (!impl->is_inference()) impl->bump_version();
}

void check_paged_weights(const Recording& recording, const Residency* residency) {
  for (const Source& source : recording.sources) {
    const std::shared_ptr<PagedWeight> weight = paged_weight(source);
    if (!weight || &weight->residency() == residency) continue;
    throw Refusal{"it uses weights that are under another model's budget", "", source.first_use};
  }
  for (const View& output : recording.outputs) {
    if (paged_weight(recording.sources[output.buffer])) throw Refusal{"it returns a weight under a budget", "", {}};
  }
  for (const Op& op : recording.tape.ops) {
    for (BufferId b : op.writes()) {
      if (paged_weight(recording.sources[b])) throw Refusal{"it writes to a weight under a budget", "", op.site};
    }
  }
}

}  // namespace

Variant::Variant(const CallKey& key, Snapshot state, PyObject* result, Tracer& tracer, const Session& session)
    : signature_(key.signature()),
      state_(std::move(state)),
      template_(result, key.arguments(), state_, tracer.recorder()),
      op_count_(tracer.recorder().op_count()) {
  Recorder& recorder = tracer.recorder();
  if (const auto& objection = state_.objection()) throw Refusal(*objection);
  if (const auto& refusal = recorder.refusal()) throw Refusal(*refusal);
  check_sources(recorder.recording());
  const std::shared_ptr<Residency> residency = session.budget ? session.budget->residency() : nullptr;
  check_paged_weights(recorder.recording(), residency.get());
  try {
    const py::gil_scoped_release unlocked;
    replayer_ =
        std::make_unique<Replayer>(recorder.take(), key.inputs(), session.plan_options, session.pools, residency);
  } catch (const std::exception& error) {
    throw Refusal{"planning failed: " + summary_of(error), "", {}};
  }
  const Program& program = replayer_->program();
  if (program.has_hidden_aliases(key.inputs())) {
    throw Refusal{"it writes in place, and two of its tensors share memory through NumPy or DLPack", "", {}};
  }
  for (const py::object& value : signature_.values) state_.note_ids(value.ptr());
  for (PyObject* object : key.arguments().objects) is_identified_.push_back(tracer.has_identified(object));
  relation_ = relation_to_state(key);
  if (!residency && state_.unwatched_count() >= kObjectsWorthHeadStart) head_start_ = HeadStart::of(program);
  for (BufferId buffer : program.changed_buffers()) {
    if (buffer < std::ssize(key.inputs())) continue;
    // A storage stops being resizable when NumPy gets a view of it.
    if (state_.has_buffers() && !program.sources()[buffer].state._unsafe_get_target()->resizable()) {
      throw Refusal{"it writes to a tensor whose memory it can also read as a NumPy array", "", {}};
    }
    for (PyObject* tensor : state_.tensors_on(program.sources()[buffer].state._unsafe_get_target())) {
      written_state_.push_back(tensor);
    }
  }
}

// A tensor or a generator that no guard leads to could be exchanged unnoticed.
void Variant::check_sources(const Recording& recording) const {
  const char* advice = "Keep it on the module, or pass it as an argument.";
  for (size_t b = 0; b < recording.sources.size(); ++b) {
    const Source& source = recording.sources[b];
    if (recording.tape.buffers[b].kind != Buffer::Kind::State || state_.has_storage(source.state._unsafe_get_target()))
      continue;
    throw Refusal{"it uses a tensor from where respool cannot look, such as an lru_cache", advice, source.first_use};
  }
  for (const at::Generator& generator : recording.given_generators) {
    if (state_.has_generator(generator.unsafeGetGeneratorImpl())) continue;
    throw Refusal{"it draws from a generator that is neither an argument nor on the module", advice, {}};
  }
}

// An argument may be part of the state. The recording cannot tell by which way the code then reached it.
std::vector<int64_t> Variant::relation_to_state(const CallKey& key) const {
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
  for (const Device& device : replayer_->program().accelerators()) {
    append_device_settings(device, relation);
    relation.push_back(Replayer::caller_is_capturing(device));
  }
  return relation;
}

bool Variant::accepts(const CallKey& key) {
  return state_.holds() && relation_to_state(key) == relation_ &&
         !replayer_->program().has_hidden_aliases(key.inputs());
}

std::optional<std::string> Variant::changed_state() {
  return state_.holds() ? std::nullopt : std::optional(state_.change().path);
}

bool Variant::is_obsolete() const {
  const std::vector<Source>& sources = replayer_->program().sources();
  return std::any_of(sources.begin(), sources.end(), [](const Source& s) { return s.address && s.state.expired(); });
}

// Autograd finds out from these counters that a tensor which it saved has been overwritten.
void Variant::bump_versions(const CallKey& key) const {
  std::for_each(written_state_.begin(), written_state_.end(), bump_version);
  for (BufferId buffer : replayer_->program().changed_buffers()) {
    if (buffer >= std::ssize(key.inputs())) continue;
    for (PyObject* tensor : key.arguments().tensors) {
      if (storage_identity(tensor) == key.inputs()[buffer].storage.unsafeGetStorageImpl()) bump_version(tensor);
    }
  }
}

py::object Variant::replay(const Invocation& call, const CallKey& key, Outcome& outcome) {
  // Other threads run while the GIL is released, and may drop these from the state.
  const std::vector<py::object> returned = template_.hold_state();
  bump_versions(key);
  Frame frame = replayer_->program().frame(key.inputs());
  guard_time_.add(call.clock.microseconds());
  const bool timed = payoff_.wants_replay_time();
  {
    const py::gil_scoped_release unlocked;
    outcome = replayer_->run(frame);
    if (timed && outcome.done()) replayer_->program().wait();
  }
  return outcome.done() ? finish_replay(call, key, frame, timed) : py::object();
}

py::object Variant::finish_replay(const Invocation& call, const CallKey& key, Frame& frame, bool has_waited) {
  py::object result = template_.build(key.arguments(), frame, replayer_->program().outputs());
  payoff_.replayed(std::max(call.clock.microseconds(), has_waited ? 0 : replayer_->device_time()));
  return result;
}

py::object Variant::replay_with_head_start(const Invocation& call, const CallKey& key) {
  if (!head_start_ || !replayer_->uses_graph() || payoff_.wants_replay_time() || payoff_.wants_eager_time() ||
      !state_.may_hold() || relation_to_state(key) != relation_) {
    return {};
  }
  // Asking torch's getters may have let another thread waste it.
  if (!head_start_ || !head_start_->weights_are_in_place()) return {};
  Frame frame = replayer_->program().frame(key.inputs());
  const double launch_time = call.clock.microseconds();
  if (const py::gil_scoped_release unlocked; !replayer_->launch_whole(frame)) return {};
  const Stopwatch late;
  if (!accepts(key)) {
    head_start_.reset();
    return {};
  }
  late_guard_time_.add(late.microseconds());
  guard_time_.add(launch_time);
  ++head_starts_;
  const std::vector<py::object> returned = template_.hold_state();
  return finish_replay(call, key, frame, false);
}

py::object Variant::run_timed(const Invocation& call, double& microseconds) const {
  const auto wait = [&] {
    const py::gil_scoped_release unlocked;
    replayer_->program().wait();
  };
  wait();
  const Stopwatch watch;
  py::object result = call.run_python();
  wait();
  microseconds = watch.microseconds();
  return result;
}

py::object Variant::time_eager(const Invocation& call) {
  double time = 0;
  py::object result = run_timed(call, time);
  payoff_.ran_eager(time);
  return result;
}

bool Variant::same_result(PyObject* ours, PyObject* theirs) const {
  Flattened a;
  Flattened b;
  a.add(ours);
  b.add(theirs);
  a.finish();
  b.finish();
  const c10::NoGradGuard no_grad;
  return !a.objection && a.signature == b.signature &&
         std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(),
                    [](PyObject* x, PyObject* y) { return same_bits(tensor_of(x), tensor_of(y)); });
}

Variant::Verdict Variant::verify(const Invocation& call, const CallKey& key, const Session& session) {
  const Program& program = replayer_->program();
  const std::vector<py::object> returned = template_.hold_state();
  std::optional<DryRun> dry_run;
  Outcome outcome;
  try {
    const py::gil_scoped_release unlocked;
    TORCH_CHECK(replayer_->make_room_for_dry_run(), "the budget has no room to verify it");
    outcome = dry_run.emplace(program, key.inputs()).outcome();
  } catch (const std::exception& error) {
    outcome = {Outcome::Kind::Failed, {}, summary_of(error)};
  }
  if (outcome.kind == Outcome::Kind::Diverged) return {};
  if (!outcome.done()) {
    dry_run.reset();
    return {call.run_python(), Refusal{"its plan failed: " + outcome.error, "", outcome.site}};
  }

  double time = 0;
  Verdict verdict{run_timed(call, time), std::nullopt};
  payoff_.verified(time);
  verdict.failure = key.change(session);
  if (!verdict.failure && !state_.holds()) verdict.failure = {"it changes " + state_.change().path, "", {}};
  if (verdict.failure) return verdict;
  try {
    const py::object ours = template_.build(key.arguments(), dry_run->results(), program.outputs());
    trusted_ = same_result(ours.ptr(), verdict.result.ptr()) && dry_run->matches_real_state();
    if (!trusted_) {
      verdict.failure = {
          "a replay gave other bits than eager: an op is not deterministic, reads memory that no op wrote, or gave "
          "another NaN",
          "Try torch.use_deterministic_algorithms(True).",
          {}};
    }
  } catch (const c10::Error& error) {
    verdict.failure = {"checking its plan failed: " + summary_of(error), "", {}};
  }
  return verdict;
}

int Variant::traverse(visitproc visit, void* arg) const {
  for (const py::object& object : state_.held()) Py_VISIT(object.ptr());
  return template_.traverse(visit, arg);
}

py::list Variant::list_plan() const {
  py::list files;
  for (const ListedFile& file : replayer_->program().list([](Site site) { return respool::describe(site); })) {
    files.append(
        py::make_tuple(file.name, owned(PyUnicode_DecodeUTF8(file.text.data(), std::ssize(file.text), "replace"))));
  }
  return files;
}

py::dict Variant::describe() const {
  const Program& program = replayer_->program();
  const Plan& plan = program.plan();
  std::map<std::pair<std::vector<std::string>, std::string>, int> launches;  // by ops and name
  for (const Step& step : plan.steps) {
    if (!step.kernel) continue;
    std::vector<std::string> names;
    for (int op : step.kernel->ops) names.push_back(plan.tape.ops[op].name.substr(0, plan.tape.ops[op].name.find('.')));
    ++launches[{names, fused_name(*step.kernel, plan.tape)}];
  }
  py::list kernels;
  for (const auto& [kernel, count] : launches) {
    py::list ops;
    for (const std::string& name : kernel.first) ops.append(name);
    kernels.append(py::make_tuple(kernel.second, ops, count));
  }
  py::dict description;
  description["guard_us"] = guard_time_.median();
  description["late_guard_us"] = late_guard_time_.median();
  description["head_starts"] = head_starts_;
  description["trusted"] = trusted_;
  description["graph"] = replayer_->uses_graph();
  description["graph_problem"] = replayer_->device_time() > 0 ? replayer_->graph_problem() : "";
  description["fusion_problem"] = program.fusion_problem();
  description["ops"] = op_count_;
  description["steps"] = plan.steps.size();
  description["kernels"] = kernels;
  description["replays"] = payoff_.replays();
  description["eager_us"] = payoff_.eager_time();
  description["replay_us"] = payoff_.replay_time();
  description["scratch_bytes"] = peak_scratch(plan);
  description["state_bytes"] = state_bytes(plan.tape);
  return description;
}

}  // namespace respool
