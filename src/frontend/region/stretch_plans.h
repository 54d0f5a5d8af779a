#pragma once

#include "frontend/region/size_plans.h"

namespace respool {

// The plans of a script whose values or branches change from call to call. Each stretch is planned as a function of its
// inputs, so a run that takes another branch has lost no work.
class StretchPlans {
 public:
  explicit StretchPlans(const Script& script) : plans_(script.stretches.size()) {}

  // Runs the rest of the body. The result has the longest plan that has replayed. Throws ScriptFailed.
  SizePlans::Result run(PythonCall& call, ScriptRun& run, const ScriptRun::Way& way, const StateGuards& guards,
                        bool may_warm_up);

  std::vector<std::shared_ptr<GuardedPlan>> plans() const;

 private:
  std::vector<std::unique_ptr<SizePlans>> plans_;  // by stretch; null until it has run
};

}  // namespace respool
