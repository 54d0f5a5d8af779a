#include "frontend/region/region.h"

#include <algorithm>

#include "engine/aten/modes.h"
#include "engine/aten/tensors.h"
#include "frontend/cpython/dynamo.h"
#include "frontend/device/device_audit.h"
#include "frontend/guards/ambient_state.h"

namespace respool {
namespace {

std::optional<FallbackReason> obstacle() {
  if (const char* mode = blocking_mode()) return FallbackReason{mode, "", {}, true};
  if (is_debugged()) return FallbackReason{"a debugger or a coverage tool is tracing it", "", {}, true};
  if (!is_compiling()) return std::nullopt;
  return FallbackReason{
      "torch.compile is running it", "Leave out torch.compile; for generate(), pass disable_compile=True.", {}, true};
}

bool is_being_captured(const CallKey& key) {
  return std::any_of(key.inputs().begin(), key.inputs().end(), [](const Input& input) {
    return Replayer::caller_is_capturing(device_of(input.storage.device()));
  });
}

FallbackReason effect_of(const Snapshot::Change& change, const ExecutedCode& code) {
  const std::string what = change.type == "list" || change.type == "set" ? "the " + change.type + " " : "";
  return {"it changes " + what + change.path,
          "Do that outside the forward, or keep the state in a tensor and update it in place.",
          change.name ? code.find(change.name.ptr()) : Site{}};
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
    region_.report(invocation, std::move(reason));
  }

 private:
  Region& region_;
};

py::object Region::call(const Invocation& call) {
  CallContext& context = CallContext::current();
  if (context.bypasses_regions || session_->phase == Session::Phase::Eager) return call.run_python();
  RegionStats& stats = plans_.stats;
  ++stats.calls;
  const int64_t replayed_before = context.replayed_ops;
  const Scoped depth(context.depth, context.depth + 1);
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
  last_audited_ = is_auditing();
  if (last_audited_) return invocation.run_python();  // which counts neither for nor against the region
  const bool in_cooldown = session_->phase == Session::Phase::Settled || plans_.backoff().tick();
  if (in_cooldown && plans_.plans().empty()) {
    if (plans_.backoff().in_long_cooldown() && session_->phase == Session::Phase::Usual) detach_from(invocation.target);
    return run_with_parts(invocation);
  }
  if (!in_cooldown && !detached_.entries().empty()) detached_.attach_all();
  if (std::optional<FallbackReason> cause = obstacle()) {
    report(invocation, std::move(*cause));
    return run_with_parts(invocation);
  }

  const CallKey key(invocation, *session_);
  Call call(*this, invocation, key);
  if (const auto& fallback_reason = key.arguments().fallback_reason) {
    if (!in_cooldown) plans_.penalize(call, *fallback_reason, Backoff::kLimit);
    return run_with_parts(invocation);
  }
  const bool is_served =
      plans_.serve(call, !in_cooldown) || (!in_cooldown && !plans_.backoff().in_cooldown() && warm_up(call));
  return is_served ? std::move(call.result) : run_with_parts(invocation);
}

// Takes a step towards a plan for the call. False if there is none to take, and nothing has run.
bool Region::warm_up(Call& call) {
  if (is_being_captured(call.call_key)) {
    report(call.invocation, {"the caller is capturing a CUDA graph", "", {}, true});
    return false;
  }
  if (retries_.check_mutations(call, plans_)) return true;
  const auto give_up = [&] { plans_.penalize(call, cause_of_miss(call.key(), std::nullopt), Backoff::kLimit); };
  if (retries_.is_first_of_its_kind(call.key(), plans_, give_up)) return false;
  plans_.is_warming_up() ? call.run_eagerly() : record(call);
  return true;
}

bool Region::would_replay(const Invocation& call) {
  if (obstacle()) return false;
  const CallKey key(call, *session_);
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
  const Scoped bypass(context.bypasses_regions, reason && reason->inherited);
  const Scoped root(context.root_in_cooldown,
                    is_root_ && plans_.backoff().in_cooldown() ? this : context.root_in_cooldown);
  return call.run_python();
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
  std::optional<Snapshot> before;
  if (!expected.members().empty()) before.emplace(call.call_key.roots(), expected);

  Tracer tracer(call.inputs);
  call.result =
      tracer.run(call.invocation.run_python, before ? before->take_unsafe_functions() : std::vector<py::object>());
  ++plans_.stats.recordings;
  plans_.stats.ops = tracer.recorder().op_count();
  first_line_ = tracer.code().entry();
  try {
    add_recording(call, tracer, std::move(before), expected);
  } catch (FallbackReason& fallback_reason) {
    // A first call often imports, logs or builds something that later ones do not.
    const bool may_settle = plans_.stats.recordings == 1 && !fallback_reason.inherited;
    plans_.penalize(call, std::move(fallback_reason), may_settle ? Backoff::kFallback - 1 : Backoff::kFallback);
    const bool in_cooldown = plans_.backoff().in_cooldown();
    retries_.note_fallback(in_cooldown, in_cooldown && call.call_key.change(*session_));
  }
}

// Makes a plan of a recording that repeats a first one, and keeps any other as a first one. Throws FallbackReason.
void Region::add_recording(Call& call, Tracer& tracer, std::optional<Snapshot> before, const ExecutedCode& expected) {
  Recorder& recorder = tracer.recorder();
  if (const auto& fallback_reason = recorder.fallback_reason()) throw FallbackReason(*fallback_reason);
  if (const auto change = call.call_key.change(*session_)) throw FallbackReason(*change);
  // The first call of a kind may fill a cache. A replay would not.
  if (before && tracer.cache_miss()) throw FallbackReason(*tracer.cache_miss());
  if (before && !before->holds()) {
    std::optional<MutationCheck> mutation_check = before->mutation_check();
    const FallbackReason cause = effect_of(before->change(), tracer.code());
    if (mutation_check) retries_.note_mutation(call.key(), std::move(*mutation_check), cause);
    throw FallbackReason(cause);
  }

  std::optional<Site> differs_at;
  const RegionPlans::FirstRecording* repeated = plans_.find_repeated(call.key(), recorder.recording(), differs_at);
  if (before && repeated && expected.contains(tracer.code())) {
    // The state is as it was, so it can be read again for only the code that ran this time.
    if (!tracer.code().contains(expected)) before.emplace(call.call_key.roots(), tracer.code()).take_unsafe_functions();
    auto plan = std::make_shared<GuardedPlan>(call, std::move(*before), tracer);
    retries_.note_plan();
    return plans_.add_plan(call, std::move(plan), *repeated, cause_of_miss(call.key(), plans_.diverged_at()));
  }

  // What cannot be guarded may be why the ops differ: TorchScript, for one, changes its ops as it warms up.
  if (before && before->fallback_reason() && tracer.code().contains(expected))
    throw FallbackReason(*before->fallback_reason());
  FallbackReason cause = cause_of_miss(call.key(), differs_at ? differs_at : plans_.diverged_at());
  plans_.add_first_recording(call, recorder.take(), std::move(tracer.code()), std::move(cause));
  if (plans_.backoff().in_cooldown() && !before) retries_.wait_for_a_repeat();
}

FallbackReason Region::cause_of_miss(const Signature& signature, std::optional<Site> value_read_at) const {
  for (const std::shared_ptr<GuardedPlan>& plan : std::vector(plans_.plans())) {
    if (plan->key() != signature) continue;
    if (const auto path = plan->changed_state()) {
      return {*path + " keeps changing between calls", "Keep it in a tensor and update that in place.", {}};
    }
    if (plan->needs_same_arguments()) {
      return {"it takes the id() or the hash() of an argument, which is another object each time", "", {}};
    }
  }
  if (value_read_at) {
    return {"its ops depend on a value that keeps changing", "Keep the value in a tensor, and choose with torch.where.",
            *value_read_at};
  }
  return {
      "its arguments or modes keep changing", "Pad inputs to a few shapes, and pass changing numbers as tensors.", {}};
}

void Region::report(const Invocation& call, FallbackReason cause) {
  if (cause.site.file < 0) cause.site = first_line_;
  plans_.stats.reason = cause;
  if (session_->on_fallback.is_none()) return;
  session_->on_fallback(py::handle(call.target), cause.reason, cause.advice, describe(cause.site));
}

int Region::traverse(visitproc visit, void* arg) const {
  for (const py::object& entry : detached_.entries()) Py_VISIT(entry.ptr());
  for (const std::shared_ptr<GuardedPlan>& plan : plans_.plans()) {
    // A collection can start while one is being erased.
    if (const int status = plan ? plan->traverse(visit, arg) : 0) return status;
  }
  return 0;
}

}  // namespace respool
