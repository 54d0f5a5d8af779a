#include <fmt/format.h>

#include <algorithm>

#include "base/names.h"
#include "report/analysis/costliest.h"
#include "report/analysis/findings.h"
#include "report/analysis/ranks.h"
#include "report/io/document.h"
#include "report/io/text.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

constexpr size_t kCostliestModules = 12;
constexpr size_t kFindingsOnAScreen = 6;
constexpr size_t kGroupsOnAScreen = 4;
constexpr size_t kLongestOps = 10;
constexpr size_t kMaxSmallAtTop = 12;  // a model's heads and signposts are small, and worth their rows
constexpr size_t kNameWidth = 56;

std::string count_text(double count) { return fmt::format("{:.10g}", std::round(count * 10) / 10); }
std::string time_or_nothing(double time) { return time > 0 ? time_text(time) : ""; }

// Of a replay over the eager section that comes before it.
std::string speed_up_text(const std::vector<Summary>& summaries, const Section& section) {
  const Section& eager = *summaries[0].section;
  const bool is_known = section.name == "replay" && eager.name == "eager" && section.elapsed > 0 && eager.elapsed > 0;
  return is_known ? fmt::format("{:.2f}x", eager.elapsed / section.elapsed) : "";
}

Table totals_table(const std::vector<Summary>& summaries) {
  Table table{{"section", "elapsed", "speed-up", "ops", "device", "gaps", "stalls", "uploads", "host ops",
               "unattributed", "calls"},
              "lrrrrrrrrrr"};
  for (const Summary& s : summaries) {
    table.rows.push_back(
        {{s.section->name, time_or_nothing(s.section->elapsed), speed_up_text(summaries, *s.section),
          count_text(s.total.ops), time_text(s.total.time), time_or_nothing(s.total.gap),
          time_or_nothing(s.total.stall), time_or_nothing(s.uploads), time_or_nothing(s.host),
          time_or_nothing(s.unattributed), s.section->calls > 1 ? fmt::format("mean of {}", s.section->calls) : ""}});
  }
  return table;
}

Table costliest_table(const Report& report, const std::vector<Summary>& summaries) {
  Table table{{"costliest modules"}, "l"};
  for (const Summary& summary : summaries) {
    table.header.insert(table.header.end(), {shortened(summary.section->name, 24), "%"});
    table.alignment += "rr";
  }
  for (const CostlyModule& module : costliest_modules(report, summaries, kCostliestModules)) {
    Table::Row& row = table.rows.emplace_back(Table::Row{{shortened(module.name, kNameWidth)}, module.depth});
    for (size_t i = 0; i < summaries.size(); ++i) {
      row.cells.insert(row.cells.end(),
                       {time_or_nothing(module.times[i]), share_text(module.times[i], summaries[i].total.time)});
    }
  }
  return table;
}

// All sections side by side.
class ModuleTree {
 public:
  ModuleTree(const Scopes& scopes, const std::vector<Summary>& summaries, double min_percentage)
      : scopes_(scopes), min_percentage_(min_percentage), children_(scopes.size()) {
    for (const Summary& summary : summaries) {
      summaries_.push_back(&summary);
      table_.header.insert(table_.header.end(), {shortened(summary.section->name, 24), "%", "self", "shared", "ops"});
      table_.alignment += "rrrrr";
    }
    const std::vector<ScopeId> order = tree_order(scopes, summaries_);
    for (const ScopeId scope : order) {
      if (scope != kRoot) children_[scopes[scope].parent].push_back(scope);
    }
    if (order.size() > 1) add(kRoot);
  }

  const Table& table() const { return table_; }

 private:
  bool is_large(ScopeId scope) const {
    return std::any_of(summaries_.begin(), summaries_.end(), [&](const Summary* summary) {
      return summary->modules[scope].total.time * 100 >= min_percentage_ * summary->total.time &&
             summary->modules[scope].is_used();
    });
  }

  void add_row(const std::string& name, const std::vector<ScopeId>& scopes, bool has_self) {
    Table::Row row{{shortened(name, kNameWidth)}, scopes_[scopes[0]].depth};
    for (const Summary* summary : summaries_) {
      Totals total;
      for (const ScopeId scope : scopes) total.add(summary->modules[scope].total);
      const ModuleRow& first = summary->modules[scopes[0]];
      row.cells.insert(row.cells.end(), {time_or_nothing(total.time), share_text(total.time, summary->total.time),
                                         time_or_nothing(has_self ? first.self : 0),
                                         time_or_nothing(scopes.size() == 1 ? first.shared : 0),
                                         total.ops > 0 ? count_text(total.ops) : ""});
    }
    table_.rows.push_back(std::move(row));
  }

  void add(ScopeId scope) {
    const std::vector<ScopeId>& children = children_[scope];
    const bool opens =
        std::any_of(children.begin(), children.end(), [&](ScopeId child) { return is_large(child); }) || scope == kRoot;
    add_row(scope == kRoot ? "(model)" : std::string(scopes_.short_name(scope)), {scope}, opens);
    if (!opens) return;
    std::vector<ScopeId> small;
    std::ranges::copy_if(children, std::back_inserter(small), [&](ScopeId child) { return !is_large(child); });
    const bool folds = small.size() > (scope == kRoot ? kMaxSmallAtTop : 1);
    for (const ScopeId child : children) {
      if (!folds || is_large(child)) add(child);
    }
    if (folds) add_row(fmt::format("({} more)", small.size()), small, false);
  }

  const Scopes& scopes_;
  double min_percentage_;
  std::vector<const Summary*> summaries_;
  std::vector<std::vector<ScopeId>> children_;
  Table table_{{"module"}, "l"};
};

Table::Row figures_row(std::string name, const Totals& part, const Summary& summary) {
  return {{std::move(name), time_text(part.time), share_text(part.time, summary.total.time), count_text(part.ops),
           share_text(part.compute_share(), 1), share_text(part.memory_share(), 1)}};
}

Table groups_table(const Summary& summary, const Layout& layout, size_t most_rows = SIZE_MAX) {
  Table table{{layout.grouping == Grouping::Category ? "category" : "op", "device", "%", "count", "of matmul rate",
               "of bandwidth"},
              "lrrrrr"};
  Totals rest;
  size_t folded = 0;
  for (const auto& [name, total] : group(summary, layout.grouping)) {
    if (total.time * 100 >= layout.min_percentage * summary.total.time && table.rows.size() < most_rows) {
      table.rows.push_back(figures_row(shortened(name, kNameWidth + 16), total, summary));
    } else {
      rest.add(total);
      ++folded;
    }
  }
  if (folded > 0) table.rows.push_back(figures_row(fmt::format("({} more)", folded), rest, summary));
  return table;
}

// The end of a path says more than its start.
std::string tail_of(const std::string& path, char separator, size_t width) {
  const size_t at = path.size() > width ? path.find(separator, path.size() - width) : std::string::npos;
  return at == std::string::npos ? path : "..." + path.substr(at + 1);
}

Table longest_table(const Report& report, const Summary& summary) {
  Table table{{"longest", "device", "%", "count", "of matmul rate", "of bandwidth", "module", "shapes", "source"},
              "lrrrrrlll"};
  for (size_t i = 0; i < std::min(summary.operators.size(), kLongestOps); ++i) {
    const Event& event = *summary.operators[i].sample;
    Table::Row row = figures_row(shortened(*event.name, 36), summary.operators[i].total, summary);
    row.cells.insert(row.cells.end(), {event.sharers >= 0 ? shortened(module_text(report, event), 44)
                                                          : tail_of(module_text(report, event), '.', 41),
                                       shortened(*event.shapes, kNameWidth), std::string(file_name(*event.where))});
    table.rows.push_back(std::move(row));
  }
  return table;
}

// With the ops from each to the next.
Table signposts_table(const Section& section) {
  std::vector<std::pair<const Event*, Totals>> stretches;
  for (const Event& event : section.events) {
    if (event.kind == Event::Kind::Signpost) stretches.emplace_back(&event, Totals{});
    if (event.on_device() && !stretches.empty()) stretches.back().second.add(event, 1);
  }
  Table table{{"signpost", "id", "ops to the next", "device"}, "lrrr"};
  for (const auto& [event, total] : stretches) {
    table.rows.push_back(
        {{std::string(*event->name), std::to_string(event->id), count_text(total.ops), time_text(total.time)}});
  }
  return table;
}

Table ranks_table(const RankComparison& comparison, double min_percentage) {
  Table table{{"module", "slowest rank", "device", "fastest rank", "device"}, "lrrrr"};
  for (const RankRow& row : comparison.rows) {
    if (row.slowest.time * 100 < min_percentage * comparison.slowest->total.time) continue;
    table.rows.push_back({{row.path.empty() ? "(model)" : tail_of(std::string(row.path), '.', kNameWidth),
                           std::to_string(row.slowest.rank), time_text(row.slowest.time),
                           std::to_string(row.fastest.rank), time_text(row.fastest.time)}});
  }
  return table;
}

void add_ops(Document& document, const Report& report, const Summary& summary, const Layout& layout) {
  if (!summary.section->events.empty()) document.heading("Ops in " + summary.section->name);
  document.table(groups_table(summary, layout));
  document.table(longest_table(report, summary));
  if (layout.signposts) document.table(signposts_table(*summary.section));
}

// Only respool's own profiles have timed whole calls.
bool is_of_profile(const Section& section) { return section.elapsed > 0 || section.profiled > 0; }

// The findings, and all warnings. Those that name a module or put the figures in doubt are the last to be left out.
std::vector<std::string> remarks(const Report& report, const std::vector<Summary>& summaries, size_t most_findings) {
  std::vector<Finding> findings;
  for (const Summary& summary : summaries) {
    for (Finding& finding : findings_of(report, summary)) {
      if (summaries.size() > 1) finding.text.insert(0, summary.section->name + ": ");
      findings.push_back(std::move(finding));
    }
  }
  if (findings.size() > most_findings) {
    std::stable_partition(findings.begin(), findings.end(), [](const Finding& finding) {
      return is_one_of(finding.kind, {"dropped_events", "fallback", "slow_layer", "stalls"});
    });
    const size_t rest = findings.size() - most_findings + 1;
    findings.resize(most_findings);
    findings.back().text = fmt::format("({} more findings)", rest);
  }
  std::vector<std::string> lines;
  std::ranges::transform(findings, std::back_inserter(lines), &Finding::text);
  lines.insert(lines.end(), report.warnings.begin(), report.warnings.end());
  return lines;
}

}  // namespace

std::string write_text(const Report& report, const Layout& layout, bool markdown) {
  const std::vector<Summary> summaries = summarise(report);
  Document document(markdown);
  document.title(report.device.empty() ? report.title : fmt::format("{} ({})", report.title, report.device));
  document.table(totals_table(summaries));
  const std::vector<RankComparison> ranks = compare_ranks(report.scopes, summaries);
  const bool is_profile = ranks.empty() && std::ranges::any_of(report.sections, is_of_profile);
  const bool is_brief = is_profile && !markdown && !layout.is_full;
  if (is_profile) document.table(costliest_table(report, summaries));
  document.items(remarks(report, summaries, is_brief ? kFindingsOnAScreen : SIZE_MAX));
  if (is_brief) {
    Table ops = groups_table(summaries.back(), layout, kGroupsOnAScreen);
    ops.header[0] += " in " + shortened(summaries.back().section->name, 24);
    document.table(ops);
    document.heading("All modules and ops: print(report.full()), respool report --full, or save it as .html or .md.");
    return document.take();
  }
  for (const RankComparison& comparison : ranks) {
    document.heading("Ranks in " + comparison.name);
    document.table(ranks_table(comparison, layout.min_percentage));
    add_ops(document, report, *comparison.slowest, layout);
  }
  if (!ranks.empty()) return document.take();
  document.table(ModuleTree(report.scopes, summaries, layout.min_percentage).table());
  for (const Summary& summary : summaries) add_ops(document, report, summary, layout);
  return document.take();
}

}  // namespace respool::report
