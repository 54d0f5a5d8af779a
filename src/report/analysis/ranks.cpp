#include "report/analysis/ranks.h"

#include <fmt/format.h>

#include <algorithm>

namespace respool::report {
namespace {

std::string rank_prefix(const Section& section) { return fmt::format("rank {}:", section.rank); }

std::vector<RankRow> rank_rows(const Scopes& scopes, const std::vector<const Summary*>& ranks) {
  std::map<std::string_view, RankRow> by_path;
  for (const Summary* summary : ranks) {
    for (const auto& [path, module] : rows_by_path(scopes, *summary)) {
      const RankTime here{summary->section->rank, module.total.time};
      RankRow& row = by_path.try_emplace(path, RankRow{path, here, here}).first->second;
      if (here.time > row.slowest.time) row.slowest = here;
      if (here.time < row.fastest.time) row.fastest = here;
    }
  }
  std::vector<RankRow> rows;
  for (const ScopeId scope : tree_order(scopes, ranks)) {
    if (const auto row = by_path.extract(scopes[scope].path)) rows.push_back(row.mapped());
  }
  return rows;
}

}  // namespace

std::string ranked_name(const Section& section) {
  const std::string prefix = rank_prefix(section);
  return section.name.starts_with(prefix) ? section.name : prefix + section.name;
}

std::vector<RankComparison> compare_ranks(const Scopes& scopes, const std::vector<Summary>& summaries) {
  std::map<std::string, std::vector<const Summary*>> by_name;
  for (const Summary& summary : summaries) {
    const Section& section = *summary.section;
    if (section.rank < 0 || section.name != ranked_name(section)) return {};
    by_name[section.name.substr(rank_prefix(section).size())].push_back(&summary);
  }
  std::vector<RankComparison> comparisons;
  for (const auto& [name, ranks] : by_name) {
    const Summary* slowest = std::ranges::max(ranks, {}, [](const Summary* summary) { return summary->total.time; });
    comparisons.push_back({name, slowest, rank_rows(scopes, ranks)});
  }
  return comparisons;
}

}  // namespace respool::report
