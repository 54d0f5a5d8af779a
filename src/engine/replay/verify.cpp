#include "engine/replay/verify.h"

#include "engine/replay/dry_run.h"

namespace respool {

Verdict verify(const Program& program, std::span<const Input> inputs, c10::function_ref<void()> run_reference,
               c10::function_ref<bool(Frame&)> compare, Unlocked unlocked, CollectiveLog* log) {
  std::optional<DryRun> dry_run;
  Outcome outcome;
  const auto attempt = [&](c10::function_ref<void()> work) {
    try {
      unlocked(work);
    } catch (const std::exception& error) {
      outcome = {Outcome::Kind::Failed, {}, summary_of(error)};
    }
    if (!outcome.done()) dry_run.reset();
  };
  attempt([&] {
    dry_run.emplace(program, inputs);
    if (!log) outcome = dry_run->run();
  });
  if (outcome.kind == Outcome::Kind::Diverged) return {.has_diverged = true};
  run_reference();
  if (dry_run && log) attempt([&] { outcome = dry_run->run(log); });
  if (outcome.kind == Outcome::Kind::Diverged) return {.failure = other_bits()};
  if (!dry_run) return {.failure = FallbackReason{"its plan failed: " + outcome.error, "", outcome.site}};
  try {
    if (compare(dry_run->results()) && dry_run->matches_real_state()) return {};
  } catch (const FallbackReason& fallback_reason) {
    return {.failure = fallback_reason};
  } catch (const c10::Error& error) {
    return {.failure = FallbackReason{"checking its plan failed: " + summary_of(error), "", {}}};
  }
  return {.failure = other_bits()};
}

FallbackReason other_bits() {
  return {
      "a replay gave other bits than eager: an op is not deterministic, reads memory that no op wrote, or gave another "
      "NaN",
      Advice::for_program("Try torch.use_deterministic_algorithms(True)."),
      {}};
}

}  // namespace respool
