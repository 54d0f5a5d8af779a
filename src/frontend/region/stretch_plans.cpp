#include "frontend/region/stretch_plans.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace respool {
namespace {

std::optional<SizePlans::Result> run_stretch(const Stretch& stretch, SizePlans& plans, const PythonCall& whole,
                                             ScriptRun& run, const ScriptRun::Way& way, const StateGuards& guards,
                                             bool may_warm_up) {
  SizePlans::Key key;
  std::vector<py::object> tensors;
  for (const Register source : stretch.inputs) {
    const py::object& value = run.values()[source];
    is_number(value.ptr()) ? append_number(value.ptr(), key) : tensors.push_back(value);
  }
  const py::object arguments = make_sequence(&PyTuple_Type, tensors);
  const Invocation invocation{whole.invocation.target, arguments.ptr(), nullptr, nullptr};
  const CallKey call_key(invocation);
  PythonCall call(invocation, call_key, whole.session);
  if (call_key.arguments().fallback_reason) return std::nullopt;
  key.insert(key.end(), call.key().words.begin(), call.key().words.end());
  // A later branch may fail, and a plan's effects could not be undone then.
  return plans.run(key, call, run, way, guards, {.to_warm_up = may_warm_up, .effects = SizePlans::Effects::Forbidden});
}

}  // namespace

SizePlans::Result StretchPlans::run(PythonCall& call, ScriptRun& run, const ScriptRun::Way& way,
                                    const StateGuards& guards, bool may_warm_up) {
  SizePlans::Result all;
  // A signal's handler can raise in a plan, which knows nothing of the stretches before it.
  auto undo = c10::make_scope_exit([&] { run.undo(); });
  for (size_t i = 0; i < plans_.size(); ++i) {
    const Stretch& stretch = stretches_[i];
    if (stretch.end <= run.start()) continue;
    run.aim_at(stretch);
    if (stretch.may_have_plan && !plans_[i]) plans_[i] = std::make_unique<SizePlans>(call.session);
    auto result = plans_[i] ? run_stretch(stretch, *plans_[i], call, run, way, guards, may_warm_up) : std::nullopt;
    if (!result) {
      run_script(call, run, way);
      continue;
    }
    all.has_recorded |= result->has_recorded;
    if (result->plan && (!all.plan || result->plan->op_count() > all.plan->op_count()))
      all.plan = std::move(result->plan);
  }
  undo.release();
  return all;
}

bool StretchPlans::cover_most_ops() const {
  int64_t lead = 0;
  for (size_t i = 0; i < plans_.size(); ++i)
    lead += plans_[i] && !plans_[i]->empty() ? stretches_[i].ops : -stretches_[i].ops;
  return lead > 0;
}

std::vector<std::shared_ptr<GuardedPlan>> StretchPlans::plans() const {
  std::vector<std::shared_ptr<GuardedPlan>> all;
  for (const std::unique_ptr<SizePlans>& each : plans_) {
    if (each) std::ranges::copy(each->plans(), std::back_inserter(all));
  }
  return all;
}

}  // namespace respool
