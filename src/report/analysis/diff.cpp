#include "report/analysis/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "report/io/document.h"
#include "report/io/error.h"
#include "report/io/text.h"
#include "report/model/summary.h"

namespace respool::report {
namespace {

struct Change {
  std::string name;
  double before = 0;
  double after = 0;

  double gain() const { return after - before; }
  // Times are stored to a millionth of a microsecond.
  bool exceeds(double percent) const { return gain() > before * percent / 100 + 1e-3; }
  Table::Row row(bool fails) const {
    const std::string percent = before == 0  ? "new"
                                : after == 0 ? "gone"
                                             : fmt::format("{:+.1f}%", 100 * gain() / before);
    return {{shortened(name, 80), time_text(before), time_text(after),
             (gain() < 0 ? "-" : "+") + time_text(std::abs(gain())), before == after ? "" : percent,
             fails ? "over the limit" : ""}};
  }
};

// By module; by op where either side has no modules.
std::vector<Change> changes_between(const Report& a, const Summary& before, const Report& b, const Summary& after,
                                    bool by_module) {
  std::map<std::string, Change> changes;
  const auto add = [&](const Report& report, const Summary& summary, double Change::*side) {
    if (!by_module) {
      for (const auto& [name, total] : group(summary, Grouping::Op)) changes[name].*side = total.time;
      return;
    }
    for (const auto& [path, row] : rows_by_path(report.scopes, summary)) {
      if (!path.empty()) changes[std::string(path)].*side = row.total.time;
    }
    changes["(unattributed)"].*side = summary.unattributed;
  };
  add(a, before, &Change::before);
  add(b, after, &Change::after);
  std::vector<Change> sorted;
  sorted.reserve(changes.size());
  for (const auto& [name, change] : changes) sorted.push_back({name, change.before, change.after});
  std::stable_sort(sorted.begin(), sorted.end(), [](const Change& x, const Change& y) { return x.gain() > y.gain(); });
  return sorted;
}

std::string section_names(const Report& report) {
  std::string names;
  for (const Section& section : report.sections) names += (names.empty() ? "" : ", ") + section.name;
  return names;
}

}  // namespace

Comparison compare(const Report& before, const Report& after, std::optional<double> fail_over, double min_percentage) {
  Document document(false);
  document.title(fmt::format("{} -> {}", before.title, after.title));
  std::vector<std::string> notes;
  if (before.device != after.device)
    notes.push_back(fmt::format("The devices differ: {}, then {}.", before.device, after.device));
  if (section_names(before) != section_names(after)) {
    notes.push_back(fmt::format("The sections differ: {}, then {}.", section_names(before), section_names(after)));
  }
  for (const std::string& warning : before.warnings) notes.push_back("Before: " + warning);
  for (const std::string& warning : after.warnings) notes.push_back("After: " + warning);
  const bool has_one_each = before.sections.size() == 1 && after.sections.size() == 1;
  int compared = 0;
  int failures = 0;
  for (const Section& old_section : before.sections) {
    for (const Section& new_section : after.sections) {
      if (old_section.name != new_section.name && !has_one_each) continue;
      ++compared;
      const Summary a(before, old_section);
      const Summary b(after, new_section);
      const bool by_module = rows_by_path(before.scopes, a).size() > 1 && rows_by_path(after.scopes, b).size() > 1;
      Table table{{by_module ? "module" : "op", "before", "after", "change", "%", ""}, "lrrrrl"};
      const auto add = [&](const Change& change) {
        const bool fails = fail_over && change.exceeds(*fail_over);
        failures += fails;
        table.rows.push_back(change.row(fails));
      };
      add({"(all of " + new_section.name + ")", a.total.time, b.total.time});
      for (const Change& change : changes_between(before, a, after, b, by_module)) {
        if (std::abs(change.gain()) * 100 > std::max(min_percentage * a.total.time, 0.1)) add(change);
      }
      document.table(table);
      if (old_section.dropped + new_section.dropped > 0)
        notes.push_back("The profiler dropped events in " + new_section.name + ".");
    }
  }
  if (compared == 0) {
    throw Error(fmt::format("the reports have no section in common: one has {}, and the other {}",
                            section_names(before), section_names(after)));
  }
  if (failures > 0)
    notes.push_back(
        fmt::format("{} {} more than {}% longer.", failures, failures == 1 ? "row takes" : "rows take", *fail_over));
  document.items(notes);
  return {document.take(), failures > 0};
}

}  // namespace respool::report
