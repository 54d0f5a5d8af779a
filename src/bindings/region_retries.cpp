// How a region that has given up finds out, without a recording, that it would be refused again.
#include <algorithm>

#include "bindings/region.h"
#include "bindings/variant.h"

namespace respool {

// Whether it still changes its arguments shows without a recording, and so without its parts standing aside.
py::object Region::check_arguments(const Invocation& call, const CallKey& key) {
  py::object result = call.run_python();
  std::optional<Refusal> change = key.change(*session_);
  changes_arguments_ = change.has_value();
  if (change) strike(call, std::move(*change), Backoff::kLimit);
  return result;
}

// So does whether it still changes the same state. Null if Python has not run.
py::object Region::check_effect(const Invocation& call, const CallKey& key) {
  if (!effect_ || effect_->signature != key.signature()) return {};
  std::shared_ptr<const Effect> effect = std::exchange(effect_, nullptr);
  const auto before = effect->witness.read(key.roots());
  if (!before) return {};
  py::object result = call.run_python();
  const auto after = effect->witness.read(key.roots());
  if (after && Witness::differ(*before, *after)) {
    effect_ = effect;
    strike(call, effect->cause, Backoff::kRefusal);
  }
  return result;
}

// After giving up on its arguments, it records only a kind of call that comes a second time.
bool Region::is_first_sight(const Invocation& call, const CallKey& key) {
  const Signature& signature = key.signature();
  if (!sighted_ || std::ranges::count(*sighted_, signature) > 0 ||
      std::ranges::count(candidates_, signature, &Candidate::signature) > 0 ||
      std::ranges::any_of(variants_, [&](const auto& variant) { return variant->has_signature(signature); })) {
    return false;
  }
  sighted_->push_back(signature);
  if (sighted_->size() == kMostCandidates) {
    sighted_->clear();
    strike(call, cause_of_miss(key, std::nullopt), Backoff::kLimit);
  }
  return true;
}

}  // namespace respool
