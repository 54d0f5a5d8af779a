#include "frontend/region/region_description.h"

#include <pybind11/stl.h>

namespace respool {
namespace {

using namespace py::literals;

py::list describe_trials(const FailedTrials& failed) {
  py::list trials;
  for (const FailedTrial& trial : failed) {
    trials.append(py::dict("op"_a = trial.op, "dtype"_a = trial.dtype, "device"_a = torch_device(trial.device).str(),
                           "where"_a = describe(Site{.file = trial.file, .line = trial.line})));
  }
  return trials;
}

py::dict describe_plan(const GuardedPlan& plan) {
  const PlanStats stats = plan.stats();
  const GuardedPlan::GuardStats& guards = plan.guard_stats();
  py::list kernels;
  for (const PlanStats::FusedKernel& kernel : stats.kernels) {
    py::list ops;
    for (const std::string& name : kernel.ops) ops.append(name);
    kernels.append(py::make_tuple(kernel.name, ops, kernel.launches));
  }
  py::dict algorithms;
  for (const auto& [name, launches] : stats.algorithms) algorithms[name.c_str()] = launches;
  return py::dict(
      "algorithms"_a = algorithms, "precision"_a = static_cast<int>(stats.precision),
      "guard_us"_a = guards.time.median(), "late_guard_us"_a = guards.late_time.median(),
      "speculative_launches"_a = guards.speculative_launches, "trusted"_a = stats.is_verified,
      "graph"_a = stats.uses_graph, "graph_problem"_a = stats.graph_problem, "fusion_problem"_a = stats.fusion_problem,
      "failed_trials"_a = describe_trials(plan.program().failed_trials()), "ops"_a = stats.ops, "steps"_a = stats.steps,
      "kernels"_a = kernels, "replays"_a = stats.replays, "eager_us"_a = stats.eager_us,
      "of_script"_a = plan.is_of_script(), "replay_us"_a = stats.replay_us, "scratch_bytes"_a = stats.scratch_bytes,
      "state_bytes"_a = stats.state_bytes, "unwatched_objects"_a = guards.unwatched_objects);
}

py::dict describe_script(const GuardedScript& script) {
  return py::dict("runs"_a = script.runs(), "ops"_a = script.script().op_count, "fused_runs"_a = script.fused_runs(),
                  "steady_runs"_a = script.steady_runs(), "continued_runs"_a = script.continued_runs(),
                  "failed_trials"_a = describe_trials(FailedTrials(script.failed_trials())),
                  "varies"_a = script.variation().names());
}

}  // namespace

py::dict describe_fallback(const FallbackReason& cause, Site first_line) {
  const Advice& advice = cause.advice;
  return py::dict(
      "reason"_a = cause.reason, "where"_a = describe(cause.site), "first_line"_a = describe(first_line),
      "is_inherited"_a = cause.inherited,
      "advice"_a = py::dict("code"_a = advice.code, "arguments"_a = advice.arguments, "program"_a = advice.program));
}

// These go through copies of the list of plans, since Python code can run meanwhile.

py::dict describe_region(const Region& region) {
  py::list plans;
  for (const auto& plan : region.compiled_plans()) plans.append(describe_plan(*plan));
  py::list scripts;
  for (const auto& script : std::vector(region.scripts().scripts())) scripts.append(describe_script(*script));
  const std::optional<FallbackReason> obstacle = region.scripts().obstacle();
  const bool is_scripted = region.scripts().took_last_call() && !region.scripts().last_plan();
  const auto is_coming = [](const auto& plan) { return !plan->is_compiled(); };
  const RegionStats stats = region.plans().stats;
  const FallbackReason reason =
      region.audited_last_call() ? FallbackReason{"the default device is being audited", "", region.first_line(), true}
                                 : stats.reason.value_or(FallbackReason{.site = region.first_line()});
  return py::dict("calls"_a = stats.calls, "replayed_calls"_a = stats.replayed_calls, "recordings"_a = stats.recordings,
                  "last_replayed"_a = stats.last_replayed, "last_share"_a = region.session()->last_share,
                  "plans"_a = plans, "scripts"_a = scripts, "last_scripted"_a = is_scripted,
                  "parts_are_slower"_a = region.are_parts_slower(),
                  "is_compiling"_a = std::ranges::any_of(region.plans().plans(), is_coming),
                  "script_obstacle"_a = obstacle ? obstacle->reason : "",
                  "script_obstacle_where"_a = obstacle ? describe(obstacle->site) : "",
                  **describe_fallback(reason, region.first_line()));
}

py::list list_plans_of(const Region& region) {
  py::list plans;
  for (const auto& plan : region.compiled_plans()) {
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
