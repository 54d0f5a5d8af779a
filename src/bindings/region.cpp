#include "bindings/region.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "bindings/ambient_state.h"
#include "bindings/compiler.h"
#include "bindings/device_audit.h"
#include "bindings/tracer.h"
#include "bindings/variant.h"
#include "engine/modes.h"
#include "engine/tensors.h"

namespace respool {
namespace {

constexpr size_t kMostVariants = 8;
constexpr int64_t kReplaysThatRepay = 16;  // making a plan

struct ThreadState {
  bool standing_aside = false;  // an enclosing region wants to see plain Python
  Region* resting_root = nullptr;
  int depth = 0;
  int64_t replayed_ops = 0;
};
thread_local ThreadState thread;

// Sets a variable for a scope.
template <typename T>
class Scoped {
 public:
  Scoped(T& variable, T value) : variable_(variable), old_(std::exchange(variable, value)) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = old_; }

 private:
  T& variable_;
  T old_;
};

std::optional<Refusal> obstacle() {
  if (const char* mode = blocking_mode()) return Refusal{mode, "", {}, true};
  if (is_debugged()) return Refusal{"a debugger or a coverage tool is tracing it", "", {}, true};
  if (!is_compiling()) return std::nullopt;
  return Refusal{
      "torch.compile is running it", "Leave out torch.compile; for generate(), pass disable_compile=True.", {}, true};
}

bool is_being_captured(const CallKey& key) {
  return std::any_of(key.inputs().begin(), key.inputs().end(), [](const Input& input) {
    return Replayer::caller_is_capturing(device_of(input.storage.device()));
  });
}

Refusal effect_of(const Snapshot::Change& change, const CodeSet& code) {
  const std::string what = change.type == "list" || change.type == "set" ? "the " + change.type + " " : "";
  return {"it changes " + what + change.path,
          "Do that outside the forward, or keep the state in a tensor and update it in place.",
          change.name ? code.find(change.name.ptr()) : Site{}};
}

}  // namespace

Region::Region(std::shared_ptr<Session> session, bool is_root) : session_(std::move(session)), is_root_(is_root) {}

Region::~Region() = default;

Backoff& Region::backoff() { return backoffs_[c10::GradMode::is_enabled()]; }

bool Region::is_in_call() { return thread.depth > 0; }

py::object Region::call(const Invocation& call) {
  if (thread.standing_aside || session_->pace == Session::Pace::Eager) return call.run_python();
  ++calls_;
  const int64_t replayed_before = thread.replayed_ops;
  const Scoped depth(thread.depth, thread.depth + 1);
  py::object result = dispatch(call);
  if (is_root_ || thread.depth == 1) {
    ++session_->calls;
    session_->replayed_calls += last_replayed_;
    const auto replayed = static_cast<double>(thread.replayed_ops - replayed_before);
    session_->last_share =
        last_replayed_ ? 1 : std::min(1.0, replayed / static_cast<double>(std::max<int64_t>(op_count_, 1)));
  }
  return result;
}

py::object Region::dispatch(const Invocation& call) {
  last_replayed_ = false;
  last_audited_ = is_auditing();
  if (last_audited_) return call.run_python();  // which counts neither for nor against it
  const bool resting = session_->pace == Session::Pace::Settled || backoff().tick();
  if (resting && variants_.empty()) {
    if (backoff().resting_long() && session_->pace == Session::Pace::Usual) fall_asleep(call);
    return run_eagerly(call);
  }
  if (!resting && !sleepers_.empty()) wake_sleepers();
  if (std::optional<Refusal> cause = obstacle()) {
    report(call, std::move(*cause));
    return run_eagerly(call);
  }

  const CallKey key(call, *session_);
  if (const auto& objection = key.arguments().objection) {
    if (!resting) strike(call, *objection, Backoff::kLimit);
    return run_eagerly(call);
  }
  if (py::object result = try_variants(call, key, !resting)) return result;
  if (resting || backoff().resting()) return run_eagerly(call);
  if (is_being_captured(key)) {
    report(call, {"the caller is capturing a CUDA graph", "", {}, true});
    return run_eagerly(call);
  }
  if (changes_arguments_) return check_arguments(call, key);
  if (py::object result = check_effect(call, key)) return result;
  if (is_first_sight(call, key)) return run_eagerly(call);
  if (!is_observed()) return record(call, key);
  const Scoped aside(thread.standing_aside, true);
  return call.run_python();
}

bool Region::would_replay(const Invocation& call) {
  if (obstacle()) return false;
  const CallKey key(call, *session_);
  const auto takes = [&](const auto& v) {
    return v->is_trusted() && v->has_signature(key.signature()) && v->accepts(key);
  };
  return !key.arguments().objection && std::ranges::any_of(std::vector(variants_), takes);
}

py::object Region::run_eagerly(const Invocation& call) {
  if (refusal_ && !session_->on_fallback.is_none()) report(call, *refusal_);
  const Scoped aside(thread.standing_aside, refusal_ && refusal_->inherited);
  const Scoped root(thread.resting_root, is_root_ && backoff().resting() ? this : thread.resting_root);
  return call.run_python();
}

void Region::fall_asleep(const Invocation& call) {
  Region* root = thread.resting_root;
  if (is_root_ || !root || root->session_ != session_ || session_->budget) return;  // a budget has to see each call
  const py::object entry = borrowed(PyDict_GetItem(dict_of(call.target), entry_attribute()));
  if (!entry || !is_entry(entry.ptr()) || !entry.attr("inner").is_none()) return;
  root->sleepers_.push_back(entry);
  PyDict_DelItem(dict_of(call.target), entry_attribute());
  backoff().end_rest();
}

void Region::wake_sleepers() {
  for (const py::object& entry : std::exchange(sleepers_, {})) {
    const py::object module = entry.attr("module");
    if (!module.is_none()) PyDict_SetDefault(dict_of(module.ptr()), entry_attribute(), entry.ptr());
  }
}

py::object Region::try_variants(const Invocation& call, const CallKey& key, bool may_verify) {
  diverged_.reset();
  // Other threads change the list whenever the GIL is released.
  for (const std::shared_ptr<Variant>& variant : std::vector(variants_)) {
    if (!variant->has_signature(key.signature())) continue;
    if (py::object result = variant->replay_with_head_start(call, key)) {
      count_replay(variant);
      return result;
    }
    if (!variant->accepts(key)) continue;
    if (!variant->is_trusted()) {
      if (!may_verify || is_observed()) continue;
      if (py::object result = verify(call, key, variant)) return result;
      continue;
    }
    if (variant->payoff().wants_eager_time()) return reconsider(call, variant);
    Outcome outcome;
    py::object result = variant->replay(call, key, outcome);
    if (outcome.kind == Outcome::Kind::Failed) {
      // If the fault is the call's, Python raises it now, and the plan stays.
      const Scoped aside(thread.standing_aside, true);
      result = call.run_python();
      std::erase(variants_, variant);
      strike(call, {"its plan failed: " + outcome.error, "", outcome.site}, Backoff::kRefusal);
      return result;
    }
    if (!result) {
      diverged_ = outcome.site;
      continue;
    }
    count_replay(variant);
    return result;
  }
  return {};
}

void Region::count_replay(const std::shared_ptr<Variant>& variant) {
  ++replayed_calls_;
  last_replayed_ = true;
  thread.replayed_ops += op_count_ = variant->op_count();
  backoff().replayed();
  const auto place = std::find(variants_.begin(), variants_.end(), variant);
  if (place != variants_.end()) std::rotate(variants_.begin(), place, place + 1);
}

py::object Region::reconsider(const Invocation& call, const std::shared_ptr<Variant>& variant) {
  const Scoped aside(thread.standing_aside, true);
  py::object result = variant->time_eager(call);
  if (variant->payoff().has_failed()) {
    std::erase(variants_, variant);
    strike(call, {"replaying it was no faster than eager", "", {}, true}, Backoff::kLimit);
  }
  return result;
}

py::object Region::verify(const Invocation& call, const CallKey& key, const std::shared_ptr<Variant>& variant) {
  const Scoped observing(observer_, stream::this_thread());
  const Scoped aside(thread.standing_aside, true);
  Variant::Verdict verdict = variant->verify(call, key, *session_);
  if (verdict.failure) {
    std::erase(variants_, variant);
    strike(call, std::move(*verdict.failure), Backoff::kRefusal);
  }
  return std::move(verdict.result);
}

py::object Region::record(const Invocation& call, const CallKey& key) {
  const Scoped observing(observer_, stream::this_thread());
  const Scoped aside(thread.standing_aside, true);
  // Which state to compare before and after is known from the code that the last such call ran.
  CodeSet expected;
  for (const Candidate& candidate : candidates_) {
    if (candidate.signature == key.signature()) expected.add(candidate.code);
  }
  std::optional<Snapshot> before;
  if (!expected.members().empty()) before.emplace(key.roots(), expected);

  Tracer tracer(key.inputs());
  py::object result = tracer.run(call.run_python);
  ++recordings_;
  op_count_ = tracer.recorder().op_count();
  entry_ = tracer.code().entry();
  try {
    consider(call, key, tracer, std::move(before), expected, result.ptr());
  } catch (Refusal& refusal) {
    // A first call often imports, logs or builds something that later ones do not.
    const bool may_settle = recordings_ == 1 && !refusal.inherited;
    strike(call, std::move(refusal), may_settle ? Backoff::kRefusal - 1 : Backoff::kRefusal);
    changes_arguments_ = backoff().resting() && key.change(*session_);
    if (!backoff().resting()) effect_.reset();
  }
  return result;
}

void Region::consider(const Invocation& call, const CallKey& key, Tracer& tracer, std::optional<Snapshot> before,
                      const CodeSet& expected, PyObject* result) {
  Recorder& recorder = tracer.recorder();
  if (const auto& refusal = recorder.refusal()) throw Refusal(*refusal);
  if (const auto change = key.change(*session_)) throw Refusal(*change);
  // The first call of a kind may fill a cache. A replay would not.
  if (before && tracer.cache_miss()) throw Refusal(*tracer.cache_miss());
  if (before && !before->holds()) {
    std::optional<Witness> witness = before->witness();
    const Refusal cause = effect_of(before->change(), tracer.code());
    if (witness) effect_ = std::make_shared<Effect>(Effect{key.signature(), std::move(*witness), cause});
    throw Refusal(cause);
  }

  std::optional<Site> parts_at;
  const auto agrees = [&](const Candidate& candidate) {
    return candidate.signature == key.signature() &&
           !(parts_at = difference(candidate.recording, recorder.recording()));
  };
  const auto twin = std::find_if(candidates_.begin(), candidates_.end(), agrees);
  if (before && twin != candidates_.end() && expected.contains(tracer.code())) {
    // The state is as it was, so it can be read again for only the code that ran this time.
    if (!tracer.code().contains(expected)) before.emplace(key.roots(), tracer.code());
    auto variant = std::make_shared<Variant>(key, std::move(*before), result, tracer, *session_);
    candidates_.erase(twin);
    return add(call, key, std::move(variant));
  }

  // What cannot be guarded may be why the ops differ: TorchScript, for one, changes its ops as it warms up.
  if (before && before->objection() && tracer.code().contains(expected)) throw Refusal(*before->objection());
  Refusal cause = cause_of_miss(key, parts_at ? parts_at : diverged_);
  if (candidates_.size() == kMostCandidates) candidates_.erase(candidates_.begin());
  candidates_.push_back({key.signature(), recorder.take(), std::move(tracer.code())});
  strike(call, std::move(cause), Backoff::kMiss);
  if (backoff().resting() && !before) sighted_.emplace();
}

Refusal Region::cause_of_miss(const CallKey& key, std::optional<Site> value_read_at) const {
  for (const std::shared_ptr<Variant>& variant : variants_) {
    const auto path = variant->has_signature(key.signature()) ? variant->changed_state() : std::nullopt;
    if (path) return {*path + " keeps changing between calls", "Keep it in a tensor and update that in place.", {}};
  }
  const auto needs_same_arguments = [&](const auto& v) { return v->has_signature(key.signature()) && v->needs_same_arguments(); };
  if (std::ranges::any_of(variants_, needs_same_arguments)) {
    return {"it takes the id() or the hash() of an argument, which is another object each time", "", {}};
  }
  if (value_read_at) {
    return {"its ops depend on a value that keeps changing", "Keep the value in a tensor, and choose with torch.where.",
            *value_read_at};
  }
  return {
      "its arguments or modes keep changing", "Pad inputs to a few shapes, and pass changing numbers as tensors.", {}};
}

void Region::add(const Invocation& call, const CallKey& key, std::shared_ptr<Variant> variant) {
  Refusal cause = cause_of_miss(key, diverged_);
  // A plan that was never verified has had its chance: whatever it guards changed in between.
  const auto wasted = [&](const auto& other) { return !other->is_trusted() && other->has_signature(key.signature()); };
  int cost = static_cast<int>(std::erase_if(variants_, wasted)) * Backoff::kMiss;
  std::erase_if(variants_, [](const auto& other) { return other->is_obsolete(); });
  variants_.insert(variants_.begin(), std::move(variant));
  if (variants_.size() > kMostVariants) {
    if (variants_.back()->payoff().replays() < kReplaysThatRepay) cost = Backoff::kLimit;
    variants_.pop_back();
  }
  refusal_.reset();
  sighted_.reset();
  if (cost > 0) strike(call, std::move(cause), cost);
}

void Region::strike(const Invocation& call, Refusal cause, int cost) {
  const bool gives_up = backoff().strike(cost);
  if (gives_up && is_module_type(Py_TYPE(call.target))) session_->adopt(py::handle(call.target), session_);
  if (gives_up || cost >= Backoff::kRefusal) report(call, std::move(cause));
}

void Region::report(const Invocation& call, Refusal cause) {
  if (cause.site.file < 0) cause.site = entry_;
  refusal_ = cause;
  if (session_->on_fallback.is_none()) return;
  session_->on_fallback(py::handle(call.target), cause.reason, cause.advice, respool::describe(cause.site));
}

int Region::traverse(visitproc visit, void* arg) const {
  for (const py::object& entry : sleepers_) Py_VISIT(entry.ptr());
  for (const std::shared_ptr<Variant>& variant : variants_) {
    // A collection can start while one is being erased.
    if (const int status = variant ? variant->traverse(visit, arg) : 0) return status;
  }
  return 0;
}

}  // namespace respool
