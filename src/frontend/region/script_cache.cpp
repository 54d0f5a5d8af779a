#include "frontend/region/script_cache.h"

#include <algorithm>

#include "base/add_once.h"
#include "frontend/budget/model_budget.h"
#include "frontend/region/call_changes.h"
#include "frontend/script/interception.h"
#include "frontend/script/tracked_run.h"

namespace respool {
namespace {

// What Python does with a value that was read from a tensor is a branch, even if it pins that.
FallbackReason cause_of_failure(const Instruction& guard) {
  if (guard.kind != Instruction::Kind::Pin || guard.is_branch) return changing_value(guard.site);
  return {"a size or a number that keeps changing is used in a way that fixes it, as by range() or a dict",
          Advice("Compute with it in torch's ops or in plain arithmetic.", kKeepToFewSizes), guard.site};
}

constexpr size_t kMaxVarying = 1 << 14;
// A run that fails late costs about as much as this many runs save.
constexpr int64_t kRunsPerWasted = 4;
constexpr int64_t kMaxWasted = 4 * kRunsPerWasted;

bool is_truth(PyObject* object) {
  return PyBool_Check(object) || std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy.bool");
}

// What the call does to a tensor through such an array is on no tape.
void check_no_shared_arrays(const Snapshot& state, const Recording& recording, std::span<const Input> inputs) {
  if (!state.has_buffers()) return;
  std::vector<std::span<const char>> tensors;
  for (size_t b = 0; b < recording.tape.buffers.size(); ++b) {
    const Buffer& buffer = recording.tape.buffers[b];
    if (buffer.is_external() && buffer.device.is_cpu())
      tensors.emplace_back(b < inputs.size() ? inputs[b].address() : recording.sources[b].address, buffer.bytes);
  }
  state.for_each_part([&](PyObject* object, ObjectKind kind, StatePart part, const NameFilter&) {
    Py_buffer view;
    if (kind != ObjectKind::Bytes || part != StatePart::Contents) return;
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDED) != 0) return clear_error();  // it is read-only
    const auto* first = static_cast<const char*>(view.buf);
    const auto overlaps = [&](std::span<const char> bytes) {
      return first + view.len > bytes.data() && first < bytes.data() + bytes.size();
    };
    const bool is_shared = std::ranges::any_of(tensors, overlaps);
    PyBuffer_Release(&view);
    if (is_shared) throw FallbackReason{"it can write to a tensor's memory through a NumPy array", "", {}};
  });
}

// The call's result stays while it runs again.
bool has_room_for_mock_run(const PythonCall& call) {
  if (!call.session.budget) return true;
  FlatArguments result;
  result.add(call.result.ptr());
  result.finish();
  int64_t bytes = 0;
  for (const Input& input : result.inputs) bytes += static_cast<int64_t>(input.storage.nbytes());
  const py::gil_scoped_release unlocked;
  return call.session.budget->device_budget()->budget().make_room(0, bytes + bytes / 8);
}

}  // namespace

FallbackReason changing_value(Site site) {
  return {"its ops depend on a value that keeps changing", "Keep the value in a tensor, and choose with torch.where.",
          site};
}

void ScriptCache::drop(const std::shared_ptr<GuardedScript>& script, PythonCall& call, RegionPlans& plans,
                       FallbackReason cause) {
  std::erase(scripts_, script);
  failures_ = kMaxFailures;
  obstacle_ = cause;
  plans.penalize(call, std::move(cause), Backoff::kLimit);
}

// A plan of the whole call would do the work before the branch in vain.
void ScriptCache::note_late_branch(const PythonCall& call, RegionPlans& plans) {
  constexpr int64_t kFreeBranches = 4;
  if (++late_branches_ <= kFreeBranches) return;
  for (const std::shared_ptr<GuardedScript>& script : scripts_) {
    if (script->key() == call.call_key.structure().signature) script->expect_other_branches();
  }
  if (plans.diverged_at() && !call.session.budget) plans.retire(call.key());
}

bool ScriptCache::is_branching(const PythonCall& call) const {
  return !call.session.budget && std::ranges::any_of(scripts_, [&](const std::shared_ptr<GuardedScript>& script) {
    return script->is_branching() && script->key() == call.call_key.structure().signature;
  });
}

bool ScriptCache::serve(PythonCall& call, RegionPlans& plans, bool may_warm_up, std::vector<Unchecked>& unchecked) {
  using enum GuardedScript::Turn::Kind;
  std::unique_ptr<ScriptRun> stopped;  // at a branch
  // A copy, since other threads change the list whenever the GIL is released.
  const std::vector scripts = scripts_;
  std::shared_ptr<GuardedScript> wasteful;
  const Instruction* wasted_at = nullptr;
  for (const std::shared_ptr<GuardedScript>& script : scripts) {
    if (script->key() != call.call_key.structure().signature) continue;
    GuardedScript::Turn turn =
        script->serve(call, may_warm_up, stopped && stopped->can_be_continued() ? stopped.get() : nullptr);
    if (turn.failed_guard && turn.failed_guard->kind == Instruction::Kind::Pin) {
      obstacle_ = cause_of_failure(*turn.failed_guard);
    }
    if (turn.kind == NeedsTape) unchecked.push_back({script, std::move(turn.run)});
    if (turn.kind == Wasted) {
      wasteful = script;
      wasted_at = turn.failed_guard;
    }
    const bool has_branched = turn.failed_guard && turn.failed_guard->is_branch && turn.run->has_got_far();
    if (has_branched || (turn.kind == Replayed && plans.diverged_at() && script->has_late_branch()))
      note_late_branch(call, plans);
    if (turn.kind <= Wasted && turn.run && turn.run->can_be_continued()) stopped = std::move(turn.run);
    if (turn.kind < Replayed) continue;

    const auto place = std::ranges::find(scripts_, script);
    if (place != scripts_.end()) std::rotate(scripts_.begin(), place, place + 1);
    if (turn.kind == Failed) drop(script, call, plans, std::move(turn.cause));
    if (turn.kind != Replayed) return true;
    plans.count_replay(script->script().op_count);
    plans.stats.recordings += turn.has_recorded;
    wasted_runs_ = std::max<int64_t>(wasted_runs_ - 1, 0);
    took_last_call_ = true;
    last_plan_ = turn.plan;
    return true;
  }
  // A branch with two outcomes is about to get a script for the other.
  const bool will_pay = may_warm_up && is_worth_trying() && scripts.size() < kMaxScripts && wasted_at &&
                        wasted_at->is_branch && is_truth(wasted_at->result.constant.ptr());
  if (wasteful && !will_pay && (wasted_runs_ += kRunsPerWasted) > kMaxWasted) {
    wasted_runs_ = 0;
    drop(wasteful, call, plans, wasted_at ? cause_of_failure(*wasted_at) : changing_value({}));
  }
  return false;
}

bool ScriptCache::check(PythonCall& call, RegionPlans& plans, Tracer& tracer, std::vector<Unchecked>& unchecked) {
  if (!unchecked.empty() && !has_room_for_mock_run(call)) return false;
  for (const auto& [script, run] : unchecked) {
    const std::optional<bool> is_same = script->check(call, *run, tracer);
    if (is_same == false)
      drop(script, call, plans, {"its script does other things than its Python at some size", "", {}});
    if (is_same) return true;
  }
  return false;
}

ExecutedCode ScriptCache::expected_code(const PythonCall& call, bool of_any) const {
  ExecutedCode code;
  for (const KnownCode& known : known_code_) {
    if (is_worth_trying() && (of_any || known.structure == call.call_key.structure().signature)) code.add(known.code);
  }
  return code;
}

void ScriptCache::note_code(const PythonCall& call, const ExecutedCode& code) {
  const Signature& structure = call.call_key.structure().signature;
  std::vector<int64_t> numbers;
  for (PyObject* number : call.call_key.structure().numbers) append_number(number, numbers);
  auto found = std::ranges::find(known_code_, structure, &KnownCode::structure);
  if (found == known_code_.end()) {
    if (known_code_.size() == kMaxScripts) known_code_.erase(known_code_.begin());
    found = known_code_.insert(known_code_.end(), {structure, {}, numbers});
  }
  found->code.add(code);
  found->numbers_vary |= numbers != found->first_numbers;
}

bool ScriptCache::has_varying_arguments(const PythonCall& call) const {
  const auto found = std::ranges::find(known_code_, call.call_key.structure().signature, &KnownCode::structure);
  return found != known_code_.end() && found->numbers_vary;
}

void ScriptCache::look_at_misses(const PythonCall& call, const RegionPlans& plans,
                                 c10::function_ref<void(Snapshot&)> visit) {
  const auto look_at = [&](Snapshot& state) {
    if (state.holds() || varying_.size() > kMaxVarying) return;
    for (NumberSlot& slot : state.changed_numbers().value_or(std::vector<NumberSlot>())) add_once(varying_, slot);
    visit(state);
  };
  for (const std::shared_ptr<GuardedPlan>& plan : std::vector(plans.plans())) {
    if (plan->key() == call.key()) look_at(plan->state());
  }
  for (const std::shared_ptr<GuardedScript>& script : std::vector(scripts_)) {
    if (script->key() == call.call_key.structure().signature) look_at(script->guards().state());
  }
}

std::vector<NumberSlot> ScriptCache::varying_numbers(Snapshot& state) const {
  std::vector<NumberSlot> slots;
  for (NumberSlot slot : varying_) {
    // Only a dict that the snapshot has is known to be alive.
    if (!state.has_number(slot)) continue;
    slot.value = borrowed(PyDict_GetItem(slot.dict, slot.key.ptr()));
    if (slot.value && is_number(slot.value.ptr())) slots.push_back(std::move(slot));
  }
  return slots;
}

bool ScriptCache::add(PythonCall& call, Tracer& tracer, const std::shared_ptr<Snapshot>& state,
                      std::vector<NumberSlot> variables, std::span<const Edit> edits) {
  const CallKey& key = call.call_key;
  const FlatArguments& structure = key.structure();
  if (Interception::is_taken()) return false;
  try {
    StateGuards guards(state, structure, [&](PyObject* object) { return tracer.has_identified(object); });
    guards.check_covers(tracer.recorder().recording(), call.session);
    check_no_shared_arrays(*state, tracer.recorder().recording(), call.inputs);
    if (!has_room_for_mock_run(call))
      throw FallbackReason{
          "the budget has no room to write its script", Advice::for_program("Give it a larger budget."), {}};
    // The tracked run puts the carried state back to what it was.
    if (!key.carried().empty() && !call.session.is_alone().cast<bool>())
      throw FallbackReason{"another thread may be using it", Advice::for_program(kWarmUpAlone), {}};
    const auto flatten = [&](const CallObjects& objects, FlatArguments::Options options) {
      return key.flatten(objects, options);
    };
    Script script = write_script({key.objects(), call.invocation.call_python, key.before(), edits, key.carried(),
                                  tracer, std::move(variables), flatten},
                                 *state);
    for (const Variable& variable : script.variables) add_once(varying_, variable.slot);
    auto made = std::make_shared<GuardedScript>(call, std::move(script), std::move(guards), tracer);
    if (is_branching(call)) made->expect_other_branches();
    // One whose state has changed and that never ran has had its chance.
    const auto is_stale = [&](const std::shared_ptr<GuardedScript>& other) {
      return other->runs() == 0 && other->key() == made->key() && !other->guards().state().holds();
    };
    for (const std::shared_ptr<GuardedScript>& other : std::vector(scripts_)) {
      if (is_stale(other)) std::erase(scripts_, other);
    }
    scripts_.insert(scripts_.begin(), made);
    if (scripts_.size() > kMaxScripts) scripts_.pop_back();
    if (std::exchange(failures_, 0) > 0) obstacle_.reset();
    return true;
  } catch (FallbackReason& fallback_reason) {
    ++failures_;
    obstacle_ = {"its sizes or numbers keep changing, and " + fallback_reason.reason, fallback_reason.advice,
                 fallback_reason.site};
    obstacle_->advice.arguments = kKeepToFewSizes;
    if (!edits.empty()) {
      obstacle_ = {"it changes " + key.name_of(edits[0].object) + ", and " + fallback_reason.reason,
                   fallback_reason.advice, fallback_reason.site};
    }
    return false;
  }
}

}  // namespace respool
