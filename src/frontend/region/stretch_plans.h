#pragma once

#include "frontend/region/size_plans.h"

namespace respool {

// The plans of a script whose values, branches or sizes change from call to call. Each stretch is planned as a function
// of its inputs, so a run that takes another branch has lost no work.
class StretchPlans {
 public:
  explicit StretchPlans(std::vector<Stretch> stretches) : stretches_(std::move(stretches)), plans_(stretches_.size()) {}

  bool empty() const { return stretches_.empty(); }

  // Runs the rest of the body. The result has the longest plan that has replayed. Throws ScriptFailed.
  SizePlans::Result run(PythonCall& call, ScriptRun& run, const ScriptRun::Way& way, const StateGuards& guards,
                        bool may_warm_up);

  // True if most ops are in stretches that have, or are getting, a plan for some size.
  bool cover_most_ops() const;

  std::vector<std::shared_ptr<GuardedPlan>> plans() const;

 private:
  std::vector<Stretch> stretches_;
  std::vector<std::unique_ptr<SizePlans>> plans_;  // by stretch; null until it has run
};

}  // namespace respool
