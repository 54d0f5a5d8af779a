#pragma once

#include "frontend/region/guarded_plan.h"

namespace respool {

// Spares a region that has fallen back the recordings that would fail again. A recording costs several eager calls, and
// its submodules cannot replay during it.
class RetryFilter {
 public:
  // Call it after a recording that ended in a fallback. `changes_arguments` is for changes that are no edits.
  void note_fallback(bool starts_cooldown, bool changes_arguments);
  // The recording fell back because the call mutated the state that the check finds.
  void note_mutation(const Signature& signature, MutationCheck mutation_check, const FallbackReason& cause);
  // The region has fallen back because its arguments keep changing.
  void wait_for_a_repeat() { seen_.emplace(); }
  void note_plan() { seen_.reset(); }

  // Runs the call eagerly to see if it still mutates its arguments or its state. False if that is not in question,
  // and nothing has run.
  bool check_mutations(PythonCall& call, RegionPlans& plans);

  // True if the call is not to be recorded, because its kind has not come before. `on_too_many` is then called for
  // every few such kinds.
  bool is_first_of_its_kind(const Signature& signature, const RegionPlans& plans,
                            c10::function_ref<void()> on_too_many);

 private:
  struct Mutation {
    Signature signature;
    MutationCheck mutation_check;
    FallbackReason cause;
  };

  void check_arguments(PythonCall& call, RegionPlans& plans);
  bool check_state(PythonCall& call, RegionPlans& plans);

  bool changes_arguments_ = false;
  std::shared_ptr<const Mutation> mutation_;
  std::optional<std::vector<Signature>> seen_;
};

}  // namespace respool
