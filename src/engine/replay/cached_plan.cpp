#include "engine/replay/cached_plan.h"

#include <algorithm>
#include <map>

#include "engine/aten/aten_call.h"
#include "engine/lower/exactness.h"
#include "engine/profile/notes.h"
#include "engine/profile/profile.h"
#include "engine/replay/background_program.h"
#include "engine/weights/device_budget.h"

namespace respool {
namespace {

std::vector<PlanStats::FusedKernel> fused_kernels_of(const Plan& plan) {
  std::map<std::pair<std::vector<std::string>, std::string>, int64_t> launches;  // by ops and name
  for (const Step& step : plan.steps) {
    if (!step.kernel) continue;
    std::vector<std::string> ops;
    for (int op : step.kernel->ops) ops.push_back(plan.tape.ops[op].name.substr(0, plan.tape.ops[op].name.find('.')));
    ++launches[{ops, fused_name(*step.kernel, plan.tape)}];
  }
  std::vector<PlanStats::FusedKernel> kernels;
  kernels.reserve(launches.size());
  for (const auto& [kernel, count] : launches) kernels.push_back({kernel.second, kernel.first, count});
  return kernels;
}

std::map<std::string, int64_t> algorithms_of(const Plan& plan) {
  std::map<std::string, int64_t> launches;
  for (const Step& step : plan.steps) {
    const std::string_view name = algorithm_name(plan.tape.ops[step.op]);
    if (!name.empty() && !step.kernel) ++launches[std::string(name)];
  }
  return launches;
}

}  // namespace

void CachedPlan::compile(PlannedCall& call, Recording recording, int64_t op_count, Planning planning) {
  op_count_ = op_count;
  planning_ = std::move(planning);
  // Ranks that chose other kernels could come to other decisions, and a budget has no room to compare two plans.
  const auto communicates = [](const Op& op) { return op.traits.collective; };
  if (planning_.device_budget || std::ranges::any_of(recording.tape.ops, communicates))
    planning_.precision = Precision::Exact;
  if (std::ranges::any_of(accelerators_of(recording.tape), &Device::is_cuda)) {
    const bool tries = planning_.tuning_time == TuningTime::AtOnce && planning_.precision == Precision::Exact;
    planning_.options =
        options_for({form_from_environment(), Precision::Exact, tries ? Tuning::Trials::All : Tuning::Trials::None,
                     planning_.options.extents, planning_.device_budget});
  }
  if (planning_.in_background && has_room_in_background(recording.tape)) {
    pending_ = make_program_in_background(std::move(recording), planning_.options);
    return;
  }
  adopt(call, [&] {
    DeviceBudget* budget = planning_.device_budget.get();
    const bool has_room = !budget || budget->budget().make_room(trial_bytes(recording.tape), 0);
    return Program(std::move(recording), planning_.options,
                   has_room ? "" : "the budget has no room to check the fused kernels");
  });
}

void CachedPlan::take_program(PlannedCall& call) {
  if (pending_ && pending_->is_lost()) throw FallbackReason{"the process forked while it was being planned", "", {}};
  if (!pending_ || !pending_->is_done()) return;
  Pending<Program> done = *std::exchange(pending_, std::nullopt);
  adopt(call, [&] {
    Program program = done.take();
    program.run_prologue();
    return program;
  });
}

Replayer::Pace CachedPlan::pace() const {
  using enum Replayer::Pace;
  return !planning_.in_background ? AtOnce : planning_.options.extents == Extents::Variable ? Untimed : WhenRepaid;
}

void CachedPlan::adopt(PlannedCall& call, c10::function_ref<Program()> make_program) {
  std::unique_ptr<Replayer> made;
  try {
    call.unlocked([&] {
      made = std::make_unique<Replayer>(make_program(), call.inputs, planning_.pools, planning_.device_budget, pace());
    });
  } catch (const std::exception& error) {
    throw FallbackReason{"planning failed: " + summary_of(error), "", {}};
  }
  replayer_ = replayers_.emplace_back(std::move(made)).get();
  if (program().has_hidden_aliases(call.inputs)) {
    throw FallbackReason{"it writes in place, and two of its tensors share memory through NumPy or DLPack", "", {}};
  }
  plan_next_tuning();
}

PlanOptions CachedPlan::options_for(Tuning tuning) {
  PlanOptions options = planning_.options;
  options.tuner = tuner_ = std::make_shared<TrialTuner>(std::move(tuning));
  return options;
}

void CachedPlan::plan_next_tuning() {
  if (tuner_) retuning_ = next_tuning(*tuner_, planning_.precision, planning_.tuning_time);
}

bool CachedPlan::wants_tuning() const {
  const bool is_due =
      tuned_ ? !tuned_->is_lost() && tuned_->is_done() : retuning_ && payoff_.replays() >= retuning_->replays;
  return is_due && !(planning_.tuning_time == TuningTime::WhenRepaid && Profile::current());
}

// The recording is planned again, in the background if that is allowed.
void CachedPlan::tune(PlannedCall& call) {
  if (std::optional<Pending<Program>> done = std::exchange(tuned_, std::nullopt)) {
    return adopt_tuned(call, [&] {
      Program program = done->take();
      program.run_prologue();
      return program;
    });
  }
  const Recording& recording = replayers_[0]->program().recording();
  const PlanOptions options = options_for(std::exchange(retuning_, std::nullopt).value().tuning);
  if (!planning_.in_background) return adopt_tuned(call, [&] { return Program(recording, options); });
  if (has_room_in_background(recording.tape)) tuned_ = make_program_in_background(recording, options);
}

// The program takes over if a dry run gives what the verified one gives.
void CachedPlan::adopt_tuned(PlannedCall& call, c10::function_ref<Program()> make_program) {
  const Program& verified = replayers_[0]->program();
  const Precision precision = tuner_->tuning().precision;
  const Replayer& current = replayer();
  std::unique_ptr<Replayer> made;
  bool has_failed = true;
  try {
    call.unlocked([&] {
      Program program = make_program();
      const bool differs = differ_in_kernels(current.program(), program);
      has_failed = differs && !can_replace(verified, program, call.inputs, precision);
      if (!differs || has_failed) return;
      const bool had_timed_graph = current.uses_graph() && pace() == Replayer::Pace::WhenRepaid;
      made = std::make_unique<Replayer>(std::move(program), call.inputs, planning_.pools, nullptr,
                                        had_timed_graph ? Replayer::Pace::AtOnce : pace());
    });
  } catch (const std::exception&) {  // such as a lack of memory: the plan in use stays
  }
  if (made) {
    replayer_ = replayers_.emplace_back(std::move(made)).get();
    precision_ = precision;
  }
  if (has_failed && (precision == Precision::Exact || precision_ != Precision::Exact)) return;
  if (has_failed) planning_.precision = Precision::Exact;  // whose kernels may still gain
  plan_next_tuning();
}

bool CachedPlan::is_obsolete() const {
  return is_compiled() && std::ranges::any_of(program().sources(),
                                              [](const ExternalBuffer& s) { return s.address && s.state.expired(); });
}

Outcome CachedPlan::run(PlannedCall& call, c10::function_ref<void(Frame&)> build_result) {
  if (wants_tuning()) tune(call);
  Replayer& current = replayer();
  Frame frame = current.program().frame(call.inputs);
  const bool is_timed = payoff_.wants_replay_time();
  Outcome outcome;
  call.unlocked([&] {
    outcome = current.run(frame);
    if (is_timed && outcome.done()) program().wait();
  });
  if (!outcome.done()) return outcome;
  build_result(frame);
  count_replay(call, is_timed);
  return outcome;
}

void CachedPlan::count_replay(const PlannedCall& call, bool has_waited) {
  payoff_.replayed(std::max(call.clock.microseconds(), has_waited ? 0 : replayer().device_time()));
}

double CachedPlan::run_timed(PlannedCall& call) const {
  const auto wait = [&] { call.unlocked([&] { program().wait(); }); };
  wait();
  const Stopwatch watch;
  call.run_eagerly();
  wait();
  return watch.microseconds();
}

Verdict CachedPlan::verify(PlannedCall& call, c10::function_ref<bool(Frame&)> compare, CollectiveLog* log) {
  const auto within_budget = [&](c10::function_ref<void()> dry_run) {
    call.unlocked([&] {
      TORCH_CHECK(replayer().make_room_for_dry_run(), "the budget has no room to verify it");
      dry_run();
    });
  };
  // A call that is recorded for its log says nothing of eager's time.
  const auto run_reference = [&] { log ? call.run_eagerly() : payoff_.verified(run_timed(call)); };
  Verdict verdict = respool::verify(program(), call.inputs, run_reference, compare, within_budget, log);
  is_verified_ = verdict.has_passed();
  return verdict;
}

PlanStats CachedPlan::stats() const {
  const Plan& plan = program().plan();
  return {.is_verified = is_verified_,
          .uses_graph = replayer().uses_graph(),
          .graph_problem = replayer().graph_problem(),
          .fusion_problem = program().fusion_problem(),
          .ops = op_count_,
          .steps = std::ssize(plan.steps),
          .kernels = fused_kernels_of(plan),
          .algorithms = algorithms_of(plan),
          .precision = precision_,
          .replays = payoff_.replays(),
          .eager_us = payoff_.eager_time(),
          .replay_us = payoff_.replay_time(),
          .scratch_bytes = peak_scratch(plan),
          .state_bytes = state_bytes(plan.tape)};
}

}  // namespace respool
