#include "frontend/region/region.h"

#include <algorithm>

#include "base/add_once.h"
#include "base/names.h"
#include "engine/aten/modes.h"
#include "engine/aten/op_callbacks.h"
#include "engine/aten/tensors.h"
#include "engine/profile/profile.h"
#include "engine/replay/background_program.h"
#include "frontend/cpython/dynamo.h"
#include "frontend/device/device_audit.h"
#include "frontend/guards/ambient_state.h"
#include "frontend/region/region_description.h"
#include "frontend/script/tracked_run.h"

namespace respool {
namespace {

std::optional<FallbackReason> obstacle() {
  const auto around = [](const char* reason, const char* advice) {
    return FallbackReason{reason, Advice::for_program(advice), {}, true};
  };
  if (const char* mode = blocking_mode()) return around(mode, "It replays in the calls that are made without that.");
  if (has_inherited_torchs_lock()) return around(kInheritedLock, "Fork before other threads start.");
  if (is_debugged()) return around("a debugger or a coverage tool is tracing it", "It replays once that is detached.");
  if (!is_compiling()) return std::nullopt;
  return around("torch.compile is running it", "Use either torch.compile or respool.");
}

bool is_being_captured(const CallKey& key) {
  return std::any_of(key.inputs().begin(), key.inputs().end(), [](const Input& input) {
    return Replayer::caller_is_capturing(device_of(input.storage.device()));
  });
}

// Stores to attributes, lists and dicts replay, so for those the obstacle is what is stored, or another thread.
Advice advice_on(const Snapshot::Change& change, bool is_alone) {
  if (!is_one_of(change.type, {"dict", "list", "function", "collections.OrderedDict", "collections.defaultdict"})) {
    return "Do that outside the forward, or keep the state in an attribute, a list or a dict.";
  }
  if (!is_alone) return {"Do that outside the forward.", "", kWarmUpAlone};
  return "Do that outside the forward, or store only tensors and numbers, in a fixed number of places.";
}

FallbackReason effect_of(const Snapshot::Change& change, const ExecutedCode& code, bool is_alone) {
  const std::string what = change.type == "list" || change.type == "set" ? "the " + change.type + " " : "";
  return {"it changes " + what + change.path, advice_on(change, is_alone),
          change.name ? code.find(change.name.ptr()) : Site{}};
}

void check_unread_attributes(const FlatArguments& arguments, const ExecutedCode& code, const Snapshot* state) {
  if (arguments.unread.empty()) return;
  const py::set names = state ? code.attribute_names() | state->names_in_getters() : code.attribute_names();
  const bool copies = names.contains("__reduce_ex__") || names.contains("__getstate__");
  for (const FlatArguments::Unread& each : arguments.unread) {
    if (!copies && !names.contains(each.name) && !code.has_read_dict_of(each.owner)) continue;
    throw FallbackReason{"it uses an argument's " + std::string(text_of(each.name.ptr())) + ", a " + each.type +
                             " whose state respool cannot read",
                         "Pass what the forward needs from it as an argument.", code.find(each.name.ptr())};
  }
}

}  // namespace

class Region::Call final : public PythonCall {
 public:
  Call(Region& region, const Invocation& invocation, const CallKey& key)
      : PythonCall(invocation, key, *region.session_), region_(region) {}

  void fall_back(FallbackReason reason, bool starts_cooldown) override {
    if (starts_cooldown && is_module_type(Py_TYPE(invocation.target))) {
      session.install_entries(py::handle(invocation.target), region_.session_);
    }
    if (starts_cooldown) region_.scripts_.forgive();
    if (starts_cooldown && region_.unproven_effect_) {
      if (!region_.scripts_.obstacle()) reason = *region_.unproven_effect_;
      region_.unproven_effect_.reset();
      region_.carried_.give_up();
      region_.scripts_.drop_all();
    }
    region_.report(invocation, std::move(reason));
  }

  std::vector<ScriptCache::Unchecked> unchecked_scripts;

 private:
  Region& region_;
};

// A call that has run under a tracer.
struct Region::Recorded {
  Tracer& tracer;
  const ExecutedCode& expected;     // the code for which `state` was read before the call
  std::shared_ptr<Snapshot> state;  // null if no such code was known
  bool is_repeat;                   // a first recording has the call's key
  std::vector<Edit> edits;
  std::optional<FallbackReason> effect;
  std::optional<MutationCheck> mutation_check;
  std::optional<std::vector<NumberSlot>> stored_numbers;  // if they are all of the effect

  // Whether the state is known to be as it was, but for the effect.
  bool is_covered() const { return state && expected.contains(tracer.code()); }

  // The state can then be read again for only the code that ran this time.
  void narrow_state(const CallKey& key) {
    if (std::exchange(is_narrow_, true) || tracer.code().contains(expected)) return;
    state = std::make_shared<Snapshot>(key.roots(), tracer.code(), key.carried().slots());
    state->take_unsafe_functions();
  }

  bool is_narrow_ = false;
};

py::object Region::call(const Invocation& call) {
  CallContext& context = CallContext::current();
  if (context.bypasses_regions || session_->phase == Session::Phase::Eager) return call.run_python();
  RegionStats& stats = plans_.stats;
  ++stats.calls;
  const int64_t replayed_before = context.replayed_ops;
  const Scoped depth(context.depth, context.depth + 1);
  std::optional<RecastScope> recasts;
  if (session_->recast_weights.are_planned || session_->budget) recasts.emplace(session_->recast_weights);
  py::object result = dispatch(call);
  if (stats.last_replayed) context.replayed_ops += stats.ops;
  if (is_root_ || context.depth == 1) {
    ++session_->calls;
    session_->replayed_calls += stats.last_replayed;
    const auto replayed = static_cast<double>(context.replayed_ops - replayed_before);
    session_->last_share =
        stats.last_replayed ? 1 : std::min(1.0, replayed / static_cast<double>(std::max<int64_t>(stats.ops, 1)));
  }
  return result;
}

py::object Region::dispatch(const Invocation& invocation) {
  plans_.stats.last_replayed = false;
  scripts_.begin_call();
  last_audited_ = is_auditing();
  if (last_audited_) return invocation.run_python();  // which counts neither for nor against the region
  const bool in_cooldown = session_->phase == Session::Phase::Settled || plans_.backoff().tick();
  if (in_cooldown && plans_.plans().empty() && scripts_.scripts().empty()) {
    if (plans_.backoff().in_long_cooldown() && session_->phase == Session::Phase::Usual) detach_from(invocation.target);
    return run_with_parts(invocation);
  }
  if (!in_cooldown && !detached_.entries().empty()) detached_.attach_all();
  if (std::optional<FallbackReason> cause = obstacle()) {
    report(invocation, std::move(*cause));
    return run_with_parts(invocation);
  }

  std::optional<py::object> result = serve(invocation, in_cooldown);
  return result ? std::move(*result) : run_with_parts(invocation);
}

// Nothing if the call is to run as Python, with its submodules.
std::optional<py::object> Region::serve(const Invocation& invocation, bool in_cooldown) {
  const CallKey key(invocation, *session_, carried_, generators_ == Generators::Unused);
  if (carried_.drop_covered(key.arguments())) return serve(invocation, in_cooldown);
  if (CarriedState nothing; key.arguments().fallback_reason && !carried_.empty() &&
                            !CallKey(invocation, *session_, nothing, false).arguments().fallback_reason) {
    carried_.give_up();
    return serve(invocation, in_cooldown);
  }
  Call call(*this, invocation, key);
  if (const auto& fallback_reason = key.arguments().fallback_reason) {
    if (!in_cooldown) plans_.penalize(call, *fallback_reason, Backoff::kLimit);
    return std::nullopt;
  }
  const auto may_warm_up = [&] { return !in_cooldown && !plans_.backoff().in_cooldown(); };
  const bool is_served =
      plans_.serve(call, !in_cooldown) ||
      scripts_.serve(call, plans_, may_warm_up() && !plans_.is_warming_up(), call.unchecked_scripts) ||
      (may_warm_up() && warm_up(call));
  if (scripts_.took_last_call()) unproven_effect_.reset();
  return is_served ? std::optional(std::move(call.result)) : std::nullopt;
}

// Takes a step towards a plan for the call. False if there is none to take, and nothing has run.
bool Region::warm_up(Call& call) {
  if (is_being_captured(call.call_key)) {
    report(call.invocation, {"the caller is capturing a CUDA graph", "", {}, true});
    return false;
  }
  if (call.awaits_plan) {
    call.run_eagerly();
    return true;
  }
  if (retries_.check_mutations(call, plans_)) return true;
  const auto give_up = [&] { plans_.penalize(call, cause_of_miss(call.key(), std::nullopt), Backoff::kLimit); };
  if (call.unchecked_scripts.empty() && retries_.is_first_of_its_kind(call.key(), plans_, give_up)) return false;
  plans_.is_warming_up() ? call.run_eagerly() : record(call);
  return true;
}

bool Region::would_replay(const Invocation& call) {
  if (obstacle()) return false;
  const CallKey key(call, *session_, carried_, generators_ == Generators::Unused);
  const auto takes = [&](const auto& plan) {
    return plan->is_verified() && plan->key() == key.signature() && plan->accepts(key);
  };
  return !key.arguments().fallback_reason && std::ranges::any_of(std::vector(plans_.plans()), takes);
}

// Runs the region's Python, in which its submodules replay unless the reason holds for them too.
py::object Region::run_with_parts(const Invocation& call) {
  const std::optional<FallbackReason>& reason = plans_.stats.reason;
  if (reason && !session_->on_fallback.is_none()) report(call, *reason);
  CallContext& context = CallContext::current();
  const bool is_inherited = reason && reason->inherited;
  const bool is_on_trial = is_root_ && !is_inherited && session_->phase == Session::Phase::Usual && !Profile::current();
  const PartsTrial::Turn turn = is_on_trial ? parts_trial_.next() : PartsTrial::Turn{!is_inherited, false};
  const Scoped bypass(context.bypasses_regions, !turn.with_parts);
  const Scoped root(context.root_in_cooldown,
                    is_root_ && plans_.backoff().in_cooldown() ? this : context.root_in_cooldown);
  py::object result = call.run_python();
  if (turn.is_timed) parts_trial_.add(turn, call.clock.microseconds());
  return result;
}

void Region::detach_from(PyObject* module) {
  Region* root = CallContext::current().root_in_cooldown;
  if (is_root_ || !root || root->session_ != session_ || session_->budget) return;  // a budget has to see each call
  if (root->detached_.detach(module)) plans_.backoff().end_cooldown();
}

void Region::record(Call& call) {
  const auto warm_up = plans_.start_warm_up();
  const Scoped bypass(CallContext::current().bypasses_regions, true);

  // Which state to compare before and after is known from the code that the last such call ran.
  ExecutedCode expected;
  for (const RegionPlans::FirstRecording& first : plans_.first_recordings()) {
    if (first.key == call.key()) expected.add(first.trace);
  }
  const bool is_repeat = !expected.members().empty();
  if (learn_from_misses(call)) return call.run_eagerly();
  if (!is_repeat || has_edited_) expected.add(scripts_.expected_code(call, has_edited_));
  const CallKey& key = call.call_key;
  std::shared_ptr<Snapshot> before;
  if (!expected.members().empty()) before = std::make_shared<Snapshot>(key.roots(), expected, key.carried().slots());
  key.remember();
  changes_.note(key);

  Tracer tracer(call.inputs);
  const RecastScope recasts(session_->recast_weights, &tracer.recorder());
  call.result = tracer.run([&] { return call.invocation.run_python(); },
                           before ? before->take_unsafe_functions() : std::vector<py::object>());
  ++plans_.stats.recordings;
  plans_.stats.ops = tracer.recorder().op_count();
  first_line_ = tracer.code().entry();
  if (recasts.has_recorded_any() && !tracer.recorder().fallback_reason()) {
    tracer.code().add_getter(session_->recast_weights.sharing_getter().ptr());
    if (!recasts.are_lossless(tracer.recorder().recording().tape))
      tracer.recorder().refuse({"it changes a weight between two casts", "", {}});
  }
  try {
    Recorded recorded{tracer, expected, std::move(before), is_repeat};
    add_recording(call, recorded);
    session_->recast_weights.are_planned |= recasts.has_recorded_any() && !plans_.plans().empty();
  } catch (FallbackReason& fallback_reason) {
    // A first call often imports, logs or builds something that later ones do not.
    const bool may_settle = plans_.stats.recordings == 1 && !fallback_reason.inherited;
    plans_.penalize(call, std::move(fallback_reason), may_settle ? Backoff::kFallback - 1 : Backoff::kFallback);
    const bool in_cooldown = plans_.backoff().in_cooldown();
    retries_.note_fallback(in_cooldown, in_cooldown && !key.edits(*session_));
  }
}

void Region::look_for_effects(Recorded& recorded) const {
  Snapshot* state = recorded.state.get();
  if (state && recorded.tracer.cache_miss()) recorded.effect = recorded.tracer.cache_miss();
  if (!state || recorded.effect || state->holds()) return;
  std::optional<MutationCheck> mutation_check = state->mutation_check();
  const Snapshot::Change change = state->change();
  if (mutation_check && recorded.is_repeat) recorded.mutation_check = std::move(mutation_check);
  // A tracked run starts from the numbers as they were, which must take back nothing of another thread's.
  const bool is_alone = session_->is_alone().cast<bool>();
  recorded.effect = effect_of(change, recorded.tracer.code(), is_alone);
  const auto is_own = [&](const NumberSlot& slot) {
    return slot.name && recorded.tracer.code().may_assign(slot.name.ptr()) && (is_alone || is_as_it_was(slot));
  };
  std::optional<std::vector<NumberSlot>> stored = state->changed_numbers();
  if (stored && std::ranges::all_of(*stored, is_own)) recorded.stored_numbers = std::move(stored);
}

// What a model with a memory is told between calls, such as the step or a reset, is carried along with that memory.
bool Region::learn_from_misses(Call& call) {
  bool has_learnt = false;
  scripts_.look_at_misses(call, plans_, [&](Snapshot& state) {
    has_learnt = has_learnt || (has_edited_ && session_->is_alone().cast<bool>() &&
                                carried_.learn_places(state, CarriedState::Change::BetweenCalls));
  });
  if (has_learnt) scripts_.drop_all();
  return has_learnt;
}

// Pipelines pass each image's new generator to calls that draw nothing. True if the next call will have another key.
bool Region::learn_of_generators(const Call& call, const Recording& recording) {
  if (!call.arguments().has_generators) return false;
  if (!recording.given_generators.empty() || generators_ != Generators::Used)
    generators_ = recording.given_generators.empty() ? Generators::Unused : Generators::Used;
  return call.call_key.ignores_generators() != (generators_ == Generators::Unused);
}

// True if the next call of this kind will have another key. A change that comes once, as when a cache is filled, is
// not worth that.
bool Region::learn_from_effects(Call& call, Recorded& recorded) {
  const CallKey& key = call.call_key;
  const bool has_log = carried_.learn_logs(key.before(), recorded.edits, key.given());
  if (has_log) plans_.penalize(call, cause_of_miss(call.key(), std::nullopt), Backoff::kMiss);
  if (!recorded.effect || recorded.stored_numbers) return has_log;
  const bool is_usual = std::exchange(has_changed_state_, true) || recorded.is_repeat || has_edited_;
  if (!is_usual || recorded.tracer.script_obstacle() || !session_->is_alone().cast<bool>() ||
      !carried_.learn_places(*recorded.state, CarriedState::Change::ByCall)) {
    return has_log;
  }
  unproven_effect_ = recorded.effect;
  has_edited_ = true;
  scripts_.drop_all();
  plans_.forget_first_recordings(call.key());
  return true;
}

// A step cache has several ways through its code, and needs a script for each state in which it takes one.
void Region::count_miss(Call& call, FallbackReason cause) {
  constexpr int kFreeMisses = 8;
  if (carried_.empty() || ++misses_with_state_ > kFreeMisses) plans_.penalize(call, std::move(cause), Backoff::kMiss);
}

// Only a script can make edits, or show that a log is not read. Throws FallbackReason.
void Region::add_edits(Call& call, Recorded& recorded) {
  retries_.note_plan();
  if (add_script(call, recorded) || !recorded.is_covered())
    return count_miss(call, cause_of_miss(call.key(), std::nullopt));
  carried_.forget_logs(call.arguments().logs);
  throw recorded.effect && !recorded.stored_numbers ? *recorded.effect : cause_of_miss(call.key(), std::nullopt);
}

bool Region::add_script(Call& call, Recorded& recorded) {
  const Profile* profile = Profile::current();
  if (!recorded.is_covered() || !scripts_.is_worth_trying() || (recorded.effect && !recorded.stored_numbers) ||
      (profile && profile->is_measuring())) {
    return false;
  }
  recorded.narrow_state(call.call_key);
  std::vector<NumberSlot> variables = recorded.stored_numbers.value_or(std::vector<NumberSlot>());
  for (const NumberSlot& slot : scripts_.varying_numbers(*recorded.state)) add_once(variables, slot);
  return scripts_.add(call, recorded.tracer, recorded.state, std::move(variables), recorded.edits);
}

// Makes a plan of a recording that repeats a first one, and a script of one that differs from those of its structure.
// Keeps any other as a first one. Throws FallbackReason.
void Region::add_recording(Call& call, Recorded& recorded) {
  Tracer& tracer = recorded.tracer;
  Recorder& recorder = tracer.recorder();
  if (const auto& fallback_reason = recorder.fallback_reason()) throw FallbackReason(*fallback_reason);
  std::optional<std::vector<Edit>> edits = call.call_key.edits(*session_);
  if (!edits) throw call.call_key.change(*session_).value_or(FallbackReason{"it changes an argument", "", {}});
  recorded.edits = std::move(*edits);
  has_edited_ |= !recorded.edits.empty();
  check_unread_attributes(call.arguments(), tracer.code(), recorded.state.get());
  if (learn_of_generators(call, recorder.recording())) return;
  scripts_.note_code(call, tracer.code());
  if (scripts_.check(call, plans_, tracer, call.unchecked_scripts)) return;
  look_for_effects(recorded);
  if (learn_from_effects(call, recorded)) return;
  if (!recorded.edits.empty() || !call.arguments().logs.empty()) return add_edits(call, recorded);

  std::optional<Site> differs_at;
  const RegionPlans::FirstRecording* repeated = plans_.find_repeated(call.key(), recorder.recording(), differs_at);
  bool gets_plan = repeated && recorded.is_covered() && !recorded.effect;
  // A script also takes the calls while a model's plan is made in the background.
  const bool is_bridged = gets_plan && is_root_ && planning_for(*session_, recorder.recording().tape).in_background;
  // A plan is for all the call's numbers, such as a job's id. Those of a script are for the numbers that its ops need.
  const bool prefers_script = scripts_.is_branching(call) || scripts_.has_varying_arguments(call);
  const bool has_script = (!gets_plan || is_bridged || prefers_script) && add_script(call, recorded);
  gets_plan = gets_plan && !recorded.state->has_varying_numbers() && !(prefers_script && has_script);
  FallbackReason cause = cause_of_miss(call.key(), differs_at && !gets_plan ? differs_at : plans_.diverged_at());
  if (differs_at && recorded.state && recorded.state->fallback_reason()) cause = *recorded.state->fallback_reason();
  if (gets_plan) {
    recorded.narrow_state(call.call_key);
    StateGuards guards(recorded.state, call.arguments(),
                       [&](PyObject* object) { return tracer.has_identified(object); });
    auto plan = std::make_shared<GuardedPlan>(call, std::move(guards), recorder, Extents::Fixed);
    retries_.note_plan();
    return plans_.add_plan(call, std::move(plan), *repeated, std::move(cause));
  }
  if (has_script) {
    retries_.note_plan();
    plans_.forget_first_recordings(call.key());
    count_miss(call, std::move(cause));
  } else if (recorded.effect && recorded.is_repeat) {  // the first call of a kind may fill a cache
    if (recorded.mutation_check)
      retries_.note_mutation(call.key(), std::move(*recorded.mutation_check), *recorded.effect);
    throw FallbackReason(*recorded.effect);
  } else {
    // What cannot be guarded may be why the ops differ: TorchScript, for one, changes its ops as it warms up.
    if (recorded.is_repeat && recorded.state->fallback_reason() && tracer.code().contains(recorded.expected))
      throw FallbackReason(*recorded.state->fallback_reason());
    // Half of a plan's making is trials, which need not wait for the second recording.
    if (const Tape& tape = recorder.recording().tape;
        is_root_ && !head_start_ && planning_for(*session_, tape).in_background)
      head_start_ = try_formulas_in_background(tape);
    // A plan shows that a cache is filled only by the first call of each kind.
    if (recorded.effect && (!tracer.cache_miss() || plans_.plans().empty())) cause = *recorded.effect;
    plans_.add_first_recording(call, recorder.take(), std::move(tracer.code()), std::move(cause));
  }
  if (plans_.backoff().in_cooldown() && !recorded.is_repeat && (scripts_.obstacle() || !has_script))
    retries_.wait_for_a_repeat();
}

FallbackReason Region::cause_of_miss(const Signature& signature, std::optional<Site> value_read_at) const {
  for (const std::shared_ptr<GuardedPlan>& plan : std::vector(plans_.plans())) {
    if (plan->key() != signature) continue;
    if (const auto path = plan->changed_state()) {
      return {*path + " keeps changing between calls",
              Advice::for_arguments("Keep it as a number, or as one tensor that is updated in place."),
              {}};
    }
    if (plan->needs_same_arguments()) {
      return {"it takes the id() or the hash() of an argument, which is another object each time",
              Advice("Tell arguments apart by their values.", "Pass the same object, and update it in place."),
              {}};
    }
  }
  if (scripts_.obstacle() && !value_read_at) return *scripts_.obstacle();
  if (value_read_at) return changing_value(*value_read_at);
  return changes_.cause();
}

void Region::report(const Invocation& call, FallbackReason cause) {
  if (cause.site.file < 0) cause.site = first_line_;
  plans_.stats.reason = cause;
  if (cause.reason == kGradientsAreOn && session_->on_gradients && !session_->on_gradients.is_none()) {
    std::exchange(session_->on_gradients, py::none())(py::handle(call.target), describe_fallback(cause, first_line_));
  }
  // The modules that a method calls answer for themselves.
  if (session_->on_fallback.is_none() || call.method) return;
  session_->on_fallback(py::handle(call.target), describe_fallback(cause, first_line_));
}

std::vector<std::shared_ptr<GuardedPlan>> Region::compiled_plans() const {
  std::vector<std::shared_ptr<GuardedPlan>> all = plans_.plans();
  for (const std::shared_ptr<GuardedScript>& script : scripts_.scripts()) {
    std::ranges::copy(script->plans(), std::back_inserter(all));
  }
  std::erase_if(all, [](const auto& plan) { return !plan->is_compiled(); });
  const auto last = std::ranges::find(all, scripts_.took_last_call() ? scripts_.last_plan() : nullptr);
  if (last != all.end()) std::rotate(all.begin(), last, last + 1);
  return all;
}

// A collection can start while a plan or a script is being erased, so any may be null.
int Region::traverse(visitproc visit, void* arg) const {
  for (const py::object& entry : detached_.entries()) Py_VISIT(entry.ptr());
  if (const int status = carried_.traverse(visit, arg)) return status;
  std::vector<const Snapshot*> states;  // which plans and scripts share
  std::vector<std::shared_ptr<GuardedPlan>> plans = plans_.plans();
  for (const std::shared_ptr<GuardedScript>& script : scripts_.scripts()) {
    if (!script) continue;
    add_once(states, &script->guards().state());
    std::ranges::copy(script->plans(), std::back_inserter(plans));
    if (const int status = script->script().outcome->traverse(visit, arg)) return status;
  }
  for (const std::shared_ptr<GuardedPlan>& plan : plans) {
    if (!plan) continue;
    add_once(states, &plan->state());
    if (const int status = plan->traverse(visit, arg)) return status;
  }
  for (const Snapshot* state : states) {
    for (const py::object& object : state->held()) Py_VISIT(object.ptr());
  }
  return 0;
}

}  // namespace respool
