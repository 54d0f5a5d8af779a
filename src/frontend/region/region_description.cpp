#include "frontend/region/region_description.h"

namespace respool {
namespace {

using namespace py::literals;

py::dict describe_plan(const GuardedPlan& plan) {
  const PlanStats stats = plan.stats();
  const GuardedPlan::GuardStats& guards = plan.guard_stats();
  py::list kernels;
  for (const PlanStats::FusedKernel& kernel : stats.kernels) {
    py::list ops;
    for (const std::string& name : kernel.ops) ops.append(name);
    kernels.append(py::make_tuple(kernel.name, ops, kernel.launches));
  }
  return py::dict("guard_us"_a = guards.time.median(), "late_guard_us"_a = guards.late_time.median(),
                  "speculative_launches"_a = guards.speculative_launches, "trusted"_a = stats.is_verified,
                  "graph"_a = stats.uses_graph, "graph_problem"_a = stats.graph_problem,
                  "fusion_problem"_a = stats.fusion_problem, "ops"_a = stats.ops, "steps"_a = stats.steps,
                  "kernels"_a = kernels, "replays"_a = stats.replays, "eager_us"_a = stats.eager_us,
                  "replay_us"_a = stats.replay_us, "scratch_bytes"_a = stats.scratch_bytes,
                  "state_bytes"_a = stats.state_bytes);
}

}  // namespace

// These go through copies of the list of plans, since Python code can run meanwhile.

py::dict describe_region(const Region& region) {
  py::list plans;
  for (const auto& plan : std::vector(region.plans().plans())) plans.append(describe_plan(*plan));
  const RegionStats stats = region.plans().stats;
  const FallbackReason reason = region.audited_last_call()
                                    ? FallbackReason{"the default device is being audited", "", {}}
                                    : stats.reason.value_or(FallbackReason{});
  return py::dict("calls"_a = stats.calls, "replayed_calls"_a = stats.replayed_calls, "recordings"_a = stats.recordings,
                  "last_replayed"_a = stats.last_replayed, "last_share"_a = region.session()->last_share,
                  "plans"_a = plans, "reason"_a = reason.reason, "advice"_a = reason.advice,
                  "where"_a = describe(stats.reason ? stats.reason->site : region.first_line()));
}

py::list list_plans_of(const Region& region) {
  py::list plans;
  for (const auto& plan : std::vector(region.plans().plans())) {
    py::list files;
    for (const ListedFile& file : plan->program().list([](Site site) { return describe(site); })) {
      files.append(
          py::make_tuple(file.name, owned(PyUnicode_DecodeUTF8(file.text.data(), std::ssize(file.text), "replace"))));
    }
    plans.append(files);
  }
  return plans;
}

}  // namespace respool
