#include <fmt/format.h>

#include <algorithm>

#include "report/analysis/findings.h"
#include "report/analysis/ranks.h"
#include "report/io/document.h"
#include "report/io/text.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

constexpr size_t kLongestOps = 10;
constexpr size_t kMaxSmallAtTop = 12;  // a model's heads and signposts are small, and worth their rows
constexpr size_t kNameWidth = 56;

std::string count_text(double count) { return fmt::format("{:.10g}", std::round(count * 10) / 10); }
std::string time_or_nothing(double time) { return time > 0 ? time_text(time) : ""; }

Table totals_table(const std::vector<Summary>& summaries) {
  Table table{{"section", "calls", "ops", "device", "gaps", "stalls", "uploads", "host ops", "unattributed", "elapsed"},
              "lrrrrrrrrr"};
  for (const Summary& s : summaries) {
    table.rows.push_back({{s.section->name, s.section->calls > 1 ? fmt::format("mean of {}", s.section->calls) : "",
                           count_text(s.total.ops), time_text(s.total.time), time_or_nothing(s.total.gap),
                           time_or_nothing(s.total.stall), time_or_nothing(s.uploads), time_or_nothing(s.host),
                           time_or_nothing(s.unattributed), time_or_nothing(s.section->elapsed)}});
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

Table groups_table(const Summary& summary, const Layout& layout) {
  Table table{{layout.grouping == Grouping::Category ? "category" : "op", "device", "%", "count", "of matmul rate",
               "of bandwidth"},
              "lrrrrr"};
  Totals rest;
  size_t folded = 0;
  for (const auto& [name, total] : group(summary, layout.grouping)) {
    if (total.time * 100 >= layout.min_percentage * summary.total.time) {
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

}  // namespace

std::string write_text(const Report& report, const Layout& layout, bool markdown) {
  const std::vector<Summary> summaries = summarise(report);
  Document document(markdown);
  document.title(report.device.empty() ? report.title : fmt::format("{} ({})", report.title, report.device));
  document.table(totals_table(summaries));
  std::vector<std::string> lines;
  for (const Summary& summary : summaries) {
    for (const Finding& finding : findings_of(report, summary)) {
      lines.push_back(summaries.size() > 1 ? summary.section->name + ": " + finding.text : finding.text);
    }
  }
  lines.insert(lines.end(), report.warnings.begin(), report.warnings.end());
  document.items(lines);
  const std::vector<RankComparison> ranks = compare_ranks(report.scopes, summaries);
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
