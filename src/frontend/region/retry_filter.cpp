#include "frontend/region/retry_filter.h"

#include <algorithm>

namespace respool {

void RetryFilter::note_fallback(bool starts_cooldown, bool changes_arguments) {
  changes_arguments_ = starts_cooldown && changes_arguments;
  if (!starts_cooldown) mutation_.reset();
}

void RetryFilter::note_mutation(const Signature& signature, MutationCheck mutation_check, const FallbackReason& cause) {
  mutation_ = std::make_shared<Mutation>(Mutation{signature, std::move(mutation_check), cause});
}

bool RetryFilter::check_mutations(PythonCall& call, RegionPlans& plans) {
  if (!changes_arguments_) return check_state(call, plans);
  check_arguments(call, plans);
  return true;
}

void RetryFilter::check_arguments(PythonCall& call, RegionPlans& plans) {
  call.call_key.remember();
  call.result = call.invocation.run_python();
  std::optional<FallbackReason> change;
  if (!call.call_key.edits(call.session)) change = call.call_key.change(call.session);
  changes_arguments_ = change.has_value();
  if (change) plans.penalize(call, std::move(*change), Backoff::kLimit);
}

bool RetryFilter::check_state(PythonCall& call, RegionPlans& plans) {
  if (!mutation_ || mutation_->signature != call.key()) return false;
  const std::shared_ptr<const Mutation> mutation = std::exchange(mutation_, nullptr);
  const auto before = mutation->mutation_check.read(call.call_key.roots());
  if (!before) return false;
  call.result = call.invocation.run_python();
  const auto after = mutation->mutation_check.read(call.call_key.roots());
  if (after && MutationCheck::differ(*before, *after)) {
    mutation_ = mutation;
    plans.penalize(call, mutation->cause, Backoff::kFallback);
  }
  return true;
}

bool RetryFilter::is_first_of_its_kind(const Signature& signature, const RegionPlans& plans,
                                       c10::function_ref<void()> on_too_many) {
  if (!seen_ || std::ranges::count(*seen_, signature) > 0 ||
      std::ranges::count(plans.first_recordings(), signature, &RegionPlans::FirstRecording::key) > 0 ||
      std::ranges::any_of(plans.plans(), [&](const auto& plan) { return plan->key() == signature; })) {
    return false;
  }
  seen_->push_back(signature);
  if (seen_->size() == kMaxFirstRecordings) {
    seen_->clear();
    on_too_many();
  }
  return true;
}

}  // namespace respool
