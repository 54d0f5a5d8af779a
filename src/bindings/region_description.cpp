// What a region tells `explain`.
#include "bindings/region.h"
#include "bindings/variant.h"

namespace respool {

py::list Region::list_plans() const {
  py::list plans;
  // A copy, since Python code can run meanwhile.
  for (const std::shared_ptr<Variant>& variant : std::vector(variants_)) plans.append(variant->list_plan());
  return plans;
}

py::dict Region::describe() const {
  py::list plans;
  for (const std::shared_ptr<Variant>& variant : variants_) plans.append(variant->describe());
  py::dict description;
  description["calls"] = calls_;
  description["replayed_calls"] = replayed_calls_;
  description["recordings"] = recordings_;
  description["last_replayed"] = last_replayed_;
  description["last_share"] = session_->last_share;
  description["plans"] = plans;
  description["reason"] = refusal_ ? refusal_->reason : "";
  description["advice"] = refusal_ ? refusal_->advice : "";
  if (last_audited_) {
    description["reason"] = "the default device is being audited";
    description["advice"] = "";
  }
  description["where"] = respool::describe(refusal_ ? refusal_->site : entry_);
  return description;
}

}  // namespace respool
