#include "frontend/region/size_plans.h"

#include <algorithm>
#include <limits>

#include "frontend/script/store_windows.h"

namespace respool {
namespace {

constexpr int64_t kReplaysThatRepayPlan = 8;
constexpr int64_t kUnrepaidPerSighting = 2;
constexpr int64_t kShortGap = 16;  // calls

// To a size's plan, the script is what the model's Python is to others.
class ScriptCall final : public PythonCall {
 public:
  ScriptCall(const PythonCall& call, ScriptRun& run, const ScriptRun::Way& way)
      : PythonCall(call.invocation, call.call_key, call.session), run_(run), way_(way) {}

  void run_eagerly() override {
    run_script(*this, run_, way_);
    result = run_.outputs();
  }

 private:
  ScriptRun& run_;
  ScriptRun::Way way_;
};

}  // namespace

void run_script(PythonCall& call, ScriptRun& run, const ScriptRun::Way& way) {
  if (call.invocation.before_eager_ops) call.invocation.before_eager_ops();
  if (!run.run_body(way)) throw ScriptFailed();
}

SizePlans::~SizePlans() {
  for (auto& entry : entries_) note_bytes(entry.second, 0);
}

void SizePlans::note_bytes(Entry& entry, int64_t bytes) {
  *bytes_of_model_ += bytes - std::exchange(entry.bytes, bytes);
}

SizePlans::Key SizePlans::key_of(const PythonCall& call, ScriptRun& run) {
  Key key = call.call_key.structure().layouts;
  for (const Register source : run.script().passed_numbers) {
    if (PyObject* value = run.values()[source].ptr(); is_number(value)) append_number(value, key);
  }
  return key;
}

std::vector<std::shared_ptr<GuardedPlan>> SizePlans::plans() const {
  std::vector<std::shared_ptr<GuardedPlan>> all;
  all.reserve(entries_.size());
  for (const auto& entry : entries_) all.push_back(entry.second.plan);
  return all;
}

// The size gets no other.
void SizePlans::drop(const Key& key, const std::shared_ptr<GuardedPlan>& plan) {
  sightings_.put(WordsHash()(key), {std::numeric_limits<int64_t>::min()});
  const auto found = entries_.find(key);
  if (found == entries_.end() || found->second.plan != plan) return;
  note_bytes(found->second, 0);
  const auto dropped = entries_.extract(found);  // freeing it can run Python
}

std::optional<SizePlans::Result> SizePlans::run(const Key& key, PythonCall& call, ScriptRun& run,
                                                const ScriptRun::Way& way, const StateGuards& guards, Leave leave) {
  if (auto plan = serve(key, call, run, way, leave)) return Result{std::move(*plan)};
  // A profile shows where a long job ends up.
  const int64_t sightings = call.session.phase == Session::Phase::Warming ? 2 : leave.sightings_that_repay;
  if (!leave.to_warm_up || call.awaits_plan || !is_due(key, sightings)) return std::nullopt;
  if (!record(key, call, run, guards)) throw ScriptFailed();
  return Result{nullptr, true};
}

std::optional<std::shared_ptr<GuardedPlan>> SizePlans::serve(const Key& key, PythonCall& call, ScriptRun& run,
                                                             const ScriptRun::Way& way, Leave leave) {
  ++calls_;
  const auto found = entries_.find(key);
  if (found == entries_.end()) return std::nullopt;
  // Other threads run whenever the GIL is released, and may drop the entry.
  found->second.last_call = calls_;
  const std::shared_ptr<GuardedPlan> plan = found->second.plan;
  const auto entry = [&] {
    const auto now = entries_.find(key);
    return now != entries_.end() && now->second.plan == plan ? &now->second : nullptr;
  };
  if (!plan->accepts_arguments(call.call_key) || (!plan->is_verified() && !leave.to_warm_up)) return std::nullopt;

  ScriptCall by_script(call, run, way);
  try {
    if (!plan->is_compiled()) plan->take_program(call);
    if (!plan->is_compiled() || (!plan->is_verified() && !plan->accepts(call.call_key))) return std::nullopt;
    const bool needs_quiet = plan->has_effects() && leave.effects != Effects::Allowed;
    if (needs_quiet && (leave.effects == Effects::Forbidden || !is_only_thread() || !call.call_key.is_current() ||
                        run.has_variable_moved())) {
      return std::nullopt;
    }
    const Scoped quiet(CallContext::current().defers_signals, needs_quiet);
    if (!plan->is_verified()) {
      if (Entry* own = entry()) note_bytes(*own, usual_bytes_ = plan->program().bytes_held());
      const Verdict verdict = plan->verify(by_script);
      if (verdict.failure) drop(key, plan);
      if (!verdict.has_diverged) return nullptr;
    } else if (plan->payoff().wants_eager_time()) {
      plan->time_eager(by_script);
      if (plan->payoff().has_failed()) drop(key, plan);
      return nullptr;
    } else if (const Outcome outcome = plan->replay(call); outcome.done()) {
      run.take_outputs(call.result);
      unrepaid_ -= plan->payoff().replays() == kReplaysThatRepayPlan;
      return plan;
    }
  } catch (const FallbackReason&) {
    drop(key, plan);
  }
  // Its ops depend on a value, which may be another in most calls.
  constexpr int64_t kFreeDivergences = 2;
  Entry* own = entry();
  if (own && ++own->divergences > kFreeDivergences + plan->payoff().replays()) {
    has_diverged_ = true;
    drop(key, plan);
  }
  return std::nullopt;
}

const SizePlans::Sightings& SizePlans::note_sighting(const Key& key) {
  const size_t hash = WordsHash()(key);
  Sightings* known = sightings_.find(hash);
  Sightings& seen = known ? *known : sightings_.put(hash, {});
  seen.gap = calls_ - std::exchange(seen.last_call, calls_);
  ++seen.count;
  return seen;
}

// A size that comes again soon is likely to keep coming, unless many such plans have yet to repay their making.
bool SizePlans::is_due(const Key& key, int64_t sightings_that_repay) {
  if (entries_.contains(key)) return false;
  const Sightings seen = note_sighting(key);
  const bool is_promising = seen.gap <= kShortGap && seen.count >= 2 + unrepaid_ / kUnrepaidPerSighting;
  return (is_promising || seen.count >= sightings_that_repay) && make_room(seen);
}

// A plan makes way only for a size that comes much more often than its own has of late.
bool SizePlans::make_room(const Sightings& newcomer) {
  constexpr int64_t kMargin = 8;
  const int64_t gap = std::max<int64_t>(newcomer.gap, std::ssize(entries_) / 4);
  while (*bytes_of_model_ + usual_bytes_ > kMaxBytes) {
    const auto oldest =
        std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_call; });
    if (oldest == entries_.end() || calls_ - oldest->second.last_call < kMargin * gap) return false;
    note_bytes(oldest->second, 0);
    sightings_.put(WordsHash()(oldest->first), {});
    const auto evicted = entries_.extract(oldest);
  }
  return true;
}

bool SizePlans::record(const Key& key, PythonCall& call, ScriptRun& run, const StateGuards& guards) {
  const Script& script = run.script();
  Recorder recorder(
      call.inputs, [&] { return script.instructions[std::min(run.stopped_at(), script.instructions.size() - 1)].site; },
      nullptr, Recorder::Source::Script);
  if (call.invocation.before_eager_ops) call.invocation.before_eager_ops();
  if (!run.run_body({.recorder = &recorder})) return false;
  recorder.stop();
  call.result = run.outputs();
  Entry entry{.last_call = calls_};
  ++unrepaid_;
  try {
    if (recorder.fallback_reason() || !guards.state().holds()) throw FallbackReason();
    // The script's guards see to the arguments' identities.
    StateGuards own(guards.shared_state(), call.arguments(), [](PyObject*) { return false; });
    entry.plan = std::make_shared<GuardedPlan>(call, std::move(own), recorder, Extents::Variable);
  } catch (const FallbackReason&) {
    drop(key, nullptr);
    return true;
  }
  const auto [place, is_new] = entries_.try_emplace(key, std::move(entry));
  if (is_new) note_bytes(place->second, usual_bytes_);
  return true;
}

}  // namespace respool
