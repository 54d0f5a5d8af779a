#include "dispatch/registry.h"

#include <algorithm>

namespace respool {

Registry& Registry::global() {
  static auto* const registry = new Registry;  // threads may outlive the statics
  return *registry;
}

void Registry::add(int kernel, Offer offer, Contract contract) {
  const std::lock_guard lock(mutex_);
  changed(contract.precision);
  implementations_.insert(implementations_.begin(), {kernel, offer, std::move(contract), {}});
}

void Registry::demote(int implementation, Processor processor, Precision missed) {
  const std::lock_guard lock(mutex_);
  for (Implementation& known : implementations_) {
    if (known.offer.implementation != implementation) continue;
    known.misses.emplace_back(processor, missed);
    changed(known.contract.precision);
  }
}

void Registry::changed(Precision claim) {
  for (auto precision = static_cast<size_t>(claim); precision < versions_.size(); ++precision) ++versions_[precision];
}

std::vector<Offer> Registry::offers(int kernel, const Demand& demand, const Policy& policy) const {
  std::vector<Offer> found;
  const auto consider = [&](Offer offer, const Contract& contract) {
    const std::optional<Precision> precision = eligible_as(contract, demand);
    if (precision && *precision <= policy.precision && policy.rank(offer.family) &&
        policy.rank(offer.family) < policy.rank(kPytorch)) {
      found.push_back(offer);
    }
  };
  const auto rules_out = [&](const auto& miss) {
    return miss.first == demand.processor && policy.precision <= miss.second;
  };
  const std::lock_guard lock(mutex_);
  for (const Implementation& known : implementations_) {
    if (known.kernel == kernel && std::ranges::none_of(known.misses, rules_out)) consider(known.offer, known.contract);
  }
  consider({kNative}, {});
  std::ranges::stable_sort(found, {}, [&](const Offer& offer) { return policy.rank(offer.family); });
  found.push_back({kPytorch});
  return found;
}

void Registry::append_key(const Policy& policy, std::vector<int64_t>& key) const {
  const auto precision = static_cast<size_t>(policy.precision);
  key.insert(key.end(), {static_cast<int64_t>(precision), versions_[precision].load(), std::ssize(policy.families)});
  key.insert(key.end(), policy.families.begin(), policy.families.end());
}

bool Registry::is_first_choice(int kernel, Family family, Precision precision) {
  const std::lock_guard lock(mutex_);
  return chosen_.emplace(kernel, family, precision).second;
}

}  // namespace respool
