#include "report/analysis/findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "report/analysis/layers.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

constexpr double kIdleShare = 0.3;   // of a call, from which on it is host-bound
constexpr double kBoundShare = 0.6;  // of a peak, from which on an op is bound by it
constexpr double kLargePart = 0.25;  // of the device's time
constexpr double kSmallPart = 0.02;
constexpr size_t kMaxOfAKind = 3;

void find_idleness(const Summary& summary, std::vector<Finding>& findings) {
  const Totals& total = summary.total;
  const double busy = total.time - summary.uploads + total.stall;
  const double call = summary.section->elapsed > 0 ? summary.section->elapsed : busy + total.gap - total.stall;
  if (busy > 0 && call - busy > kIdleShare * call) {
    findings.push_back(
        {"host_bound", "",
         fmt::format("Host-bound: no op is running for {} of {}.", share_text(call - busy, call), time_text(call))});
  }
  if (total.stall > kSmallPart * call) {
    const std::string length = summary.uploads > 0 ? ", which take " + time_text(summary.uploads) : "";
    findings.push_back(
        {"stalls", "", fmt::format("The device waits {} for uploads{}.", time_text(total.stall), length)});
  }
}

void find_bounds(const Summary& summary, std::vector<Finding>& findings) {
  double memory = 0;
  double compute = 0;
  for (const OperatorRow& row : summary.operators) {
    const Totals& total = row.total;
    if (std::max(total.memory_share(), total.compute_share()) < kBoundShare) continue;
    (total.memory_share() > total.compute_share() ? memory : compute) += total.time;
  }
  const auto add = [&](double time, std::string_view kind, std::string_view title, std::string_view peak) {
    if (time <= kLargePart * summary.total.time) return;
    findings.push_back({kind, "",
                        fmt::format("{}: {} of the device time is in ops that reach 60% or more of its {}.", title,
                                    share_text(time, summary.total.time), peak)});
  };
  add(memory, "memory_bound", "Memory-bound", "bandwidth");
  add(compute, "compute_bound", "Compute-bound", "matmul rate");
}

// A trace without shapes has no FLOPs at all, which needs no words.
void find_unknown_flops(const Summary& summary, std::vector<Finding>& findings) {
  constexpr std::array<std::string_view, kUnknownFlopsNames.size()> kCauses = {
      "", "the trace lacks their shapes", "the trace lacks their strides and other arguments, as before torch 2.1",
      "respool has no formula for them", "they ran outside of any op, as in a CUDA graph"};
  if (summary.total.uncounted_ops == 0) return;
  std::map<UnknownFlops, std::pair<Name, double>> causes;  // with an example and the time
  for (const Event& event : summary.section->events) {
    if (event.unknown_flops == UnknownFlops::No) continue;
    causes.try_emplace(event.unknown_flops, event.name, 0).first->second.second += event.duration;
  }
  for (const auto& [cause, ops] : causes) {
    if (summary.total.flops == 0 && (cause == UnknownFlops::Shapes || cause == UnknownFlops::Op)) continue;
    findings.push_back({"unknown_flops", "",
                        fmt::format("FLOPs are not known for {} of ops such as {}: {}. No sum with them is given.",
                                    time_text(ops.second / static_cast<double>(summary.section->calls)),
                                    shortened(*ops.first, 60), kCauses[static_cast<size_t>(cause)])});
  }
}

void find_slow_layers(const Report& report, const Summary& summary, std::vector<Finding>& findings) {
  const std::vector<SlowLayer> slow = slow_layers(report, summary);
  for (const SlowLayer& layer : std::span(slow).first(std::min(slow.size(), kMaxOfAKind))) {
    const std::string& path = report.scopes[layer.scope].path;
    findings.push_back(
        {"slow_layer", path,
         fmt::format("{} takes {}, {:.1f}x the median of the {} layers in its list, over {} samples.", path,
                     time_text(layer.time), layer.time / layer.usual_time, layer.layers, layer.samples)});
  }
}

// The modules that fall back for one cause: the one that has it, and those around it or like it.
struct Cause {
  const Fallback* innermost;
  size_t others = 0;
  Totals cost;
};

std::vector<Cause> causes_of(const Report& report, const Summary& summary) {
  std::vector<Cause> causes;
  std::map<std::string_view, size_t> by_module;
  std::map<std::string, size_t> by_text;
  for (const Fallback& fallback : report.fallbacks) {
    // A reason names what changes by its path from the module, which ends alike for all of them.
    const std::string ending = fallback.reason.substr(fallback.reason.rfind('.') + 1);
    const auto [place, is_new] = by_text.try_emplace(ending, causes.size());
    if (is_new) causes.push_back({&fallback});
    Cause& cause = causes[by_module[fallback.module] = place->second];
    cause.others += !is_new;
    if (fallback.module.starts_with(cause.innermost->module)) cause.innermost = &fallback;
  }
  // An eager op is charged to the innermost module that fell back.
  for (const OperatorRow& row : summary.operators) {
    ScopeId scope = row.sample->fallback ? row.sample->scope : kNoScope;
    while (scope != kNoScope && !by_module.contains(report.scopes[scope].path)) scope = report.scopes[scope].parent;
    if (scope != kNoScope) causes[by_module[report.scopes[scope].path]].cost.add(row.total);
  }
  std::ranges::stable_sort(causes, std::greater(), [](const Cause& cause) { return cause.cost.time + cause.cost.gap; });
  return causes;
}

void find_fallbacks(const Report& report, const Summary& summary, std::vector<Finding>& findings) {
  if (summary.section->name != "replay") return;
  const std::vector<Cause> causes = causes_of(report, summary);
  for (size_t i = 0; i < std::min(causes.size(), kMaxOfAKind); ++i) {
    const auto& [fallback, others, cost] = causes[i];
    const std::string place = fallback->where.empty() ? "" : fmt::format(" ({})", file_name(fallback->where));
    const std::string subject =
        others == 0 ? "Its" : fmt::format("So {} {} more. Their", others == 1 ? "does" : "do", others);
    findings.push_back({"fallback", fallback->module,
                        fmt::format("{} runs eager: {}{}. {} eager ops take {}, with {} of gaps.",
                                    fallback->module.empty() ? "The model" : fallback->module, fallback->reason, place,
                                    subject, time_text(cost.time), time_text(cost.gap))});
  }
  if (causes.size() > kMaxOfAKind || (causes.empty() && summary.fallback > kSmallPart * summary.total.time)) {
    findings.push_back(
        {"fallback", "", fmt::format("In all, {} of ops run outside a plan.", time_text(summary.fallback))});
  }
}

}  // namespace

std::vector<Finding> findings_of(const Report& report, const Summary& summary) {
  std::vector<Finding> findings;
  if (const int64_t dropped = summary.section->dropped) {
    findings.push_back(
        {"dropped_events", "", fmt::format("The profiler dropped {} events, so the times are too low.", dropped)});
  }
  find_idleness(summary, findings);
  find_bounds(summary, findings);
  find_unknown_flops(summary, findings);
  find_slow_layers(report, summary, findings);
  find_fallbacks(report, summary, findings);
  return findings;
}

}  // namespace respool::report
