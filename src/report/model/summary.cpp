#include "report/model/summary.h"

#include <algorithm>
#include <tuple>

#include "report/io/text.h"

namespace respool::report {
namespace {

std::string_view category_of(const Event& event) {
  const std::string name = lowered(*event.name);
  if (event.kind == Event::Kind::Upload) return "upload";
  if (name.starts_with("fused")) return "fused";
  if (has_any(name, {"attention", "sdpa", "scaleddotproduct", "scaled_dot_product", "flash", "fmha"}))
    return "attention";
  if (has_any(name, {"conv"}) && !has_any(name, {"convert"})) return "convolution";
  if (has_any(name, {"matmul", "gemm", "nvjet", "::linear", "::mm", "bmm", "addmm"})) return "matmul";
  if (has_any(name, {"allgather", "reducescatter", "allreduce", "alltoall", "nccl"})) return "collective";
  if (has_any(name, {"copy", "memcpy", "memset", "shard", "halo", "move", "clone", "contiguous"}))
    return "data movement";
  if (has_any(name, {"reshape", "transpose", "permute", "slice", "concat", "::cat", "tilize", "pad", "repeat"}))
    return "layout";
  return "other compute";
}

}  // namespace

void Totals::add(const Event& event, double weight) {
  const double duration = event.duration * weight;
  add({weight, duration, event.gap * weight, event.stall * weight, event.flops * weight, event.bytes * weight,
       event.compute_floor * weight, event.compute_floor > 0 ? duration : 0, event.memory_floor * weight,
       event.memory_floor > 0 ? duration : 0, event.unknown_flops != UnknownFlops::No ? weight : 0});
}

void Totals::add(const Totals& other) {
  for (const auto field : {&Totals::ops, &Totals::time, &Totals::gap, &Totals::stall, &Totals::flops, &Totals::bytes,
                           &Totals::compute_floor, &Totals::compute_time, &Totals::memory_floor, &Totals::memory_time,
                           &Totals::uncounted_ops}) {
    this->*field += other.*field;
  }
}

Summary::Summary(const Report& report, const Section& source) : section(&source), modules(report.scopes.size()) {
  const double weight = 1.0 / static_cast<double>(source.calls);
  std::map<std::tuple<ScopeId, Name, Name, Name, Name, Name, bool, std::vector<ScopeId>>, size_t> rows;
  std::vector<double> longest(modules.size(), -1);
  const std::vector<ScopeId> nobody;
  for (const Event& event : source.events) {
    const double time = event.duration * weight;
    if (event.kind == Event::Kind::Host) host += time;
    if (!event.on_device()) continue;
    total.add(event, weight);
    if (event.kind == Event::Kind::Upload) uploads += time;
    if (event.fallback) fallback += time;

    const std::vector<ScopeId>& sharers = event.sharers < 0 ? nobody : report.sharers[event.sharers];
    const auto row = rows.try_emplace(
        {event.scope, event.name, event.kernel, event.shapes, event.memory, event.where, event.fallback, sharers},
        operators.size());
    if (row.second) operators.push_back({&event});
    operators[row.first->second].total.add(event, weight);

    if (event.scope == kNoScope) {
      unattributed += time;
      continue;
    }
    ModuleRow& module = modules[event.scope];
    module.total.add(event, weight);
    module.self += time;
    if (event.flops > 0) module.work += TextHash()(*event.shapes);
    if (event.duration > longest[event.scope])
      std::tie(longest[event.scope], module.where) = std::tie(event.duration, event.where);
    std::unordered_set<ScopeId> credited;
    for (ScopeId scope : sharers) {
      for (; scope > event.scope && credited.insert(scope).second; scope = report.scopes[scope].parent) {
        modules[scope].shared += time;
      }
    }
  }
  for (ScopeId scope = report.scopes.size() - 1; scope > kRoot; --scope) {
    ModuleRow& parent = modules[report.scopes[scope].parent];
    parent.total.add(modules[scope].total);
    parent.work += modules[scope].work;
  }
  std::stable_sort(operators.begin(), operators.end(),
                   [](const auto& a, const auto& b) { return a.total.time > b.total.time; });
}

std::vector<Summary> summarise(const Report& report) {
  std::vector<Summary> summaries;
  summaries.reserve(report.sections.size());
  for (const Section& section : report.sections) summaries.emplace_back(report, section);
  return summaries;
}

std::vector<ScopeId> tree_order(const Scopes& scopes, const std::vector<const Summary*>& summaries) {
  const auto is_used = [&](ScopeId scope) {
    return std::any_of(summaries.begin(), summaries.end(),
                       [&](const Summary* s) { return s->modules[scope].is_used(); });
  };
  std::vector<std::vector<ScopeId>> children(scopes.size());  // the last first
  for (ScopeId scope = scopes.size() - 1; scope > kRoot; --scope) {
    if (is_used(scope)) children[scopes[scope].parent].push_back(scope);
  }
  std::vector<ScopeId> order;
  for (std::vector<ScopeId> stack(is_used(kRoot), kRoot); !stack.empty();) {
    order.push_back(stack.back());
    stack.pop_back();
    stack.insert(stack.end(), children[order.back()].begin(), children[order.back()].end());
  }
  return order;
}

std::vector<std::pair<std::string_view, ModuleRow>> rows_by_path(const Scopes& scopes, const Summary& summary) {
  std::vector<std::pair<std::string_view, ModuleRow>> rows;
  std::map<std::string_view, size_t> index;
  for (const ScopeId scope : tree_order(scopes, {&summary})) {
    const std::string_view path = scopes[scope].path;
    const ModuleRow& module = summary.modules[scope];
    const auto [place, is_new] = index.try_emplace(path, rows.size());
    if (is_new) {
      rows.emplace_back(path, module);
      continue;
    }
    ModuleRow& row = rows[place->second].second;
    ScopeId above = scopes[scope].parent;
    while (above != kRoot && scopes[above].path != path) above = scopes[above].parent;
    if (above == kRoot) row.total.add(module.total);  // else it is inside itself, and counted already
    row.self += module.self;
    row.shared += module.shared;
  }
  return rows;
}

std::vector<std::pair<std::string, Totals>> group(const Summary& summary, Grouping grouping) {
  std::map<std::string, Totals> groups;
  for (const OperatorRow& row : summary.operators) {
    std::string key(grouping == Grouping::Category ? category_of(*row.sample) : *row.sample->name);
    if (grouping == Grouping::Memory && !row.sample->memory.empty())
      key.append(" (").append(*row.sample->memory) += ')';
    groups[key].add(row.total);
  }
  std::vector<std::pair<std::string, Totals>> rows(groups.begin(), groups.end());
  std::stable_sort(rows.begin(), rows.end(),
                   [](const auto& a, const auto& b) { return a.second.time > b.second.time; });
  return rows;
}

std::string module_text(const Report& report, const Event& event) {
  const auto name = [&](ScopeId scope) { return scope == kRoot ? "(model)" : report.scopes[scope].path; };
  if (event.scope == kNoScope) return "";
  if (event.sharers < 0) return name(event.scope);
  std::string text;
  for (const ScopeId scope : report.sharers[event.sharers]) text += (text.empty() ? "shared: " : " + ") + name(scope);
  return text;
}

}  // namespace respool::report
